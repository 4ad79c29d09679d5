use super::support::*;

pub(super) async fn health_check_passes_and_writes_nothing(store: TestStore) -> RuleResult {
    store.check_health().await?;
    assert_eq!(store.get_bounds().await?.head, 0);
    assert!(store.list_consumers(None).await?.is_empty());
    Ok(())
}

pub(super) async fn repeated_and_concurrent_migrations_keep_all_data(store: TestStore) -> RuleResult {
    let (lease, entries) = (store.lease_consumer("billing", 1).await?, store.publish_entries::<2>().await?);
    lease.commit(lease.build_commit(1, [build_dead_upsert(&entries[0])])).await?;
    let before = (lease.read_lanes().await?, lease.list_rows().await?);
    run_concurrently(&store, 4, |store, _| async move { Ok(store.migrate().await?) }).await?;
    store.check_health().await?;
    assert_eq!(store.read_entries_after(0).await?, entries);
    assert_eq!((lease.read_lanes().await?, lease.list_rows().await?), before);
    Ok(())
}
