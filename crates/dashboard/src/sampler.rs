//! Reads the status at an interval, for the plots and the error cache. Both live in memory, one for each router.

use crate::error_cache::ErrorCache;
use sendoff_core::{Anchor, StoreError};
use sendoff_runtime::{Error, Sendoff, admin::Status};
use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::Duration,
};
use tokio::{
    runtime::Handle,
    time::{Instant, MissedTickBehavior},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

const MAX_SAMPLES: usize = 720;

#[derive(Clone, Copy, Default)]
pub(crate) struct Sample {
    pub backlog: Option<f64>,
    pub is_capped: bool,
    pub dead: Option<f64>,
    pub published_per_second: Option<f64>,
    pub handled_per_second: Option<f64>,
}

/// Oldest first. While the store gives no answer, the samples are empty.
type History = VecDeque<(Instant, Sample)>;

pub(crate) struct Sampler {
    sendoff: Sendoff,
    interval: Duration,
    stop: CancellationToken,
    history: Arc<Mutex<History>>,
    pub error_cache: Arc<ErrorCache>,
    task: OnceLock<AbortOnDropHandle<Option<()>>>,
}

impl Sampler {
    pub fn new(sendoff: Sendoff, interval: Duration, stop: CancellationToken) -> Self {
        Self { sendoff, interval, stop, history: Arc::default(), error_cache: Arc::default(), task: OnceLock::new() }
    }

    /// Does nothing if it has started, or if there is no runtime yet.
    pub fn start(&self) {
        let Ok(runtime) = Handle::try_current() else { return };
        self.task.get_or_init(|| {
            let sampling =
                run_sampling(self.sendoff.clone(), self.interval, self.history.clone(), self.error_cache.clone());
            AbortOnDropHandle::new(runtime.spawn(self.stop.clone().run_until_cancelled_owned(sampling)))
        });
    }

    /// Each sample with its age in seconds when the newest was taken, oldest first.
    pub fn get_history(&self) -> Vec<(f64, Sample)> {
        let history = lock(&self.history);
        let Some(&(newest, _)) = history.back() else { return Vec::new() };
        history.iter().map(|&(at, sample)| ((newest - at).as_secs_f64(), sample)).collect()
    }
}

fn lock(history: &Mutex<History>) -> MutexGuard<'_, History> {
    history.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn run_sampling(
    sendoff: Sendoff,
    interval: Duration,
    history: Arc<Mutex<History>>,
    error_cache: Arc<ErrorCache>,
) {
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut previous: Option<Reading> = None;
    loop {
        ticks.tick().await;
        // An outage or a restore is a gap in the plots. The pages report the cause of an outage.
        let reading = take_reading(&sendoff, previous.as_ref().map_or_default(|it| it.anchor)).await.ok();
        let now = Instant::now();
        let sample = reading.as_ref().map_or_default(|reading| Sample::from_readings(reading, previous.as_ref()));
        previous = reading;
        push_sample(&mut lock(&history), now, sample);
        match &previous {
            Some(reading) => error_cache.refresh_snapshot(&sendoff, &reading.status).await,
            // After a restore, the cached ids may name other rows.
            None => error_cache.set_snapshot(None),
        }
    }
}

fn push_sample(history: &mut History, taken_at: Instant, sample: Sample) {
    if history.len() == MAX_SAMPLES {
        history.pop_front();
    }
    history.push_back((taken_at, sample));
}

/// A status, and the history that it was read in.
struct Reading {
    taken_at: Instant,
    status: Status,
    anchor: Anchor,
}

/// Fails unless the log still has `previous_anchor`.
async fn take_reading(sendoff: &Sendoff, previous_anchor: Anchor) -> Result<Reading, Error> {
    // The store's time and head are read first, and a long search of the log may follow.
    let taken_at = Instant::now();
    let status = sendoff.admin().status().await?;
    let anchor = sendoff.admin().renew_anchor(previous_anchor).await?;
    if anchor.position < status.outbox.head {
        return Err(StoreError::HistoryChanged.into());
    }
    Ok(Reading { taken_at, status, anchor })
}

impl Sample {
    fn from_readings(reading: &Reading, previous: Option<&Reading>) -> Self {
        let status = &reading.status;
        let get_rate = |count_events: fn(&Status, &Status) -> Option<u64>| {
            let previous = previous.filter(|previous| previous.taken_at < reading.taken_at)?;
            Some(count_events(&previous.status, status)? as f64 / (reading.taken_at - previous.taken_at).as_secs_f64())
        };
        Self {
            backlog: status.subscribers.iter().map(|it| (!it.lag_unknown).then_some(it.lag_events as f64)).sum(),
            is_capped: status.subscribers.iter().any(|it| it.pending_capped),
            dead: Some(status.subscribers.iter().map(|it| it.dead as f64).sum()),
            published_per_second: get_rate(|before, now| now.outbox.head.checked_sub(before.outbox.head)),
            handled_per_second: get_rate(count_handled),
        }
    }
}

/// `None` if a subscriber's count fell, or appeared above 0. A reset or a restore does that without changing the log.
fn count_handled(before: &Status, now: &Status) -> Option<u64> {
    let mut handled_count = 0;
    for subscriber in &now.subscribers {
        match before.subscribers.iter().find(|it| it.id == subscriber.id) {
            Some(earlier) => handled_count += subscriber.processed.checked_sub(earlier.processed)?,
            None if subscriber.processed > 0 => return None,
            None => {}
        }
    }
    Some(handled_count)
}
