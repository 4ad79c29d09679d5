//! How the three repositories of one store affect each other.

use super::support::*;
use sendoff_core::{
    CheckpointCommit, CheckpointRepository, CommitOutcome, ConsumerKind, ConsumerUpdate, DLQRepository, Decorated,
    Entry, Error, FailureFilter, FailureState, OutboxRepository, Registration, Store, StoreDecorator, StoreError,
    SubscriberId, TypeFilter,
    consumers::register_consumer,
    repositories::{Marked, NamedOutbox, Saved},
};
use std::{assert_matches, sync::Arc, time::Duration};
use tokio::sync::Notify;

pub(super) async fn reset_keeps_the_dead_letters_of_a_checkpoint_loop(store: &Arc<dyn Store>) -> TestResult {
    let [a, b] = fill_log(store, ["a", "b"]).await?;
    let dead = store.add_failed_event("export", &a, "invalid").await?;
    let replayed = store.add_failed_event("export", &b, "invalid").await?;
    assert_eq!(store.update_checkpoint("export", &b).await?, Saved::Done);
    assert_eq!(store.mark_retrying(replayed).await?, Marked::Done);

    assert!(store.reset_checkpoint("export").await?);
    assert_eq!(store.add_failed_event("export", &a, "invalid").await?, dead);
    assert_eq!(store.get_retrying_events("export", 10).await?.pop().map(|row| row.entry), Some(b));
    assert_eq!(store.mark_resolved(replayed, "export").await?, Marked::Done);
    Ok(())
}

pub(super) async fn reset_keeps_the_failed_entries_of_a_drain(store: &Arc<dyn Store>) -> TestResult {
    let [a, b, _] = add_events(store, ["a", "b", "c"]).await?;
    store.claim_pending_events(3, HOUR).await?;
    assert_eq!([store.mark_published(a).await?, store.mark_failed(b, "invalid").await?], [Marked::Done; 2]);
    assert!(store.reset_checkpoint("outbox").await?);
    assert_eq!(get_counts(store).await?, [2, 0, 1]);
    assert_eq!(list_pending_types(store, 10).await?, ["a", "c"]);
    assert_eq!(store.requeue_failed().await?, 1);
    assert_eq!(list_pending_types(store, 10).await?, ["a", "b", "c"]);
    Ok(())
}

pub(super) async fn retrying_row_of_a_worker_is_changed_only_by_a_reset(store: &Arc<dyn Store>) -> TestResult {
    let (id, types) = ("mail".parse()?, TypeFilter::all());
    register_consumer(&**store, &Registration { id, kind: ConsumerKind::Subscriber, types, lanes: 4, start: 0 })
        .await?;
    let [a, b] = fill_log(store, ["a", "b"]).await?;
    let retrying = store.add_failed_event("mail", &a, "invalid").await?;
    store.add_failed_event("mail", &b, "invalid").await?;
    assert_eq!(store.mark_retrying(retrying).await?, Marked::Done);

    assert_eq!(store.mark_resolved(retrying, "ada").await?, Marked::Forbidden(FailureState::Retrying));
    assert_matches!(store.add_failed_event("mail", &a, "invalid").await, Err(Error::Misconfigured(_)));
    assert_matches!(NamedOutbox::new(store.clone(), "mail")?.requeue_failed().await, Err(Error::Misconfigured(_)));
    assert!(store.reset_checkpoint("mail").await?);
    assert_eq!(store.count(&FailureFilter::any_state()).await?, 0);
    Ok(())
}

pub(super) async fn dead_letter_of_a_drain_is_a_failed_entry(store: &Arc<dyn Store>) -> TestResult {
    let [a, b, _] = fill_log(store, ["a", "b", "c"]).await?;
    // The first is recorded before the drain registers.
    store.add_failed_event("outbox", &a, "invalid").await?;
    assert_eq!(list_pending_types(store, 10).await?, ["b", "c"]);
    store.add_failed_event("outbox", &b, "invalid").await?;
    assert_eq!(get_counts(store).await?, [1, 0, 2]);
    assert_eq!(store.replay(&FailureFilter::default()).await?, 2);
    assert_eq!(list_pending_types(store, 10).await?, ["a", "b", "c"]);
    Ok(())
}

