//! One worker on a memory store, with the test in place of its tasks.

use super::{
    super::{Budget, CommitBatch, LogConfig, LogSource},
    Step,
    oracle::{Oracle, SUBSCRIBED_TYPE},
};
use crate::{
    HandlerError, HandlerResult, Order,
    engine::{Dispatch, DispatchPolicy, Dispatcher, Source, WindowSize},
    subscriber::ErrorKind,
};
use futures_util::FutureExt;
use sendoff_core::{consumers::claim_lane, *};
use sendoff_memory::MemoryStore;
use std::{
    pin::pin,
    time::{Duration, Instant},
};

pub(super) const EXECUTOR_COUNT: usize = 3;
pub(super) const HOUR: Duration = Duration::from_secs(3600);
const UNLIMITED: Limit = Limit { count: 10_000, bytes: usize::MAX };
const SUCCESS_CODE: u8 = 9;

/// The call that the coordinator is in.
enum PendingCall {
    Unwritten(CommitBatch),
    Unconfirmed(CommitBatch, Vec<u64>),
    DueRows(DueRows),
    QueuedRows(Vec<QueueSlot>, Vec<Failure>),
    DelayedRows(Vec<Lane>, DueRows),
}

/// What a crash discards.
struct Session {
    worker_id: WorkerId,
    dispatcher: Dispatcher<LogSource>,
    pending_call: Option<(PendingCall, Instant)>,
    /// For each executor, the batch that must be stored before its job may run.
    awaited_batch_numbers: [u64; EXECUTOR_COUNT],
    stored_batch_number: u64,
}

pub(super) struct Simulation {
    policy: DispatchPolicy,
    id: SubscriberId,
    store: MemoryStore,
    now: Instant,
    session: Session,
    oracle: Oracle,
}

fn poll_call<T>(call: impl Future<Output = Result<T, StoreError>>) -> T {
    let mut call = pin!(call);
    (0..2).find_map(|_| call.as_mut().now_or_never()).expect("the memory store yields at most once").unwrap()
}

fn count_lanes(policy: &DispatchPolicy) -> Lane {
    if policy.order == Order::Sequential { 1 } else { 3 }
}

impl Session {
    fn new(policy: &DispatchPolicy, id: &SubscriberId, worker_id: WorkerId) -> Self {
        let types = TypeFilter::new([SUBSCRIBED_TYPE]).unwrap();
        let config = LogConfig {
            subscriber: id.clone(),
            worker_id,
            policy: policy.clone(),
            max_queue_count: 8,
            lane_count: count_lanes(policy).into(),
            handled_types: types.clone(),
            history: Default::default(),
            idle_waiter_count: Default::default(),
            max_window: WindowSize { count: 8, bytes: 1 << 20 },
            max_unstored_in_recovery: 2,
        };
        let mut source = LogSource::new(config, types);
        source.lease_expires_at = Some(Instant::now() + 100_000 * HOUR);
        let mut dispatcher = Dispatcher::new(source, policy.clone());
        dispatcher.keep_pauses_in_memory(Instant::now());
        Self { worker_id, dispatcher, pending_call: None, awaited_batch_numbers: [0; _], stored_batch_number: 0 }
    }
}

impl Simulation {
    pub fn new(policy: DispatchPolicy) -> Self {
        let (store, id) = (MemoryStore::new(), SubscriberId::new("model").unwrap());
        let (types, lanes) = (TypeFilter::new([SUBSCRIBED_TYPE]).unwrap(), count_lanes(&policy));
        let registration = Registration { id: id.clone(), kind: ConsumerKind::Subscriber, types, lanes, start: 0 };
        poll_call(store.create_consumer(&registration));
        let session = Session::new(&policy, &id, WorkerId::new_v4());
        Self { id, store, now: Instant::now(), session, oracle: Oracle::new(policy.clone()), policy }
    }

