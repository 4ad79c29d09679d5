use super::support::*;
use sendoff_core::*;

async fn commit_record(store: &TestStore, consumer: &str, event_id: Uuid) -> Result<bool, StoreError> {
    let mut transaction = store.begin(TransactionKind::Application).await?;
    let is_new = transaction.record_in_inbox(&parse_id(consumer), event_id).await?;
    transaction.commit().await?;
    Ok(is_new)
}

pub(super) async fn inbox_records_an_event_once_for_each_consumer(store: TestStore) -> RuleResult {
    let event = Uuid::new_v4();
    assert!(commit_record(&store, "billing", event).await?);
    assert!(!commit_record(&store, "billing", event).await?);
    assert!(store.has_inbox_record(&parse_id("billing"), event).await?);
    assert!(!store.has_inbox_record(&parse_id("billing"), Uuid::new_v4()).await?);
    assert!(!store.has_inbox_record(&parse_id("mail"), event).await?);
    assert!(commit_record(&store, "mail", event).await?);
    Ok(())
}

pub(super) async fn one_of_two_overlapping_inbox_records_takes_effect(store: TestStore) -> RuleResult {
    check_overlapping_records(&store, &store).await
}

/// The first record is in an open transaction of `first_store` while `second_store` commits the same one.
pub(super) async fn check_overlapping_records(first_store: &TestStore, second_store: &TestStore) -> RuleResult {
    for should_commit in [true, false] {
        let (event_id, other) = (Uuid::new_v4(), second_store.clone());
        let mut first = first_store.begin(TransactionKind::Application).await?;
        assert!(first.record_in_inbox(&parse_id("billing"), event_id).await?);
        let second = spawn_beside_transaction(async move { commit_record(&other, "billing", event_id).await }).await;
        let is_first_committed =
            if should_commit { first.commit().await.is_ok() } else { first.rollback().await.map(|()| false)? };
        assert_ne!(is_first_committed, matches!(second.await?, Ok(true)), "exactly one takes effect");
        assert!(first_store.has_inbox_record(&parse_id("billing"), event_id).await?);
    }
    Ok(())
}

pub(super) async fn inbox_lookup_returns_the_recorded_ids_of_a_batch(store: TestStore) -> RuleResult {
    let event_ids = Vec::from_iter(std::iter::repeat_with(Uuid::new_v4).take(2000));
    let recorded = [event_ids[0], event_ids[1500], event_ids[1999]];
    for event_id in recorded {
        commit_record(&store, "billing", event_id).await?;
    }
    commit_record(&store, "mail", event_ids[1]).await?;
    let found = store.find_inbox_records(&parse_id("billing"), &event_ids).await?;
    assert_eq!(collect_sorted(found), collect_sorted(recorded));
    assert_eq!(store.find_inbox_records(&parse_id("billing"), &[]).await?, [] as [Uuid; 0]);
    Ok(())
}

pub(super) async fn inbox_records_expire_by_age(store: TestStore) -> RuleResult {
    let events = [(); 3].map(|()| Uuid::new_v4());
    for event in events {
        commit_record(&store, "billing", event).await?;
    }
    assert_eq!(store.delete_expired(Expirable::Inbox, HOUR, 10).await?, 0);
    assert_eq!(store.delete_expired(Expirable::Trail, Duration::ZERO, 10).await?, 0);
    assert_eq!(store.delete_expired(Expirable::Inbox, Duration::ZERO, 2).await?, 2);
    assert_eq!(store.delete_expired(Expirable::Inbox, Duration::ZERO, 2).await?, 1);
    assert!(!store.has_inbox_record(&parse_id("billing"), events[0]).await?);
    assert!(commit_record(&store, "billing", events[0]).await?);
    Ok(())
}

pub(super) async fn clearing_an_inbox_deletes_one_consumers_records_with_the_commit(store: TestStore) -> RuleResult {
    let (billing, mailer, [first, second]) =
        (parse_id("billing"), parse_id("mailer"), [(); 2].map(|()| Uuid::new_v4()));
    let mut transaction = store.begin(TransactionKind::Application).await?;
    for (consumer, event_id) in [(&billing, first), (&billing, second), (&mailer, first)] {
        transaction.record_in_inbox(consumer, event_id).await?;
    }
    transaction.commit().await?;

    let mut transaction = store.begin(TransactionKind::Application).await?;
    transaction.savepoint().await?;
    assert_eq!(transaction.clear_inbox(&mailer).await?, 1);
    transaction.rollback_savepoint().await?;
    assert!(transaction.record_in_inbox(&billing, Uuid::new_v4()).await?);
    assert_eq!(transaction.clear_inbox(&billing).await?, 3);
    assert_eq!(transaction.clear_inbox(&billing).await?, 0);
    assert!(transaction.record_in_inbox(&billing, second).await?);
    assert!(store.has_inbox_record(&billing, first).await?);
    transaction.commit().await?;
    assert_eq!(store.find_inbox_records(&billing, &[first, second]).await?, [second]);
    assert!(store.has_inbox_record(&mailer, first).await?);
    Ok(())
}
