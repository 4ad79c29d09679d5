//! The names of the rules. A rule that is left out here is dead code, which the compiler reports.

/// Passes to `$callback` the name of every rule of one suite, under the module that holds it.
#[doc(hidden)]
#[macro_export]
macro_rules! with_repository_rules {
    (OutboxRule, $callback:path, $arguments:tt) => {
        $callback! {
            @rules $arguments
            outbox {
                generic_drain_empties_the_outbox
                added_events_are_returned_unchanged_and_oldest_first
                entries_are_marked_in_any_order
                published_entry_shows_when_it_was_published
                retried_entry_stays_pending_in_its_order
                failed_entry_is_not_pending_until_it_is_requeued
                unknown_id_or_forbidden_change_has_no_effect
                mean_retries_and_oldest_cover_only_pending_entries
                concurrent_loops_claim_disjoint_batches
                claim_ends_with_a_retry_or_when_it_expires
                delayed_entry_is_returned_only_once_it_is_due
                cleanup_deletes_only_old_published_entries
            }
        }
    };
    (DLQRule, $callback:path, $arguments:tt) => {
        $callback! {
            @rules $arguments
            dlq {
                repeated_failure_counts_an_attempt_on_the_same_row
                distinct_events_never_share_a_row
                concurrent_failures_of_one_event_are_all_counted
                dead_letters_are_filtered_and_paged
                affected_subscribers_have_dead_or_retrying_rows
                loop_resolves_a_replayed_dead_letter_or_fails_it_again
                resolved_row_is_final_and_expires_by_age
            }
        }
    };
    (CheckpointRule, $callback:path, $arguments:tt) => {
        $callback! {
            @rules $arguments
            checkpoints {
                checkpoint_shows_the_last_event_and_the_count
                only_a_reset_moves_a_position_back
                source_position_is_independent_of_the_log
                concurrent_saves_keep_the_highest_position
                lag_counts_unread_events_by_type
                stale_subscribers_have_unread_events
            }
        }
    };
    (SharedStoreRule, $callback:path, $arguments:tt) => {
        $callback! {
            @rules $arguments
            shared_store {
                reset_keeps_the_dead_letters_of_a_checkpoint_loop
                reset_keeps_the_failed_entries_of_a_drain
                retrying_row_of_a_worker_is_changed_only_by_a_reset
                dead_letter_of_a_drain_is_a_failed_entry
                external_event_with_a_used_id_does_not_affect_that_entry
                event_published_twice_has_two_dead_letters
                only_positions_in_the_log_hold_retention_back
                reset_is_retried_if_the_log_is_pruned_meanwhile
                blocked_loop_does_not_delay_another
            }
        }
    };
}
