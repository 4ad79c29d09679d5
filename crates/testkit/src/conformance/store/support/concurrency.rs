use super::{RuleResult, TestStore};
use std::time::Duration;
use tokio::{task::JoinHandle, time::Instant};

/// Longer than the resolution of any store's clock.
pub const CLOCK_TICK: Duration = Duration::from_millis(20);
/// How long a rule waits for something that must happen.
pub const TIMEOUT: Duration = Duration::from_secs(20);

pub async fn wait_for_clock_tick() {
    tokio::time::sleep(CLOCK_TICK).await;
}

pub async fn wait_until<F>(description: &str, condition: impl Fn() -> F) -> RuleResult
where
    F: Future<Output = RuleResult<bool>>,
{
    let deadline = Instant::now() + TIMEOUT;
    while !condition().await? {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        wait_for_clock_tick().await;
    }
    Ok(())
}

/// Spawns `work` while a transaction is open, and waits briefly for it. A store may block it until that one ends.
pub async fn spawn_beside_transaction<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    let task = tokio::spawn(work);
    let deadline = Instant::now() + CLOCK_TICK * 10;
    while !task.is_finished() && Instant::now() < deadline {
        tokio::time::sleep(CLOCK_TICK / 10).await;
    }
    task
}

/// Runs `work` in `task_count` tasks, passing each its index.
pub async fn run_concurrently<T, F>(
    store: &TestStore,
    task_count: usize,
    work: impl Fn(TestStore, usize) -> F,
) -> RuleResult<Vec<T>>
where
    T: Send + 'static,
    F: Future<Output = RuleResult<T>> + Send + 'static,
{
    let tasks: Vec<_> = (0..task_count).map(|task_index| tokio::spawn(work(store.clone(), task_index))).collect();
    futures_util::future::try_join_all(tasks).await?.into_iter().collect()
}
