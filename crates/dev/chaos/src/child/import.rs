//! One tenant's backlog that exceeds a worker's window, so that the worker must spill events to rows.
//!
//! It exceeds the window's bytes, because enough events to exceed its count would take minutes to handle. All of them
//! are in one lane, so that one worker gets them.

use super::{App, Change, IMPORTED, publisher::insert_changes, transaction::Transaction};
use crate::{
    journal::{COMMITTED, Journal, SPILLED},
    sql::IMPORT_ENTITIES,
};
use sendoff::{
    Envelope, HandlerError, HandlerResult, StoreError, Uuid,
    ports::{
        CheckpointCommit, CommitOutcome, DeliveryWrite, FailureState, Store, StoreDecorator, hash_key, select_lane,
    },
};
use serde::Serialize;
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

const PADDING_BYTES: usize = 512 << 10;
const LANE_COUNT: usize = 16;
/// Without it, handlers would empty the window too quickly for a spill to be worthwhile.
const TENANT_PAUSE: Duration = Duration::from_millis(1500);

#[derive(Serialize)]
struct PaddedChange<'a> {
    #[serde(flatten)]
    change: Change,
    padding: &'a str,
}

/// Each entity gets a large change and then a small one, which must not overtake it.
pub(super) async fn publish_import(app: Arc<App>) -> anyhow::Result<()> {
    let import_id = Some(fastrand::i64(..));
    let (mut changes, mut events) = (Vec::new(), Vec::new());
    for padding in ["x".repeat(PADDING_BYTES), String::new()] {
        for entity in IMPORT_ENTITIES {
            let change = Change { import_id, ..Change::new(entity) };
            let builder = Envelope::builder(IMPORTED, &PaddedChange { change, padding: &padding });
            events.push(builder.key(find_key(entity)).tenant_id(change.get_tenant().to_string()).build()?);
            changes.push(change);
        }
    }
    let mut transaction = Transaction::Joined(app.database.begin().await?);
    insert_changes(&mut transaction, &changes, IMPORT_ENTITIES).await?;
    transaction.publish(&app.sendoff, events).await?;
    transaction.commit().await?;
    changes.iter().for_each(|change| app.journal.record(COMMITTED, change.id));
    Ok(())
}

/// A key of `entity` alone, in lane 0.
fn find_key(entity: i64) -> String {
    let is_in_lane = |key: &String| select_lane(hash_key(Some(key), Uuid::nil()), LANE_COUNT) == 0;
    (0..).map(|suffix| format!("{entity}-{suffix}")).find(is_in_lane).expect("one suffix in 16 matches")
}

/// Pauses the tenant of an import until [`TENANT_PAUSE`] after `subscriber` first got it in this process.
pub(super) fn pause_new_import(subscriber: &'static str, change: Change) -> HandlerResult {
    static PAUSE_ENDS: Mutex<BTreeMap<(&str, i64), Instant>> = Mutex::new(BTreeMap::new());
    let Some(import_id) = change.import_id else { return Ok(()) };
    let now = Instant::now();
    let mut pause_ends = PAUSE_ENDS.lock().expect("no holder of the lock panics");
    let pause_end = *pause_ends.entry((subscriber, import_id)).or_insert(now + TENANT_PAUSE);
    if now < pause_end { Err(HandlerError::pause_tenant(pause_end - now)) } else { Ok(()) }
}

/// Records the large events that become held rows. Each is the first of its key, so only a spill holds it.
pub(super) struct SpillRecorder {
    pub inner: Arc<dyn Store>,
    pub journal: Journal,
}

impl StoreDecorator for SpillRecorder {
    fn get_inner(&self) -> &dyn Store {
        &*self.inner
    }

    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        let outcome = self.inner.commit_checkpoint(commit).await?;
        for write in commit.writes.iter().filter(|_| matches!(outcome, CommitOutcome::Committed { .. })) {
            if let DeliveryWrite::Upsert(entry, status) = write
                && status.state == FailureState::Held
                && entry.event.size() >= PADDING_BYTES
            {
                self.journal.record(SPILLED, entry.id);
            }
        }
        Ok(outcome)
    }
}
