use super::JoinedFixture;
use crate::conformance::store::{
    event_log, idempotency_keys, inbox, notifications, round_trips, support::*, tombstones, transactions,
};
use sendoff_core::*;
use sendoff_memory::MemoryStore;
use std::{assert_matches, sync::Arc};

/// Stages and records in one transaction, and checks what is visible before and after its end.
async fn check_atomicity(store: &TestStore, should_commit: bool) -> RuleResult {
    let (consumer, events) = (parse_id("billing"), create_events(2));
    let event_id = events[0].event_id();
    let mut transaction = store.begin(TransactionKind::Application).await?;
    let ids = transaction.stage(&events).await?;
    assert!(transaction.record_in_inbox(&consumer, event_id).await?);
    assert_eq!(store.read_events().await?, []);
    assert!(!store.has_inbox_record(&consumer, event_id).await?);

    if should_commit {
        transaction.commit().await?;
        assert_eq!(store.read_events().await?, events);
        assert_eq!(get_positions(&store.find_entries(Lookup::Ids(&ids)).await?), [1, 2]);
    } else {
        transaction.rollback().await?;
        assert_eq!(get_positions(&store.publish_entries::<1>().await?), [1], "a rollback leaves no event and no gap");
    }
    assert_eq!(store.has_inbox_record(&consumer, event_id).await?, should_commit);
    Ok(())
}

pub(super) async fn joined_writes_commit_with_the_driver(fixture: JoinedFixture) -> RuleResult {
    check_atomicity(&fixture.join_adapter(), true).await
}

pub(super) async fn joined_writes_roll_back_with_the_driver(fixture: JoinedFixture) -> RuleResult {
    check_atomicity(&fixture.join_adapter(), false).await
}

pub(super) async fn joined_events_follow_savepoints(fixture: JoinedFixture) -> RuleResult {
    transactions::savepoints_nest_and_undo_only_their_own_work(fixture.join_adapter()).await
}

pub(super) async fn joined_inbox_records_follow_savepoints(fixture: JoinedFixture) -> RuleResult {
    transactions::savepoint_rollback_undoes_inbox_records(fixture.join_adapter()).await
}

pub(super) async fn joined_batches_keep_their_order(fixture: JoinedFixture) -> RuleResult {
    event_log::commits_get_dense_positions_in_order(fixture.join_adapter()).await
}

pub(super) async fn joined_batch_may_be_empty(fixture: JoinedFixture) -> RuleResult {
    transactions::empty_transactions_and_batches_commit(fixture.join_adapter()).await
}

pub(super) async fn joined_event_keeps_every_field(fixture: JoinedFixture) -> RuleResult {
    round_trips::every_field_is_kept(fixture.join_adapter()).await
}

pub(super) async fn joined_late_commit_is_not_skipped(fixture: JoinedFixture) -> RuleResult {
    event_log::late_commit_is_not_skipped(fixture.join_adapter()).await
}

pub(super) async fn joined_inbox_records_an_event_once(fixture: JoinedFixture) -> RuleResult {
    inbox::inbox_records_an_event_once_for_each_consumer(fixture.join_adapter()).await?;
    inbox::check_overlapping_records(&fixture.join_adapter(), &fixture.adapter).await
}

pub(super) async fn joined_event_is_stored_once_for_its_key(fixture: JoinedFixture) -> RuleResult {
    idempotency_keys::only_the_first_event_of_a_key_is_stored(fixture.join_adapter()).await
}

pub(super) async fn joined_cancel_commits_with_the_driver(fixture: JoinedFixture) -> RuleResult {
    tombstones::cancel_replaces_events_that_are_not_due(fixture.join_adapter()).await
}

pub(super) async fn joined_staging_notifies(fixture: JoinedFixture) -> RuleResult {
    let (store, events) = (fixture.join_adapter(), create_events(1));
    let announces_events =
        |notification| matches!(notification, Notification::Staged | Notification::Committed | Notification::Head(1..));
    notifications::receive_notification(&store, "staging", announces_events, store.commit_events(&events)).await?;
    assert_eq!(store.read_events().await?, events);
    Ok(())
}

struct Forwarding(TestStore);

impl StoreDecorator for Forwarding {
    fn get_inner(&self) -> &dyn Store {
        &*self.0
    }
}

pub(super) async fn joined_transaction_accepts_a_decorated_store(fixture: JoinedFixture) -> RuleResult {
    let decorate = |store| TestStore(Arc::new(Decorated(Forwarding(store))));
    check_atomicity(&(fixture.join)(decorate(decorate(fixture.adapter.clone()))), true).await
}

pub(super) async fn joined_transaction_rejects_another_adapter(fixture: JoinedFixture) -> RuleResult {
    let store = (fixture.join)(TestStore(Arc::new(MemoryStore::new())));
    let mut transaction = store.begin(TransactionKind::Application).await?;
    assert_matches!(transaction.stage(&create_events(1)).await, Err(StoreError::Misconfigured(_)));
    let recorded = transaction.record_in_inbox(&parse_id("billing"), Uuid::new_v4()).await;
    assert_matches!(recorded, Err(StoreError::Misconfigured(_)));
    transaction.commit().await?;
    assert_eq!(fixture.adapter.read_events().await?, []);
    Ok(())
}
