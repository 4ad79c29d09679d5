/// Passes `$callback` the name of every store rule, under the module that defines it.
#[doc(hidden)]
#[macro_export]
macro_rules! with_store_rules {
    ($callback:path, $arguments:tt) => {
        $callback! {
            @rules $arguments
            event_log {
                new_log_is_empty
                commits_get_dense_positions_in_order
                read_starts_after_the_position_and_respects_the_count
                read_respects_the_byte_limit_but_returns_one_entry
                entries_and_pages_carry_the_stores_time
                headers_agree_with_entries
                find_headers_filters_by_range_and_type
                lookup_by_ids_returns_committed_entries_by_position
                event_published_twice_is_two_entries
                find_position_before_locates_the_first_entry_from_a_time
                late_commit_is_not_skipped
                concurrent_publishers_and_readers_agree_on_one_dense_log
                append_events_commits_a_batch_and_returns_its_ids
            }
            scans {
                scan_returns_every_entry_of_its_types_and_lanes
                scan_passes_entries_that_do_not_match
                poll_covers_every_committed_event
                scan_starts_above_the_pruned_position
                unknown_anchor_rejects_scan
                positions_of_a_poll_are_kept_by_every_other_read
            }
            idempotency_keys {
                only_the_first_event_of_a_key_is_stored
                rollback_frees_an_idempotency_key
                racing_transactions_store_a_key_once
                expired_idempotency_key_can_be_used_again
            }
            tombstones {
                cancel_replaces_events_that_are_not_due
                cancel_reaches_rows_before_and_after_pruning
                open_cancellation_is_not_listed_as_uncancelled
                erase_reaches_the_log_and_every_row
                new_token_fences_the_owner
            }
            round_trips {
                numbers_are_kept_digit_for_digit
                json_text_is_kept_byte_for_byte
                payloads_of_a_mebibyte_are_kept
                every_field_is_kept
                times_from_year_1_to_9999_are_kept
            }
            transactions {
                reads_neither_see_nor_wait_for_an_open_transaction
                rollback_leaves_nothing
                dropping_a_transaction_rolls_it_back
                empty_transactions_and_batches_commit
                savepoints_nest_and_undo_only_their_own_work
                savepoint_rollback_undoes_inbox_records
                checkpoint_in_a_transaction_writes_rows_and_raises_versions
                fence_sees_a_lease_lost_after_the_transaction_began
                takeover_sees_a_transactions_progress_or_fails_its_commit
                other_commits_of_a_lane_do_not_fail_an_open_transaction
                pause_refuses_transactions_but_not_other_commits
                no_transaction_commits_a_checkpoint_after_pause_returns
                transaction_that_began_before_a_reset_stores_no_progress
                shared_commits_of_a_consumer_do_not_overlap
                cancelled_calls_are_atomic_and_leave_nothing_open
            }
            consumers {
                new_consumer_starts_every_lane_at_its_position
                creating_an_existing_consumer_changes_nothing
                one_of_concurrent_registrations_takes_effect_whole
                consumers_are_listed_by_id
                consumers_list_the_live_workers_that_name_them
                consumers_report_the_time_until_their_rows_are_due
            }
            consumer_updates {
                unknown_consumer_is_neither_updated_nor_leased
                pause_is_stored_and_keeps_the_lease
                set_types_compares_the_types_and_keeps_the_lanes
                one_of_concurrent_type_changes_takes_effect
                no_commit_with_the_old_types_follows_set_types
                reset_reinitializes_every_lane_and_keeps_its_owner
                reset_deletes_rows_above_its_position_in_the_given_states
                reset_below_the_pruned_position_is_refused
                removal_deletes_a_consumer_with_its_rows
                reset_and_removal_leave_nothing_of_a_concurrent_commit
                update_in_a_transaction_takes_effect_with_its_commit
                no_checkpoint_is_stored_while_an_update_is_uncommitted
            }
            leases {
                only_lanes_without_a_live_owner_are_acquired
                acquiring_an_owned_lane_changes_its_token
                claim_with_a_stale_token_is_refused
                crashes_are_set_by_a_claim_and_cleared_by_a_commit
                worker_is_live_until_its_last_heartbeat_expires
                release_stores_progress_and_frees_the_lane
                concurrent_workers_never_share_a_lane
                token_is_never_reused
                takeover_sees_every_successful_commit
            }
            checkpoints {
                stale_worker_or_token_rejects_commit
                one_lost_lane_rejects_the_whole_commit
                other_types_reject_commit
                progress_is_merged_and_never_shrinks
                concurrent_commits_lose_no_progress_and_share_no_version
                commit_keeps_the_fields_that_it_does_not_replace
                commit_is_idempotent
            }
            history {
                page_anchor_covers_the_head_and_stays_valid
                unknown_anchor_rejects_read
                unknown_anchor_rejects_commit
                pruned_anchor_stays_valid
                every_commit_raises_the_version_of_its_lanes
                lower_stored_version_rejects_commit
            }
            rows {
                every_kind_of_write_stores_the_status_as_given
                every_read_returns_complete_rows
                update_and_delete_ignore_a_missing_row
                delete_removes_one_row_and_its_id_is_not_reused
                large_commit_assigns_row_ids_in_the_order_of_its_writes
                row_may_have_a_negative_outbox_id_and_position_zero
                row_listings_respect_the_byte_limit_but_return_one_row
                maximum_limits_mean_no_limit
                rows_expire_by_resolved_at_unless_they_have_a_due_time
            }
            due_rows {
                due_rows_are_sorted_by_due_time_and_then_by_position
                due_query_selects_its_subscriber_and_lanes
                due_query_separates_delayed_rows_from_all_others
                excluded_rows_count_for_neither_the_limit_nor_next_due_at
                next_due_at_is_the_first_row_that_the_time_or_the_limit_left_out
                row_becomes_due_by_the_stores_clock
            }
            key_queues {
                key_queue_summary_follows_sequence_numbers
                queued_rows_follow_each_cursor_in_turn
                one_call_reads_a_thousand_key_queues
                commit_may_reuse_a_queue_slot_that_it_frees
                write_of_one_row_never_changes_another
            }
            conditional_writes {
                insert_needs_no_consumer_and_keeps_an_existing_row
                conditional_update_compares_state_attempts_replays_and_slot
                failed_condition_skips_only_its_own_write
                concurrent_inserts_create_each_row_once
                concurrent_conditional_updates_write_each_row_once
                conditional_update_never_overwrites_a_concurrent_commit
            }
            filters {
                rows_must_meet_every_condition_of_a_filter
                event_fields_select_rows_and_entries
                resolved_rows_are_selected_by_their_outcome
                paging_visits_every_row_once
                error_text_is_matched_literally
                type_patterns_are_matched_literally
                age_filters_use_the_last_failure
                counts_are_grouped_by_subscriber_and_state
                row_lag_starts_at_the_earliest_due_time
            }
            prune {
                nothing_is_pruned_without_a_consumer
                prune_waits_for_every_lane_of_every_consumer
                prune_keeps_the_unfinished_part_of_a_commit
                prune_respects_its_position_age_and_limit
                pruned_entries_are_absent_from_every_read
                positions_and_ids_continue_after_everything_is_pruned
                row_outlives_its_entry
                held_row_keeps_its_whole_entry_in_any_order_of_updates_and_pruning
                prune_spares_a_concurrently_created_consumer
                either_a_prune_or_a_concurrent_reset_takes_effect
                concurrent_prunes_count_each_entry_once
            }
            settings {
                settings_are_created_replaced_and_deleted
                setting_prefix_is_matched_literally
                conditional_put_compares_the_current_value
                concurrent_conditional_puts_lose_no_update
                each_write_of_a_batch_is_its_own_compare_and_set
                concurrent_batches_in_any_order_lose_no_update
            }
            trail {
                trail_lists_an_events_records_in_order
                trail_count_covers_the_newest_records_in_the_window
                trail_records_expire_by_age
            }
            jobs {
                job_lease_is_exclusive_until_it_expires
                one_of_concurrent_workers_acquires_a_job_lease
            }
            inbox {
                inbox_records_an_event_once_for_each_consumer
                one_of_two_overlapping_inbox_records_takes_effect
                clearing_an_inbox_deletes_one_consumers_records_with_the_commit
                inbox_lookup_returns_the_recorded_ids_of_a_batch
                inbox_records_expire_by_age
            }
            notifications {
                commit_notifies_of_a_readable_head
                worker_that_joins_changes_or_leaves_notifies
                lane_release_notifies
                consumer_update_notifies
                conditional_write_notifies
            }
            migration {
                health_check_passes_and_writes_nothing
                repeated_and_concurrent_migrations_keep_all_data
            }
        }
    };
}

/// Passes `$callback` the name of every rule for a driver's own transaction.
#[doc(hidden)]
#[macro_export]
macro_rules! with_joined_rules {
    ($callback:path, $arguments:tt) => {
        $callback! {
            @rules $arguments
            rules {
                joined_writes_commit_with_the_driver
                joined_writes_roll_back_with_the_driver
                joined_events_follow_savepoints
                joined_inbox_records_follow_savepoints
                joined_batches_keep_their_order
                joined_batch_may_be_empty
                joined_event_keeps_every_field
                joined_late_commit_is_not_skipped
                joined_inbox_records_an_event_once
                joined_event_is_stored_once_for_its_key
                joined_cancel_commits_with_the_driver
                joined_staging_notifies
                joined_transaction_accepts_a_decorated_store
                joined_transaction_rejects_another_adapter
            }
        }
    };
}
