//! Decides from measured handler times how large jobs are, and whether more executors should run.
//!
//! A transactional handler of single events is in one of two modes. While it is fast, one job runs at a time, as a shared
//! commit. While it is slow, one-event transactions run concurrently. Those wait for each other's row locks, which makes
//! a fast handler look slow, so the shared mode is tried again at growing intervals.

use crate::{
    Order,
    subscriber::{Handler, SubscriberConfig, TransactionalHandler},
};
use std::time::{Duration, Instant};

/// Waking another executor costs more than a handler this fast.
const FAST_CALL: Duration = Duration::from_micros(20);
/// Events share a transaction only while each is about this fast.
const FAST_TRANSACTIONAL_CALL: Duration = Duration::from_millis(3);
/// The shared mode ends when calls have exceeded [`FAST_TRANSACTIONAL_CALL`] by this much in total.
const MAX_EXCESS_TIME: Duration = Duration::from_millis(50);
/// A shared transaction is sized to last about this long, because it holds locks.
const TARGET_TRANSACTION_TIME: Duration = Duration::from_millis(50);
/// Enough events that the first waits for row locks do not decide the result of a probe.
const PROBE_SIZE: usize = 64;
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(250);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(16);

pub(super) struct BatchSizer {
    /// The most items that the next job may have. While it is 0, a running job's executor takes the next one.
    pub job_size: usize,
    kind: HandlerKind,
    mode: Mode,
    shared_size: usize,
    max_shared_size: usize,
    probe_interval: Duration,
    running_count: usize,
    has_shared_job: bool,
    is_sequential: bool,
    /// No other job can run beside this one, so splitting it would only add commits.
    is_serial: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum HandlerKind {
    Plain { last_job_time: Duration },
    TransactionalEach,
    TransactionalBatch,
}

#[derive(Clone, Copy)]
enum Mode {
    Shared { excess_time: Duration },
    Concurrent { probe_at: Instant },
}

/// A transactional job that has started.
#[derive(Clone, Copy)]
pub(super) struct RunningJob {
    is_shared: bool,
    /// No other job was running, so its time is the handler's own.
    is_alone: bool,
}

impl BatchSizer {
    pub fn new(config: &SubscriberConfig) -> Self {
        let plain = HandlerKind::Plain { last_job_time: Duration::ZERO };
        let (kind, job_size) = match config.handler {
            Handler::Each(_) => (plain, 1),
            Handler::Batch(_) => (plain, config.max_batch),
            Handler::Transactional(TransactionalHandler::Each(_)) => (HandlerKind::TransactionalEach, 1),
            Handler::Transactional(TransactionalHandler::Batch(_)) => {
                (HandlerKind::TransactionalBatch, config.max_batch)
            }
        };
        let is_sequential = config.order == Order::Sequential;
        Self {
            job_size,
            kind,
            mode: Mode::Shared { excess_time: Duration::ZERO },
            shared_size: job_size,
            max_shared_size: config.max_batch,
            probe_interval: MIN_PROBE_INTERVAL,
            running_count: 0,
            has_shared_job: false,
            is_sequential,
            is_serial: is_sequential || config.concurrency == 1,
        }
    }

    #[inline]
    pub fn needs_more_executors(&self) -> bool {
        match self.kind {
            HandlerKind::Plain { last_job_time } => last_job_time > FAST_CALL,
            _ => matches!(self.mode, Mode::Concurrent { .. }),
        }
    }

    /// The time of a transactional job includes its commit, so [`record_transaction`](Self::record_transaction) counts.
    #[inline]
    pub fn record_job(&mut self, duration: Duration) {
        if let HandlerKind::Plain { last_job_time } = &mut self.kind {
            *last_job_time = duration;
        }
    }

    /// `None` if the job must be given back, because another executor has just started a shared one.
    pub fn start_transactional_job(&mut self, event_count: usize) -> Option<RunningJob> {
        let job = RunningJob { is_shared: event_count > 1, is_alone: self.running_count == 0 };
        if job.is_shared && self.has_shared_job {
            return None;
        }
        self.has_shared_job |= job.is_shared;
        self.running_count += 1;
        self.update_job_size();
        Some(job)
    }

