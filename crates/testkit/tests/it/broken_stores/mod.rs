//! Each defect fails the rule that is meant to detect it.

mod store;
mod transaction;

use sendoff_core::{Decorated, Store, TransactionKind};
use sendoff_memory::{MemoryStore, MemoryTransaction};
use sendoff_testkit::conformance::StoreRule;
use store::BrokenStore;

/// Asserts that the rule passes without the defect, so that the wrapper is not what it detects, and fails with it.
fn assert_detected(rule_name: &str, defect: Defect) {
    let rule = StoreRule::named(rule_name).expect("the rule is in the suite");
    let check_with = |defect| rule.check(async || (Decorated(BrokenStore { inner: MemoryStore::new(), defect }), ()));
    check_with(Defect::None);
    assert!(std::panic::catch_unwind(|| check_with(defect)).is_err(), "`{rule_name}` did not detect {defect:?}");
}

/// Declares `Defect`, and a test for each variant that has the name of its rule.
macro_rules! define_defects {
    ($($defect:ident => $rule:ident,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq)]
        enum Defect {
            None,
            $($defect,)*
        }

        $(#[test]
        fn $rule() {
            assert_detected(stringify!($rule), Defect::$defect);
        })*
    };
}

define_defects! {
    CommitsOnDrop => dropping_a_transaction_rolls_it_back,
    CommitsOnRollback => rollback_leaves_nothing,
    StagesOutsideTheTransaction => reads_neither_see_nor_wait_for_an_open_transaction,
    KeepsSavepoints => savepoints_nest_and_undo_only_their_own_work,
    HidesFailedCommits => takeover_sees_a_transactions_progress_or_fails_its_commit,
    SkipsTypesInTransactions => no_commit_with_the_old_types_follows_set_types,
    ReportsEveryInboxRecordAsNew => one_of_two_overlapping_inbox_records_takes_effect,
    UpdatesOutsideTheTransaction => update_in_a_transaction_takes_effect_with_its_commit,
    KeepsTheInbox => clearing_an_inbox_deletes_one_consumers_records_with_the_commit,
    IgnoresPause => pause_refuses_transactions_but_not_other_commits,
    OverlapsSharedCommits => shared_commits_of_a_consumer_do_not_overlap,
    RoundsNumbers => numbers_are_kept_digit_for_digit,
    RewritesJson => json_text_is_kept_byte_for_byte,
    SkipsAPosition => commits_get_dense_positions_in_order,
    ReadsByIdCursor => late_commit_is_not_skipped,
    HidesTheHead => commit_notifies_of_a_readable_head,
    IgnoresByteLimit => read_respects_the_byte_limit_but_returns_one_entry,
    PrunesPastCheckpoints => prune_waits_for_every_lane_of_every_consumer,
    IgnoresAge => prune_respects_its_position_age_and_limit,
    IgnoresTheFence => stale_worker_or_token_rejects_commit,
    ReadsWithAnyAnchor => unknown_anchor_rejects_read,
    CommitsWithAnyAnchor => unknown_anchor_rejects_commit,
    IgnoresVersions => lower_stored_version_rejects_commit,
    IgnoresTypes => other_types_reject_commit,
    ReplacesProgress => progress_is_merged_and_never_shrinks,
    CommitsLaneByLane => one_lost_lane_rejects_the_whole_commit,
    LosesRows => every_read_returns_complete_rows,
    ReordersWrites => large_commit_assigns_row_ids_in_the_order_of_its_writes,
    ComputesDueTimes => every_kind_of_write_stores_the_status_as_given,
    DropsHeartbeats => only_lanes_without_a_live_owner_are_acquired,
    DropsDeclinedLanes => consumers_list_the_live_workers_that_name_them,
    IgnoresClaimTokens => claim_with_a_stale_token_is_refused,
    SetsTypesUnconditionally => set_types_compares_the_types_and_keeps_the_lanes,
    ResetDeletesEveryState => reset_deletes_rows_above_its_position_in_the_given_states,
    IgnoresExclusions => excluded_rows_count_for_neither_the_limit_nor_next_due_at,
    IgnoresDueBy => next_due_at_is_the_first_row_that_the_time_or_the_limit_left_out,
    SortsQueuesByPosition => queued_rows_follow_each_cursor_in_turn,
    UpdatesRowsUnconditionally => conditional_update_compares_state_attempts_replays_and_slot,
    TreatsPercentAsAWildcard => error_text_is_matched_literally,
    SharesJobLeases => one_of_concurrent_workers_acquires_a_job_lease,
    PutsSettingsUnconditionally => conditional_put_compares_the_current_value,
    ReversesTheTrail => trail_lists_an_events_records_in_order,
}

#[tokio::test]
async fn adapter_is_reachable_through_a_wrapped_transaction() -> Result<(), sendoff_core::BoxError> {
    let memory = MemoryStore::new();
    let store = Decorated(BrokenStore { inner: memory.clone(), defect: Defect::None });
    let mut transaction = store.begin(TransactionKind::Application).await?;
    transaction.as_adapter::<MemoryTransaction>()?.put("order", "placed");
    transaction.commit().await?;
    assert_eq!(memory.get("order").as_deref(), Some("placed"));
    Ok(())
}
