use super::support::*;
use sendoff_core::*;
use std::{assert_matches, time::Duration};

fn create_keyed_event(key: &str) -> Envelope {
    Envelope::builder("order.placed", &()).idempotency_key(key).build().expect("a valid event")
}

async fn commit_idempotent(store: &TestStore, events: &[Envelope]) -> Result<Vec<StagedEvent>, StoreError> {
    let mut transaction = store.begin(TransactionKind::Application).await?;
    let staged = transaction.stage_idempotent(events).await;
    transaction.commit().await?;
    staged
}

async fn list_event_ids(store: &TestStore) -> RuleResult<Vec<Uuid>> {
    Ok(store.read_events().await?.iter().map(Envelope::event_id).collect())
}

pub(super) async fn only_the_first_event_of_a_key_is_stored(store: TestStore) -> RuleResult {
    if !check_support(commit_idempotent(&store, &[]).await)? {
        return Ok(());
    }
    let first = create_keyed_event("it's \"é\" \\");
    commit_idempotent(&store, std::slice::from_ref(&first)).await?;
    let [second, repeat_in_batch] = [(); 2].map(|()| create_keyed_event("B"));
    let (repeat, other_case) = (create_keyed_event("it's \"é\" \\"), create_keyed_event("b"));
    let batch = [second.clone(), repeat, create_event("order.placed"), repeat_in_batch, other_case];
    let staged = commit_idempotent(&store, &batch).await?;
    let first_event_ids = Vec::from_iter(staged.iter().map(|event| event.get_first_event_id()));
    assert_eq!(first_event_ids, [None, Some(first.event_id()), None, Some(second.event_id()), None]);

    let entries = store.read_entries_after(0).await?;
    assert_eq!(list_event_ids(&store).await?, [&first, &batch[0], &batch[2], &batch[4]].map(Envelope::event_id));
    assert!(staged.iter().filter_map(|event| event.get_outbox_id()).eq(entries[1..].iter().map(|entry| entry.id)));
    assert!(entries.iter().all(|entry| entry.event.idempotency_key().is_none()));
    assert_eq!(commit_idempotent(&store, &batch[..1]).await?, [StagedEvent::Duplicate(second.event_id())]);
    Ok(())
}

pub(super) async fn rollback_frees_an_idempotency_key(store: TestStore) -> RuleResult {
    if !check_support(commit_idempotent(&store, &[]).await)? {
        return Ok(());
    }
    let mut transaction = store.begin(TransactionKind::Application).await?;
    transaction.savepoint().await?;
    transaction.stage_idempotent(&[create_keyed_event("k")]).await?;
    transaction.rollback_savepoint().await?;
    assert_matches!(transaction.stage_idempotent(&[create_keyed_event("k")]).await?[..], [StagedEvent::Stored(_)]);
    assert_matches!(transaction.stage_idempotent(&[create_keyed_event("k")]).await?[..], [StagedEvent::Duplicate(_)]);

    let (event, waiting_store) = (create_keyed_event("k"), store.clone());
    let event_id = event.event_id();
    let waiting = spawn_beside_transaction(async move { commit_idempotent(&waiting_store, &[event]).await }).await;
    transaction.rollback().await?;
    assert_matches!(waiting.await??[..], [StagedEvent::Stored(_)]);
    assert_eq!(list_event_ids(&store).await?, [event_id]);
    Ok(())
}

pub(super) async fn racing_transactions_store_a_key_once(store: TestStore) -> RuleResult {
    if !check_support(commit_idempotent(&store, &[]).await)? {
        return Ok(());
    }
    let publish_keys = async |store: TestStore, task_index: usize| {
        let mut events = ["a", "b", "c"].map(create_keyed_event);
        events.rotate_left(task_index % 3);
        let staged = loop {
            let mut transaction = store.begin(TransactionKind::Application).await?;
            match transaction.stage_idempotent(&events).await {
                // A transaction that reads a snapshot cannot see the other's event.
                Err(StoreError::Busy(cause)) if store.classify_conflict(&*cause) == Some(Conflict::Serialization) => {}
                staged => break staged.map(|staged| (staged, transaction))?,
            }
        };
        staged.1.commit().await?;
        let ids =
            staged.0.iter().zip(&events).map(|(staged, event)| staged.get_first_event_id().unwrap_or(event.event_id()));
        Ok(collect_sorted(ids))
    };
    let returned_ids = run_concurrently(&store, 6, publish_keys).await?;
    let stored_ids = collect_sorted(list_event_ids(&store).await?);
    assert_eq!(returned_ids, vec![stored_ids; 6]);
    Ok(())
}

pub(super) async fn expired_idempotency_key_can_be_used_again(store: TestStore) -> RuleResult {
    if !check_support(commit_idempotent(&store, &["a", "b"].map(create_keyed_event)).await)? {
        return Ok(());
    }
    assert_eq!(store.delete_expired(Expirable::IdempotencyKeys, HOUR, 10).await?, 0);
    assert_eq!(store.delete_expired(Expirable::IdempotencyKeys, Duration::ZERO, 1).await?, 1);
    commit_idempotent(&store, &["a", "b"].map(create_keyed_event)).await?;
    assert_eq!(store.read_events().await?.len(), 3);
    Ok(())
}
