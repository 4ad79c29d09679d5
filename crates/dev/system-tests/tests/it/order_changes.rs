//! A deploy that changes a subscriber's [`Order`] while it has retrying and held rows.

use crate::support::*;
use sendoff::{
    StoreError,
    ports::{Decorated, Store, StoreDecorator},
};
use std::sync::Mutex;

/// Leaves two events of key `k` waiting under `old_order`, and checks that under `new_order` an event of `new_key`
/// waits behind both.
async fn assert_new_event_waits(db: &Db, lanes: u16, [old_order, new_order]: [Order; 2], new_key: &str) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, ["later-1", "later-2"].map(|label| build_keyed_event("k", label))).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label().lanes(lanes).order(old_order)).run_due().await?;

    publish(&sendoff, [build_keyed_event(new_key, "new")]).await?;
    let worker = sendoff.worker().subscribe(probe.main().lanes(lanes).order(new_order));
    worker.clone().run_due().await?;
    assert_eq!(probe.labels(), NO_LABELS);
    db.age_deliveries(2 * HOUR).await?;
    worker.run_until_idle().await?;
    assert_eq!(probe.labels(), ["later-1", "later-2", "new"]);
    assert_eq!(describe_deliveries(&sendoff).await?, NO_LABELS);
    Ok(())
}

on!(every store => unordered_to_per_key_queues_new_events_behind_existing_rows);
async fn unordered_to_per_key_queues_new_events_behind_existing_rows(db: &Db) -> Result<()> {
    assert_new_event_waits(db, 16, [Order::Unordered, Order::PerKey], "k").await
}

on!(every store => sequential_to_per_key_queues_new_events_behind_existing_rows);
async fn sequential_to_per_key_queues_new_events_behind_existing_rows(db: &Db) -> Result<()> {
    assert_new_event_waits(db, 1, [Order::Sequential, Order::PerKey], "k").await
}

on!(every store => per_key_to_sequential_queues_new_events_behind_existing_rows);
async fn per_key_to_sequential_queues_new_events_behind_existing_rows(db: &Db) -> Result<()> {
    assert_new_event_waits(db, 1, [Order::PerKey, Order::Sequential], "other").await
}

on!(every store => unordered_to_sequential_queues_new_events_behind_existing_rows);
async fn unordered_to_sequential_queues_new_events_behind_existing_rows(db: &Db) -> Result<()> {
    assert_new_event_waits(db, 1, [Order::Unordered, Order::Sequential], "other").await
}

/// Records the calls, and holds the first commit until a later membership snapshot has been read.
struct SlowMove {
    inner: Arc<dyn Store>,
    calls: Arc<Mutex<Vec<&'static str>>>,
}

fn count_calls(calls: &Mutex<Vec<&str>>, method: &str) -> usize {
    calls.lock().unwrap().iter().filter(|&&call| call == method).count()
}

impl StoreDecorator for SlowMove {
    fn get_inner(&self) -> &dyn Store {
        &*self.inner
    }

    async fn intercept<T: Send>(
        &self,
        method: &'static str,
        call: impl Future<Output = Result<T, StoreError>> + Send,
    ) -> Result<T, StoreError> {
        self.calls.lock().unwrap().push(method);
        if method == "commit_checkpoint" && count_calls(&self.calls, method) == 1 {
            let read_count = count_calls(&self.calls, "list_consumers");
            while count_calls(&self.calls, "list_consumers") < read_count + 2 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        call.await
    }
}

on!(memory => snapshot_from_before_the_move_is_not_taken_for_a_restore);
async fn snapshot_from_before_the_move_is_not_taken_for_a_restore(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, [build_keyed_event("k", "later")]).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label().lanes(1)).run_due().await?;
    db.age_deliveries(2 * HOUR).await?;

    let calls = Arc::default();
    let slow = Sendoff::new(Decorated(SlowMove { inner: sendoff.store()?.clone(), calls: Arc::clone(&calls) }));
    let worker = slow.worker().subscribe(probe.main().lanes(1).order(Order::Sequential)).start().await?;
    probe.wait_for(1).await?;
    worker.idle().await;
    worker.stop().await;
    assert_eq!((probe.labels().len(), count_calls(&calls, "acquire_lanes")), (1, 1));
    Ok(())
}