    pub fn apply_step(&mut self, step: &Step) {
        let is_coordinator_free = self.session.pending_call.is_none();
        let Dispatcher { source, window, .. } = &mut self.session.dispatcher;
        match *step {
            Step::Publish { key, tenant, is_subscribed, delay_minutes } => {
                self.publish_new_event(key, tenant, is_subscribed, delay_minutes)
            }
            Step::Republish(index) if self.oracle.get_head() > 0 => {
                self.publish_event(self.oracle.get_entry(index as Position % self.oracle.get_head() + 1).event.clone());
            }
            Step::ReadPage(count) => {
                if let Some(after) = source.find_cursor(self.oracle.get_head()).filter(|_| source.has_page_capacity()) {
                    let (filter, limit) = (source.build_filter(), Limit { count, ..UNLIMITED });
                    let scan = Scan { after, anchor: Anchor::default(), limit, filter: &filter };
                    source.admit_page(after, &poll_call(self.store.scan_entries(&scan)), &filter, self.now, window);
                }
            }
            Step::TakeJob { executor, max_count } => self.take_job(executor, max_count),
            Step::FinishJob { executor, ref result_codes } => self.finish_job(executor, result_codes),
            Step::Commit if is_coordinator_free => {
                self.session.pending_call = Some((PendingCall::Unwritten(source.take_commit_batch(window)), self.now));
            }
            Step::Fetch { kind, max_count } if is_coordinator_free => self.start_fetch(kind, max_count),
            Step::Commit | Step::Fetch { .. } => self.continue_call(),
            Step::RepeatCommit => {
                self.session.pending_call = self.session.pending_call.take().map(|(call, requested_at)| match call {
                    PendingCall::Unconfirmed(batch, _) => (PendingCall::Unwritten(batch), requested_at),
                    call => (call, requested_at),
                });
            }
            Step::Spill(index) => {
                self.session.dispatcher.spill_items(*Budget::ROWS.get(index).unwrap_or(&Budget::Log), self.now)
            }
            Step::Retire(lane) if is_coordinator_free && source.list_active_lanes().contains(&lane) => {
                source.retire_lanes(&[lane], window);
            }
            Step::Acquire if is_coordinator_free => self.acquire_lanes(),
            Step::AdvanceClock(minutes) => {
                self.store.advance_clock(Duration::from_mins(minutes.into()));
                self.now += Duration::from_mins(minutes.into());
            }
            Step::Prune => drop(poll_call(self.store.delete_entries(Position::MAX, Duration::ZERO, 1000))),
            Step::Replay => self.change_dead_letters(UNLIMITED.count, Transition::Replay),
            Step::Resolve => self.change_dead_letters(1, Transition::Resolve { by: "test" }),
            Step::LoseLease(lane) => {
                let (rival_id, lanes) = (WorkerId::new_v4(), self.get_consumer().lanes);
                let claim = claim_lane(&lanes[usize::from(lane) % lanes.len()], rival_id);
                poll_call(self.store.acquire_lanes(&self.id, rival_id, &[claim]));
            }
            Step::Crash => self.restart_session(WorkerId::new_v4()),
            Step::Republish(_) | Step::Retire(_) | Step::Acquire => {}
        }
    }

    fn get_consumer(&self) -> Consumer {
        poll_call(self.store.list_consumers(None)).remove(0)
    }

    fn restart_session(&mut self, worker_id: WorkerId) {
        self.session = Session::new(&self.policy, &self.id, worker_id);
        self.oracle.restart_count += 1;
    }

    fn publish_new_event(
        &mut self,
        key: Option<u8>,
        tenant: Option<u8>,
        is_subscribed: bool,
        delay_minutes: Option<u8>,
    ) {
        let event_id = Uuid::from_u128(self.oracle.get_head().into());
        let mut event =
            Envelope::builder(if is_subscribed { SUBSCRIBED_TYPE } else { "other" }, &()).event_id(event_id);
        if let Some(key) = key {
            event = event.key(format!("key {key}"));
        }
        if let Some(tenant) = tenant {
            event = event.tenant_id(format!("tenant {tenant}"));
        }
        if let Some(minutes) = delay_minutes {
            event = event.deliver_at(self.store.read_clock() + Duration::from_mins(minutes.into()));
        }
        self.publish_event(event.build().unwrap());
    }

    fn publish_event(&mut self, event: Envelope) {
        let ids = poll_call(self.store.append_events(&[event]));
        self.oracle.record_entry(poll_call(self.store.find_entries(Lookup::Ids(&ids))).remove(0));
    }

    fn change_dead_letters(&mut self, max_count: usize, transition: Transition<'_>) {
        for row in
            poll_call(self.store.list_deliveries(&FailureFilter::default(), Limit { count: max_count, ..UNLIMITED }))
        {
            let (expected, entry) = row.into_parts();
            if transition != Transition::Replay {
                self.oracle.mark_skippable(entry.position);
            }
            let status = expected.status.clone().apply(transition, self.store.read_clock());
            poll_call(self.store.write_deliveries_if(&[ConditionalWrite::Update { expected, status }]));
        }
    }

