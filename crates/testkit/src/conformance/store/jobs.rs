use super::support::*;
use sendoff_core::Uuid;

pub(super) async fn job_lease_is_exclusive_until_it_expires(store: TestStore) -> RuleResult {
    let (owner, other) = (Uuid::new_v4(), Uuid::new_v4());
    assert!(store.acquire_job_lease("prune", owner, HOUR).await?);
    assert!(!store.acquire_job_lease("prune", other, Duration::ZERO).await?);
    assert!(!store.acquire_job_lease("prune", other, HOUR).await?, "a refused request changes nothing");
    assert!(store.acquire_job_lease("backfill it's", other, HOUR).await?);
    assert!(store.acquire_job_lease("prune", owner, CLOCK_TICK).await?);
    wait_until("the lease expires", || async { Ok(store.acquire_job_lease("prune", other, HOUR).await?) }).await?;
    assert!(!store.acquire_job_lease("prune", owner, HOUR).await?);
    Ok(())
}

pub(super) async fn one_of_concurrent_workers_acquires_a_job_lease(store: TestStore) -> RuleResult {
    store.acquire_job_lease("expired", Uuid::new_v4(), Duration::ZERO).await?;
    wait_for_clock_tick().await;
    for name in ["new", "expired"] {
        let results = run_concurrently(&store, 6, |store, _| async move {
            Ok(store.acquire_job_lease(name, Uuid::new_v4(), HOUR).await?)
        });
        assert_eq!(results.await?.into_iter().filter(|&is_acquired| is_acquired).count(), 1, "{name}");
    }
    Ok(())
}
