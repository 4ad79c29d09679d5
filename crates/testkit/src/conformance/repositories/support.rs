use sendoff_core::{BoxError, Entry, Envelope, OutboxId, OutboxRepository};
use std::time::Duration;

pub(super) type TestResult<T = ()> = Result<T, BoxError>;

pub(super) const HOUR: Duration = Duration::from_secs(3600);

/// One event of each of these types.
pub(super) fn create_events<const N: usize>(types: [&str; N]) -> [Envelope; N] {
    types.map(|event_type| Envelope::new(event_type, &7).expect("the event type is valid"))
}

pub(super) async fn add_events<const N: usize>(
    outbox: &dyn OutboxRepository,
    types: [&str; N],
) -> TestResult<[OutboxId; N]> {
    let ids = outbox.add_events(create_events(types).into()).await?;
    Ok(ids.try_into().map_err(|ids| format!("`add_events` returned {ids:?} for {N} events"))?)
}

/// Adds events to an empty log, and returns their entries.
pub(super) async fn fill_log<const N: usize>(
    outbox: &dyn OutboxRepository,
    types: [&str; N],
) -> TestResult<[Entry; N]> {
    add_events(outbox, types).await?;
    let entries = outbox.read(0, N).await?;
    Ok(entries.try_into().map_err(|entries| format!("`read` returned {entries:?} for {N} events"))?)
}

pub(super) async fn list_pending_types(outbox: &dyn OutboxRepository, limit: usize) -> TestResult<Vec<String>> {
    Ok(outbox.get_pending_events(limit).await?.iter().map(|entry| entry.event.event_type().to_owned()).collect())
}

/// The pending, published and failed counts.
pub(super) async fn get_counts(outbox: &dyn OutboxRepository) -> TestResult<[u64; 3]> {
    let stats = outbox.get_stats().await?;
    Ok([stats.pending, stats.published, stats.failed])
}

/// Polls `condition`. The rule's own timeout bounds the wait.
pub(super) async fn wait_until<F: Future<Output = TestResult<bool>>>(condition: impl Fn() -> F) -> TestResult {
    while !condition().await? {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}