    fn acquire_lanes(&mut self) {
        let (lanes, worker_id) = (self.get_consumer().lanes, self.session.worker_id);
        let source = &mut self.session.dispatcher.source;
        if !source.matches_stored_lanes(&lanes, self.now) {
            return self.restart_session(worker_id);
        }
        let owned_lanes = source.list_owned_lanes();
        let missing = lanes.iter().filter(|state| !owned_lanes.contains(&state.lane));
        let claims: Vec<_> = missing.map(|state| claim_lane(state, worker_id)).collect();
        if !claims.is_empty() {
            let acquired = poll_call(self.store.acquire_lanes(&self.id, worker_id, &claims)).unwrap();
            let lane_numbers: Vec<_> = claims.iter().map(|claim| claim.lane).collect();
            let queues = poll_call(self.store.list_key_queues(&self.id, &lane_numbers));
            source.add_lanes(&acquired.lanes, &queues, self.oracle.get_head());
        }
    }

    fn start_fetch(&mut self, kind: u8, count: usize) {
        let source = &mut self.session.dispatcher.source;
        if source.get_horizon_delay(self.now).is_some_and(|delay| delay.is_zero()) {
            source.set_horizon(self.store.read_clock(), self.now, self.oracle.get_head());
        }
        let (excluded, limit) = (source.list_loaded_ids(), Limit { count, ..UNLIMITED });
        let list_due = |lanes: &[Lane], due_by: Option<OffsetDateTime>| {
            let (subscriber, is_delayed) = (&self.id, due_by.is_some());
            poll_call(self.store.list_due(&DueQuery {
                subscriber,
                lanes,
                is_delayed,
                excluded: &excluded,
                due_by,
                limit,
            }))
        };
        let call = match kind {
            0 if !source.has_capacity(Budget::Due) => return,
            0 => PendingCall::DueRows(list_due(&source.list_active_lanes(), None)),
            1 => {
                let Some(fetch) = source.plan_queue_fetch(6) else { return };
                let rows = poll_call(self.store.list_queued(&self.id, &fetch.cursors, fetch.rows_per_queue, limit));
                PendingCall::QueuedRows(fetch.cursors, rows)
            }
            _ => {
                let Some((lanes, due_by)) = source.plan_delayed_fetch() else { return };
                let due = list_due(&lanes, Some(due_by));
                PendingCall::DelayedRows(lanes, due)
            }
        };
        self.session.pending_call = Some((call, self.now));
    }

    fn continue_call(&mut self) {
        let Some((call, requested_at)) = self.session.pending_call.take() else { return };
        let Dispatcher { source, window, .. } = &mut self.session.dispatcher;
        match call {
            PendingCall::DueRows(due) => source.load_due_rows(due, requested_at, window),
            PendingCall::QueuedRows(cursors, rows) => source.load_queued_rows(&cursors, rows, window, self.now),
            PendingCall::DelayedRows(lanes, due) => source.load_delayed_rows(&lanes, due, requested_at, window),
            PendingCall::Unwritten(mut batch) => {
                source.refresh_commit(&mut batch.commit);
                if let Some(versions) = self.write_commit(&batch.commit) {
                    self.session.pending_call = Some((PendingCall::Unconfirmed(batch, versions), requested_at));
                }
            }
            PendingCall::Unconfirmed(batch, versions) => {
                assert!(source.record_versions(&batch.commit, &versions, self.now), "no commit was undone");
                source.confirm_commit_batch(&batch);
                self.session.stored_batch_number = batch.get_number();
            }
        }
    }

    /// Restarts the session, and returns `None`, if a lease was lost.
    fn write_commit(&mut self, commit: &CheckpointCommit) -> Option<Vec<u64>> {
        if commit.lanes.is_empty() {
            assert_eq!(commit.writes, [], "a write needs the fence of its lane");
            return Some(Vec::new());
        }
        if let CommitOutcome::Committed { versions } = poll_call(self.store.commit_checkpoint(commit)) {
            return Some(versions);
        }
        self.restart_session(self.session.worker_id);
        None
    }

    fn list_job_positions(&self, executor: usize) -> Vec<Position> {
        self.session.dispatcher.window.jobs[executor].iter().map(|item| item.origin.entry.position).collect()
    }

    /// Tells the oracle of the buffered dead letters that have left their queue.
    fn record_skipped_dead_letters(&mut self) {
        for write in self.session.dispatcher.source.buffer.iterate_writes() {
            let is_dead = write.get_status().is_some_and(|status| status.state == FailureState::Dead);
            if is_dead && self.policy.order == Order::SkipDead {
                // On a memory store, ids and positions are equal.
                self.oracle.mark_skippable(write.get_outbox_id().cast_unsigned());
            }
        }
    }

