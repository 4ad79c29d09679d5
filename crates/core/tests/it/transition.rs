use proptest::{prelude::*, test_runner::RngSeed};
use sendoff_core::{FailureState::*, *};
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
const START: OffsetDateTime = OffsetDateTime::UNIX_EPOCH;
const SLOT: QueueSlot = QueueSlot { key: 7, sequence_number: -1 };

fn build_queued_status() -> DeliveryStatus {
    DeliveryStatus { queue_slot: Some(SLOT), ..DeliveryStatus::new(3) }
}

fn build_dead_letter(releases_key: bool) -> DeliveryStatus {
    build_queued_status().apply(Transition::DeadLetter { error: "fatal", spends_attempt: true, releases_key }, START)
}

fn build_retry(delay: Duration, error: Option<&str>) -> Transition<'_> {
    Transition::Retry { delay, error, spends_attempt: error.is_some() }
}

#[test]
fn held_row_has_no_due_time_and_delayed_row_is_due_at_deliver_at() {
    let delayed = DeliveryStatus::new(3).apply(Transition::Delay(START + SECOND), START);
    assert_eq!(delayed, DeliveryStatus { state: Delayed, due_at: Some(START + SECOND), ..DeliveryStatus::new(3) });
    assert_eq!(delayed.apply(Transition::Hold, START), DeliveryStatus::new(3));
}

#[test]
fn retries_count_attempts_and_keep_the_time_of_the_first_failure() {
    let first = build_queued_status().apply(build_retry(SECOND, Some("first")), START);
    let second = first.apply(build_retry(SECOND * 4, Some("second")), START + SECOND);
    let expected = DeliveryStatus {
        state: Retrying,
        attempts: 2,
        error: Some("second".into()),
        due_at: Some(START + SECOND * 5),
        first_failed_at: Some(START),
        last_failed_at: Some(START + SECOND),
        ..build_queued_status()
    };
    assert_eq!(second, expected);

    let deferred = second.apply(build_retry(SECOND, None), START + SECOND * 5);
    assert_eq!(deferred, DeliveryStatus { due_at: Some(START + SECOND * 6), ..expected });
}

#[test]
fn dead_letter_keeps_its_slot_unless_it_releases_the_key() {
    let blocking = build_dead_letter(false);
    assert_eq!((blocking.state, blocking.attempts, blocking.due_at), (Dead, 1, None));
    assert_eq!((blocking.queue_slot, blocking.error.as_deref()), (Some(SLOT), Some("fatal")));
    assert_eq!(build_dead_letter(true), DeliveryStatus { queue_slot: None, ..blocking });
}

#[test]
fn replay_resets_attempts_and_keeps_the_slot_and_the_error() {
    let dead = DeliveryStatus { crashes: 2, ..build_dead_letter(false) };
    let due_at = Some(START + SECOND);
    let expected = DeliveryStatus { state: Retrying, attempts: 0, crashes: 0, replays: 1, due_at, ..dead.clone() };
    assert_eq!(dead.apply(Transition::Replay, START + SECOND), expected);
}

#[test]
fn resolved_row_is_due_until_its_key_is_released() {
    let resolve = |status: DeliveryStatus| status.apply(Transition::Resolve { by: "ann" }, START + SECOND);
    let queued = resolve(build_dead_letter(false));
    assert_eq!((queued.state, queued.queue_slot, queued.due_at), (Resolved, Some(SLOT), Some(START + SECOND)));
    assert_eq!((queued.resolved_at, queued.resolved_by.as_deref()), (Some(START + SECOND), Some("ann")));

    let released = queued.clone().apply(Transition::ReleaseKey, START + SECOND * 2);
    assert_eq!(released, DeliveryStatus { queue_slot: None, due_at: None, ..queued });
    assert_eq!(resolve(build_dead_letter(true)), released);
}

#[test]
fn success_deletes_the_row_unless_it_was_replayed() {
    assert_eq!(build_queued_status().apply(build_retry(SECOND, Some("failed")), START).apply_success(START), None);
    let record = build_dead_letter(false).apply(Transition::Replay, START).apply_success(START + SECOND).unwrap();
    assert_eq!((record.state, record.queue_slot, record.due_at, record.attempts), (Resolved, None, None, 1));
    assert_eq!((record.resolved_by.as_deref(), record.error.as_deref()), (Some("replay"), Some("fatal")));
}

