//! Restarts a background task that panics, and reports that it did.

use futures_util::FutureExt;
use std::{
    any::Any,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};
use tokio::task::JoinSet;

const RESTART_DELAY: Duration = Duration::from_millis(250);
/// Longer than [`RESTART_DELAY`], so that a task that keeps panicking is reported without gaps.
const REPORT_DURATION: Duration = Duration::from_secs(5);

/// Clones share their report.
#[derive(Clone, Default)]
pub(crate) struct Supervisor {
    last_panic: Arc<Mutex<Option<(String, Instant)>>>,
}

impl Supervisor {
    /// Spawns `start_task(state)` into `tasks`, and starts it again with a clone of `state` whenever it panics.
    pub fn spawn<S, F>(
        &self,
        tasks: &mut JoinSet<()>,
        task_name: impl Into<String>,
        state: S,
        start_task: impl Fn(S) -> F + Send + 'static,
    ) where
        S: Clone + Send + 'static,
        F: Future<Output = ()> + Send + 'static,
    {
        tasks.spawn(self.clone().supervise(task_name.into(), move || start_task(state.clone())));
    }

    /// Runs the futures of `start_task` until one returns.
    pub async fn supervise<F: Future<Output = ()>>(self, task_name: String, mut start_task: impl FnMut() -> F) {
        while let Err(panic) = AssertUnwindSafe(start_task()).catch_unwind().await {
            let problem = format!("{task_name} {}", describe_panic(&*panic));
            tracing::error!("{problem}; restarting it in {RESTART_DELAY:?}");
            *self.last_panic.lock().unwrap_or_else(PoisonError::into_inner) = Some((problem, Instant::now()));
            tokio::time::sleep(RESTART_DELAY).await;
        }
    }

    /// The last panic, if it is recent.
    pub fn get_problem(&self) -> Option<String> {
        let last_panic = self.last_panic.lock().unwrap_or_else(PoisonError::into_inner);
        last_panic.as_ref().filter(|(_, at)| at.elapsed() < REPORT_DURATION).map(|(problem, _)| problem.clone())
    }
}

/// Returns when a task of `tasks` has panicked, with the payload to resume in the supervised task that owns them.
pub(crate) async fn wait_for_panic(tasks: &mut JoinSet<()>) -> Box<dyn Any + Send> {
    while let Some(result) = tasks.join_next().await {
        if let Some(panic) = result.err().and_then(|error| error.try_into_panic().ok()) {
            return panic;
        }
    }
    std::future::pending().await
}

pub(crate) fn describe_panic(panic: &(dyn Any + Send)) -> String {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    format!("panicked: {}", message.unwrap_or("no message"))
}
