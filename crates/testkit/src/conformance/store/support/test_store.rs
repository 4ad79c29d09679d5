use super::*;
use sendoff_core::*;
use std::{ops::Deref, sync::Arc};

/// The store under test.
#[derive(Clone)]
pub struct TestStore(pub Arc<dyn Store>);

impl Deref for TestStore {
    type Target = dyn Store;

    fn deref(&self) -> &dyn Store {
        &*self.0
    }
}

impl TestStore {
    /// Stages `events` in a transaction, and commits it.
    pub async fn commit_events(&self, events: &[Envelope]) -> RuleResult<Vec<OutboxId>> {
        let mut transaction = self.begin(TransactionKind::Application).await?;
        let ids = transaction.stage(events).await?;
        transaction.commit().await?;
        Ok(ids)
    }

    pub async fn commit_and_read(&self, events: &[Envelope]) -> RuleResult<Vec<Entry>> {
        let head = self.get_bounds().await?.head;
        self.commit_events(events).await?;
        self.read_entries_after(head).await
    }

    pub async fn publish_entries<const N: usize>(&self) -> RuleResult<[Entry; N]> {
        let entries = self.commit_and_read(&create_events(N)).await?;
        Ok(entries.try_into().expect("every committed event is read back once"))
    }

    pub async fn read_entries_after(&self, position: Position) -> RuleResult<Vec<Entry>> {
        self.get_bounds().await?;
        let mut entries: Vec<Entry> = Vec::new();
        loop {
            let after = entries.last().map_or(position, |entry| entry.position);
            let page = self.read_entries(after, Anchor::default(), NO_LIMIT).await?.entries;
            let Some(first) = page.first() else { return Ok(entries) };
            assert!(first.position > after, "`read_entries` starts above `after`");
            entries.extend(page);
        }
    }

    pub async fn read_events(&self) -> RuleResult<Vec<Envelope>> {
        Ok(self.read_entries_after(0).await?.into_iter().map(|entry| entry.event).collect())
    }

    pub async fn get_consumer(&self, id: &SubscriberId) -> RuleResult<Consumer> {
        Ok(self.list_consumers(Some(std::slice::from_ref(id))).await?.pop().expect("the consumer is registered"))
    }

    pub async fn has_inbox_record(&self, consumer: &SubscriberId, event_id: Uuid) -> RuleResult<bool> {
        Ok(self.find_inbox_records(consumer, &[event_id]).await? == [event_id])
    }

    /// Creates the consumer unless it exists, and acquires all its lanes for a new, live worker.
    pub async fn lease_consumer(&self, name: &str, lane_count: Lane) -> RuleResult<Lease> {
        self.create_consumer(&build_registration(name, lane_count, 0)).await?;
        let worker = Uuid::new_v4();
        self.record_heartbeat(&build_heartbeat(worker, &[name], HOUR)).await?;
        let lease = self.claim_lanes(name, worker, &Vec::from_iter(0..lane_count)).await?;
        assert_eq!(lease.lanes.len(), usize::from(lane_count), "lanes with no live owner are acquired");
        Ok(lease)
    }

    /// Claims `lanes` with their current tokens. The lease has those that `worker` acquired.
    pub async fn claim_lanes(&self, name: &str, worker: WorkerId, lanes: &[Lane]) -> RuleResult<Lease> {
        let stored = self.get_consumer(&parse_id(name)).await?.lanes;
        let build_claim = |&lane| {
            let expected_token = stored.get(usize::from(lane)).map_or(0, |state| state.token);
            LaneClaim { lane, expected_token, crashes: 0 }
        };
        self.submit_claims(name, worker, &Vec::from_iter(lanes.iter().map(build_claim))).await
    }

    pub async fn submit_claims(&self, name: &str, worker: WorkerId, claims: &[LaneClaim]) -> RuleResult<Lease> {
        let consumer = self.acquire_lanes(&parse_id(name), worker, claims).await?.expect("the consumer is registered");
        Ok(Lease { store: self.clone(), id: consumer.id, worker, lanes: consumer.lanes })
    }

    /// Inserts a row that must not exist, without a lease.
    pub async fn insert_row(&self, subscriber: &str, entry: &Entry, status: DeliveryStatus) -> RuleResult<FailureId> {
        let ids = self.write_deliveries_if(&[build_insert(subscriber, entry, status)]).await?;
        assert_eq!(ids.len(), 1, "a new row is inserted");
        Ok(ids[0])
    }

    pub async fn list_all_rows(&self) -> RuleResult<Vec<Failure>> {
        Ok(self.list_deliveries(&FailureFilter::any_state(), NO_LIMIT).await?)
    }
}
