//! The writes that share a transaction with the application's own, through any driver.

use crate::{
    database::Database,
    driver::{Driver, Parameter, Statement},
    insert_statement::{HIDDEN_EVENT_ID, build_insert, count_statement_events},
    values::create_corrupt_error,
};
use sendoff_core::{CancelTarget, Cancellation, Envelope, OutboxId, StagedEvent, StoreError, SubscriberId};
use serde::de::DeserializeOwned;
use uuid::Uuid;

const MIN_LARGE_BATCH_SIZE: usize = 256;

const CANCEL: &str =
    "select json_build_array(cancelled_count, too_late_count)::text as value from sendoff.cancel($1, $2)";
/// No row is found if `$2` is the real id of an event of the caller's own transaction.
const FIND_FIRST_EVENT: &str = "select coalesce((select event_id from sendoff.idempotency_key where key = $1), $2)";
const RECORD_IN_INBOX: &str = "
    with added as (insert into sendoff.inbox (consumer, event_id) values ($1, $2) on conflict do nothing returning true)
    select (count(*) = 1)::text as value from added";

pub(crate) struct StagedEvents {
    pub events: Vec<StagedEvent>,
    /// The commit that stores these events will notify the listeners.
    pub notifies_on_commit: bool,
}

impl StagedEvents {
    /// Whether the [`Notifier`](crate::notifier::Notifier) must seal after the commit. It does for a large batch too, so
    /// that a worker which starts later need not seal a whole backlog before its first read.
    pub fn needs_notifier(&self) -> bool {
        !self.notifies_on_commit || self.events.len() >= MIN_LARGE_BATCH_SIZE
    }
}

pub(crate) struct Statements<'a> {
    database: &'a Database,
    driver: &'a mut dyn Driver,
}

impl<'a> Statements<'a> {
    pub fn new(database: &'a Database, driver: &'a mut dyn Driver) -> Self {
        Self { database, driver }
    }

    /// Runs a `template` whose value is JSON.
    async fn query_json<T: DeserializeOwned>(
        &mut self,
        template: &'static str,
        parameters: &[Parameter<'_>],
    ) -> Result<T, StoreError> {
        let Database { schema, is_pooled, .. } = self.database;
        let sql = schema.render_sql(template);
        let json = self.driver.query_text(Statement { sql: sql.as_str(), parameters, is_cacheable: !is_pooled }).await;
        serde_json::from_str(&json.map_err(|error| schema.annotate_error(error))?).map_err(create_corrupt_error)
    }

    /// With a `notification_payload`, it also tries to make the commit notify.
    pub async fn stage_events(
        &mut self,
        mut events: &[Envelope],
        notification_payload: Option<&str>,
    ) -> Result<StagedEvents, StoreError> {
        let mut staged = StagedEvents { events: Vec::with_capacity(events.len()), notifies_on_commit: true };
        while !events.is_empty() {
            let (batch, remaining) = events.split_at(count_statement_events(events));
            let (template, parameters) = build_insert(batch, notification_payload);
            let (notifies_on_commit, outbox_ids, first_event_ids): (bool, Option<Vec<OutboxId>>, Option<Vec<_>>) =
                self.query_json(template, &parameters).await?;
            let mut first_event_ids = first_event_ids.unwrap_or_else(|| vec![None; batch.len()]);
            self.resolve_hidden_ids(batch, &mut first_event_ids).await?;
            staged.events.extend(StagedEvent::merge_ids(first_event_ids, outbox_ids.unwrap_or_default()));
            // Outside a transaction, each statement has its own commit.
            staged.notifies_on_commit &= notifies_on_commit;
            events = remaining;
        }
        Ok(staged)
    }

    /// Replaces each [`HIDDEN_EVENT_ID`] by a read on one of the store's connections, which has a newer snapshot.
    async fn resolve_hidden_ids(
        &mut self,
        events: &[Envelope],
        first_event_ids: &mut [Option<Uuid>],
    ) -> Result<(), StoreError> {
        for (event, first_event_id) in events.iter().zip(first_event_ids) {
            if *first_event_id == Some(HIDDEN_EVENT_ID) {
                let query =
                    self.database.build_query(FIND_FIRST_EVENT).bind(event.idempotency_key()).bind(HIDDEN_EVENT_ID);
                *first_event_id = Some(match self.driver.is_blocking() {
                    true => self.database.fetch_value_blocking(query)?,
                    false => self.database.fetch_value(query).await?,
                });
            }
        }
        Ok(())
    }

    pub async fn cancel_events(&mut self, target: &CancelTarget) -> Result<Cancellation, StoreError> {
        let parameters = match target {
            CancelTarget::EventId(event_id) => [Parameter::Uuid(Some(*event_id)), Parameter::Text(None)],
            CancelTarget::Key(key) => [Parameter::Uuid(None), Parameter::Text(Some(key))],
        };
        let (cancelled_count, too_late_count) = self.query_json(CANCEL, &parameters).await?;
        Ok(Cancellation { cancelled_count, too_late_count })
    }

    pub async fn record_in_inbox(&mut self, consumer: &SubscriberId, event_id: Uuid) -> Result<bool, StoreError> {
        let parameters = [Parameter::Text(Some(consumer.as_str())), Parameter::Uuid(Some(event_id))];
        self.query_json(RECORD_IN_INBOX, &parameters).await
    }
}