pub(super) async fn external_event_with_a_used_id_does_not_affect_that_entry(store: &Arc<dyn Store>) -> TestResult {
    let [logged] = fill_log(store, ["logged"]).await?;
    let [event] = create_events(["external"]);
    assert_eq!(list_pending_types(store, 10).await?, ["logged"]);
    let id = store.add_failed_event("outbox", &Entry { event, ..logged }, "invalid").await?;
    assert_eq!(list_pending_types(store, 10).await?, ["logged"]);

    assert_eq!(store.mark_retrying(id).await?, Marked::Done);
    let ids = Vec::from_iter(store.claim_pending_events(10, HOUR).await?.iter().map(|entry| entry.id));
    assert_eq!(store.mark_many_published(&ids).await?, [Marked::Done; 2]);
    assert_eq!(get_counts(store).await?, [0, 2, 0]);
    Ok(())
}

pub(super) async fn event_published_twice_has_two_dead_letters(store: &Arc<dyn Store>) -> TestResult {
    let [event] = create_events(["a"]);
    store.add_events(vec![event.clone(), event]).await?;
    for entry in store.read(0, 2).await? {
        store.add_failed_event("export", &entry, "invalid").await?;
    }
    assert_eq!(store.count(&FailureFilter::default()).await?, 2);
    Ok(())
}

pub(super) async fn only_positions_in_the_log_hold_retention_back(store: &Arc<dyn Store>) -> TestResult {
    let [id] = add_events(store, ["a"]).await?;
    let audit = NamedOutbox::new(store.clone(), "audit")?;
    assert_eq!(store.save_source_position("import", 0).await?, Saved::Done);
    assert_eq!(store.mark_published(id).await?, Marked::Done);
    assert_eq!(list_pending_types(&audit, 10).await?, ["a"]);
    assert_eq!(store.cleanup_published(Duration::ZERO).await?, 0);
    assert_eq!(audit.mark_published(id).await?, Marked::Done);
    assert_eq!(store.cleanup_published(Duration::ZERO).await?, 1);
    Ok(())
}

/// Prunes the log just before each update of a consumer.
struct PruningUpdates(Arc<dyn Store>);

impl StoreDecorator for PruningUpdates {
    fn get_inner(&self) -> &dyn Store {
        &*self.0
    }

    async fn update_consumer(&self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError> {
        self.0.delete_entries(self.0.get_bounds().await?.head, Duration::ZERO, 100).await?;
        self.0.update_consumer(id, update).await
    }
}

pub(super) async fn reset_is_retried_if_the_log_is_pruned_meanwhile(store: &Arc<dyn Store>) -> TestResult {
    let [entry] = fill_log(store, ["a"]).await?;
    assert_eq!(store.update_checkpoint("export", &entry).await?, Saved::Done);
    assert!(Decorated(PruningUpdates(store.clone())).reset_checkpoint("export").await?);
    let checkpoint = store.get_checkpoint("export").await?.ok_or("the reset checkpoint is missing")?;
    assert_eq!((checkpoint.position, checkpoint.events_processed), (entry.position, 0));
    Ok(())
}

/// Never completes a commit of the consumer `blocked`.
struct BlockingCommits {
    store: Arc<dyn Store>,
    is_blocked: Notify,
}

impl StoreDecorator for BlockingCommits {
    fn get_inner(&self) -> &dyn Store {
        &*self.store
    }

    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        if commit.subscriber.as_str() == "blocked" {
            self.is_blocked.notify_one();
            std::future::pending::<()>().await;
        }
        self.store.commit_checkpoint(commit).await
    }
}

pub(super) async fn blocked_loop_does_not_delay_another(store: &Arc<dyn Store>) -> TestResult {
    let [entry] = fill_log(store, ["a"]).await?;
    let decorated = Decorated(BlockingCommits { store: store.clone(), is_blocked: Notify::new() });
    let run_other_loops = async {
        decorated.0.is_blocked.notified().await;
        TestResult::Ok((decorated.update_checkpoint("other", &entry).await?, decorated.mark_published(entry.id).await?))
    };
    tokio::select! {
        result = decorated.update_checkpoint("blocked", &entry) => panic!("the blocked call returned {result:?}"),
        results = run_other_loops => assert_eq!(results?, (Saved::Done, Marked::Done)),
    }
    // The cancelled call has released its lock.
    assert_eq!(store.update_checkpoint("blocked", &entry).await?, Saved::Done);
    Ok(())
}