#[test]
fn isolated_attempts_count_as_crashes_until_one_reports_a_result() {
    let start = Transition::StartIsolatedAttempt { delay: SECOND };
    let crashed = build_queued_status().apply(start, START).apply(start, START);
    assert_eq!((crashed.state, crashed.attempts, crashed.crashes), (Retrying, 2, 2));
    assert_eq!((crashed.due_at, crashed.error.as_deref()), (Some(START + SECOND), Some(DeliveryStatus::CRASH_ERROR)));

    let cancelled = crashed.clone().apply(Transition::CancelIsolatedAttempt, START);
    assert_eq!(cancelled, DeliveryStatus { due_at: Some(START), ..crashed.clone() });
    assert_eq!(crashed.apply(build_retry(SECOND, None), START).crashes, 0);
}

#[test]
fn counters_and_due_times_saturate() {
    let status = DeliveryStatus { attempts: u32::MAX, crashes: u32::MAX, replays: u32::MAX, ..DeliveryStatus::new(0) };
    let started = status.apply(Transition::StartIsolatedAttempt { delay: Duration::MAX }, START + SECOND);
    assert_eq!((started.attempts, started.crashes), (u32::MAX, u32::MAX));
    assert_eq!(started.due_at.map(OffsetDateTime::year), Some(9999));
    assert_eq!(started.apply(Transition::Replay, START).replays, u32::MAX);
}

fn generate_transition() -> impl Strategy<Value = Transition<'static>> {
    let delay = prop_oneof![(0..1_u64 << 60).prop_map(Duration::from_nanos), Just(Duration::MAX)];
    (0..10, delay, any::<bool>(), any::<bool>()).prop_map(|(variant, delay, spends_attempt, flag)| match variant {
        0 => Transition::Hold,
        1 => Transition::Delay(START + SECOND),
        2 => Transition::Retry { delay, error: flag.then_some("failed"), spends_attempt },
        3 => Transition::DeadLetter { error: "fatal", spends_attempt, releases_key: flag },
        4 => Transition::StartIsolatedAttempt { delay },
        5 => Transition::CancelIsolatedAttempt,
        6 => Transition::Complete { by: "drain", spends_attempt },
        7 => Transition::Replay,
        8 => Transition::Resolve { by: "operator" },
        _ => Transition::ReleaseKey,
    })
}

/// What holds for every status.
fn assert_consistent(status: &DeliveryStatus) {
    let must_be_due = match status.state {
        Retrying | Delayed => true,
        Held | Dead => false,
        // Otherwise its key would wait forever, or the row would never expire.
        Resolved => status.queue_slot.is_some(),
    };
    assert_eq!(status.due_at.is_some(), must_be_due, "{status:?}");
    assert_eq!(status.resolved_at.is_some(), status.state == Resolved);
    assert_eq!(status.resolved_by.is_some(), status.state == Resolved);
    assert_eq!(status.first_failed_at.is_some(), status.error.is_some());
    assert_eq!(status.last_failed_at.is_some(), status.error.is_some());
    assert!(status.first_failed_at <= status.last_failed_at && status.crashes <= status.attempts, "{status:?}");
    // A store keeps microseconds.
    assert_eq!(status.due_at.map(to_unix_micros).map(from_unix_micros), status.due_at);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_sequence_of_transitions_keeps_the_invariants(
        is_queued: bool,
        transitions in prop::collection::vec(generate_transition(), 1..30),
    ) {
        let mut old = if is_queued { build_queued_status() } else { DeliveryStatus::new(3) };
        for (transition, step) in transitions.into_iter().zip(0..) {
            if transition == Transition::ReleaseKey && old.state != Resolved {
                continue;
            }
            let new = old.clone().apply(transition, START + SECOND * step);
            assert_consistent(&new);

            let leaves_queue = matches!(
                transition,
                Transition::DeadLetter { releases_key: true, .. } | Transition::Complete { .. } | Transition::ReleaseKey
            );
            prop_assert_eq!((new.lane, new.queue_slot), (3, old.queue_slot.filter(|_| !leaves_queue)));
            prop_assert!(old.first_failed_at.is_none() || new.first_failed_at == old.first_failed_at);
            // Every replay differs in `replays`, so that a stale conditional update cannot match a later dead letter.
            let is_replay = transition == Transition::Replay;
            prop_assert_eq!(new.replays, old.replays + u32::from(is_replay));
            prop_assert!(is_replay || (old.attempts..=old.attempts + 1).contains(&new.attempts));
            old = new;
        }
    }
}