    pub fn finish_transactional_job(&mut self, job: RunningJob, now: Instant) {
        self.has_shared_job &= !job.is_shared;
        self.running_count -= 1;
        if matches!(self.mode, Mode::Concurrent { probe_at } if probe_at <= now) {
            self.mode = Mode::Shared { excess_time: Duration::ZERO };
            self.shared_size = PROBE_SIZE.min(self.max_shared_size);
        }
        self.update_job_size();
    }

    /// The calls of `job` for `event_count` events took `duration`, one after another in one transaction.
    pub fn record_transaction(
        &mut self,
        job: RunningJob,
        event_count: usize,
        duration: Duration,
        has_failed: bool,
        now: Instant,
    ) {
        let Mode::Shared { excess_time } = &mut self.mode else { return };
        if !job.is_alone {
            return;
        }
        *excess_time = (*excess_time + duration).saturating_sub(FAST_TRANSACTIONAL_CALL * event_count as u32);
        if *excess_time > MAX_EXCESS_TIME && !self.is_serial {
            return self.record_slow_transaction(now);
        }
        if excess_time.is_zero() && event_count >= PROBE_SIZE {
            self.probe_interval = MIN_PROBE_INTERVAL;
        }
        let fitting_count = TARGET_TRANSACTION_TIME.as_nanos() * event_count as u128 / duration.as_nanos().max(1);
        let next_size = if has_failed { self.shared_size / 2 } else { self.shared_size.saturating_mul(2) };
        self.shared_size = next_size.min(fitting_count as usize).clamp(1, self.max_shared_size);
    }

    /// A transaction has taken so long that other events should not wait for it.
    pub fn record_slow_transaction(&mut self, now: Instant) {
        if self.kind != HandlerKind::TransactionalEach || self.is_serial {
            return;
        }
        if let Mode::Shared { .. } = self.mode {
            self.probe_interval = (self.probe_interval * 2).min(MAX_PROBE_INTERVAL);
        }
        self.mode = Mode::Concurrent { probe_at: now + self.probe_interval };
        self.update_job_size();
    }

    /// A shared commit has waited for another process's, beside which one-event transactions could have run.
    pub fn record_other_process(&mut self) {
        self.is_serial = self.is_sequential;
    }

    fn update_job_size(&mut self) {
        let is_blocked = self.has_shared_job || self.kind == HandlerKind::TransactionalEach && self.running_count > 0;
        self.job_size = match self.mode {
            Mode::Concurrent { .. } => 1,
            Mode::Shared { .. } if is_blocked => 0,
            Mode::Shared { .. } => self.shared_size,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Subscriber;
    use sendoff_core::Start;

    const FAST: Duration = Duration::from_micros(100);
    const SLOW: Duration = Duration::from_millis(60);

    fn create_sizer() -> BatchSizer {
        BatchSizer::new(&Subscriber::transactional("main", Start::Beginning, |_, _| Box::pin(async { Ok(()) })).config)
    }

    fn run_job(sizer: &mut BatchSizer, time_per_event: Duration, now: Instant) {
        let event_count = sizer.job_size;
        let job = sizer.start_transactional_job(event_count).unwrap();
        sizer.record_transaction(job, event_count, time_per_event * event_count as u32, false, now);
        sizer.finish_transactional_job(job, now);
    }

    #[test]
    fn only_one_event_jobs_start_beside_a_shared_one_and_only_if_it_is_slow() {
        let (mut sizer, now) = (create_sizer(), Instant::now());
        run_job(&mut sizer, FAST, now);
        sizer.start_transactional_job(2).unwrap();
        assert_eq!(sizer.job_size, 0);
        sizer.record_slow_transaction(now);
        assert_eq!(sizer.job_size, 1);
        assert!(sizer.start_transactional_job(2).is_none());
    }

    #[test]
    fn handler_that_is_slow_only_beside_others_returns_to_shared_commits() {
        let (mut sizer, now) = (create_sizer(), Instant::now());
        run_job(&mut sizer, SLOW, now);
        assert!(sizer.needs_more_executors());
        let jobs = [(); 3].map(|()| sizer.start_transactional_job(1).unwrap());
        let later = now + MAX_PROBE_INTERVAL;
        for job in jobs {
            sizer.record_transaction(job, 1, SLOW, false, now);
            sizer.finish_transactional_job(job, later);
        }
        run_job(&mut sizer, FAST, later);
        assert_eq!((sizer.job_size, sizer.needs_more_executors()), (2 * PROBE_SIZE, false));
    }
}
