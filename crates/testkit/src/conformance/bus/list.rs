/// Hands `$callback` the name of every rule, under the module that holds it.
#[doc(hidden)]
#[macro_export]
macro_rules! with_bus_rules {
    ($callback:path, $arguments:tt) => {
        $callback! {
            @rules $arguments
            delivery {
                name_is_stable
                identity_is_consistent
                events_arrive_in_order
                concurrent_publishers_lose_nothing
                envelopes_arrive_unchanged
                event_published_twice_is_two_messages
                each_subscriber_gets_every_event_of_its_types
                start_now_skips_earlier_events
                existing_subscriber_resumes_from_its_position
                unsubscribe_deletes_the_subscriber
                receive_respects_wait_and_count_limit
                waiting_receive_wakes_for_an_event
                waiting_receive_delays_no_other_call
            }
            replicas {
                unordered_replicas_share_the_events
                idle_means_nothing_unread_or_unacknowledged
                acknowledge_is_idempotent
                close_releases_messages_immediately
                closed_replica_receives_nothing
                dropped_replica_loses_its_messages_to_another
                dropped_receive_loses_nothing
                narrower_replica_leaves_other_types_to_the_wider
            }
            order {
                key_is_held_by_one_replica_at_a_time
                key_waits_behind_a_type_that_only_another_replica_handles
                key_order_survives_a_close
                key_order_survives_a_crash
            }
            lag {
                lag_counts_unread_and_unacknowledged_messages
                lag_includes_replays_and_no_dead_letters
            }
            limits {
                byte_limit_bounds_new_messages
                byte_limit_bounds_redelivered_messages
                first_message_is_returned_whatever_its_size
            }
            states {
                state_survives_close_and_crash
                state_belongs_to_one_subscriber
                state_is_ignored_unless_the_replica_holds_the_message
                replay_resets_state_and_crash_count
            }
            dead_letters {
                dead_letter_is_idempotent_and_acknowledges
                dead_letters_are_paged_oldest_first
                replay_reaches_the_failing_subscriber_alone
                replayed_event_is_unchanged_and_can_fail_again
                dead_letter_outlives_its_subscriber
                resolve_deletes_dead_letters
            }
        }
    };
}