    fn take_job(&mut self, executor: usize, max_count: usize) {
        let dispatcher = &mut self.session.dispatcher;
        if !dispatcher.window.jobs[executor].is_empty() {
            return;
        }
        if let Dispatch::Job(job) = dispatcher.take_job(executor, max_count, self.now)
            && job.is_suspect
        {
            assert_eq!(dispatcher.window.jobs[executor].len(), 1, "a suspect runs alone");
            dispatcher.record_isolated_attempt(executor, self.now);
            self.session.awaited_batch_numbers[executor] = dispatcher.source.get_pending_batch_number();
        }
        self.record_skipped_dead_letters();
        let other_executors = (0..EXECUTOR_COUNT).filter(|&other| other != executor);
        let running: Vec<_> = other_executors.flat_map(|other| self.list_job_positions(other)).collect();
        self.oracle.check_job_start(&self.list_job_positions(executor), &running, self.store.read_clock());
    }

    fn finish_job(&mut self, executor: usize, result_codes: &[u8]) {
        let Session { dispatcher, awaited_batch_numbers, stored_batch_number, .. } = &self.session;
        let job = &dispatcher.window.jobs[executor];
        if job.is_empty() || awaited_batch_numbers[executor] > *stored_batch_number {
            return;
        }
        let results: Vec<_> = result_codes[..job.len()].iter().map(|&code| decode_result(code)).collect();
        let is_handled = |&index: &usize| {
            let has_same_key = |earlier: usize| job[earlier].key.is_some() && job[earlier].key == job[index].key;
            results[index].is_ok() && !(0..index).any(|earlier| results[earlier].is_err() && has_same_key(earlier))
        };
        let handled: Vec<_> = (0..job.len()).filter(is_handled).map(|index| &job[index]).collect();
        let positions: Vec<_> = handled.iter().map(|item| item.origin.entry.position).collect();
        if self.policy.is_transactional && !handled.is_empty() {
            let commit = dispatcher.source.build_transaction_commit(&handled, self.now).unwrap();
            let Some(versions) = self.write_commit(&commit) else { return };
            assert!(self.session.dispatcher.source.record_versions(&commit, &versions, self.now));
        }
        for position in positions {
            self.oracle.record_success(position);
        }
        self.session.dispatcher.finish_job(executor, &results, self.now);
        self.record_skipped_dead_letters();
    }

    /// With handlers that succeed and an operator who replays, every event must be handled and all state released.
    pub fn run_to_completion(&mut self) {
        for _ in 0..4 * self.oracle.get_head() + 12 {
            let fetches = (0..3).map(|kind| Step::Fetch { kind, max_count: 1000 });
            let others = [Step::Commit, Step::Acquire, Step::AdvanceClock(60), Step::Replay, Step::ReadPage(8)];
            for step in others.into_iter().chain(fetches) {
                while self.session.pending_call.is_some() {
                    self.continue_call();
                }
                self.apply_step(&step);
            }
            self.continue_call();
            for executor in 0..EXECUTOR_COUNT {
                self.finish_job(executor, &[SUCCESS_CODE; 3]);
                self.take_job(executor, 3);
            }
        }
        self.oracle.check_nothing_is_lost();
        let consumer = self.get_consumer();
        assert_eq!(consumer.position(), self.oracle.get_head());
        assert!(consumer.lanes.iter().all(|lane| lane.crashes == 0), "a lane stayed in crash recovery");
        for row in poll_call(self.store.list_deliveries(&FailureFilter::any_state(), UNLIMITED)) {
            assert_eq!((row.state, row.queue_slot, row.due_at), (FailureState::Resolved, None, None));
        }
        let source = &self.session.dispatcher.source;
        assert_eq!((source.budgets.count_items(), self.session.dispatcher.window.ready.count_items()), (0, 0));
        assert_eq!((source.list_loaded_ids(), source.buffer.unstored_outcome_count), (Vec::new(), 0));
        assert!(source.queues.is_empty() && !source.queues.has_pending_keys());
    }
}

fn decode_result(code: u8) -> HandlerResult {
    let kind = match code {
        0 | 1 => ErrorKind::Retry,
        2 => ErrorKind::Permanent,
        3 => ErrorKind::Later(HOUR / 2),
        4 => ErrorKind::Unavailable,
        5 => ErrorKind::Untried { runs_alone: true },
        6 => ErrorKind::PauseTenant(HOUR / 2),
        _ => return Ok(()),
    };
    Err(HandlerError::new(kind, "failed"))
}
