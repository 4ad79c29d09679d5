use crate::support::*;
use sendoff_core::{DeliveryStatus, DeliveryWrite, FailureState, QueueSlot, Store, Transition};

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn views_show_lag_with_unsealed_events_and_dead_letters() {
    let (store, database) = create_store().await;
    let lag =
        "select subscriber, position, events_behind, seconds_behind > 0, dead, workers from sendoff.subscriber_lag";
    let mut commit = acquire_lane(&store, 2).await;
    assert_eq!(database.psql(lag), "mailer|0|0|f|0|1");

    database.psql("select sendoff.publish('order.created', n) from generate_series(1, 3) n");
    assert_eq!(database.psql(lag), "mailer|0|3|t|0|1");
    let dead =
        DeliveryStatus { attempts: 1, error: Some("no such address".into()), ..create_status(FailureState::Dead) };
    commit.writes.push(DeliveryWrite::Upsert(read_log(&store).await.remove(0), dead));
    assert_commits(&store, &commit).await;
    database.psql("select sendoff.publish('order.paid', '1')");

    assert_eq!(database.psql(&format!("set default_transaction_read_only = on; {lag}")), "mailer|2|2|t|1|1");
    assert_eq!(database.psql("select head, pruned, events, unsealed from sendoff.outbox"), "3|0|4|1");
    let dead = database.psql("select subscriber, event_type, attempts, error from sendoff.dead_letters");
    assert_eq!(dead, "mailer|order.created|1|no such address");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn role_that_may_read_only_the_views_can_read_them() {
    let (store, database) = create_store().await;
    acquire_lane(&store, 0).await;
    database.psql("select sendoff.publish('a', '1'); select sendoff.seal(); select sendoff.publish('b', '2')");
    // Roles belong to the whole cluster, so this one is rolled back.
    let output = database.psql(&format!(
        "begin; create role {0}; grant usage on schema sendoff to {0};
         grant select on sendoff.outbox, sendoff.subscriber_lag, sendoff.dead_letters to {0}; set role {0};
         select events, unsealed, oldest_at < oldest_unsealed_at, events_behind, seconds_behind > 0,
                (select count(*) from sendoff.dead_letters), has_table_privilege('sendoff.event', 'select')
         from sendoff.outbox, sendoff.subscriber_lag; rollback",
        database.name()
    ));
    assert_eq!(output, "2|1|t|2|t|0|f");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn lag_view_filters_unsealed_events_by_type_and_due_time() {
    let (store, database) = create_store().await;
    acquire_lane(&store, 0).await;
    let lag = "select events_behind, delayed, seconds_behind > 0 from sendoff.subscriber_lag";
    database.psql("update sendoff.consumer set types = '{order.*}'; select sendoff.publish('user.created', '1')");
    database.psql("select sendoff.publish('order.reminder', '1', deliver_at => now() + interval '1 day')");
    assert_eq!(database.psql(lag), "0|1|f");
    database.psql("select sendoff.publish('order.paid', '1')");
    assert_eq!(database.psql(lag), "1|1|t");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn views_count_the_unsealed_events_of_a_restored_copy() {
    let (store, database) = create_store().await;
    acquire_lane(&store, 0).await;
    publish(&store, "a").await;
    read_log(&store).await;
    // As after a restore into another cluster: the event's xid is below `unseen`, and xmin differs from `sealed_by`.
    database.psql(
        "select sendoff.publish('b', '1'); update sendoff.event set xid = '3'; update sendoff.seal set widest = widest",
    );
    assert_eq!(database.psql("select unsealed, events_behind from sendoff.outbox, sendoff.subscriber_lag"), "1|2");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn upgrade_keeps_the_grants_on_the_views() {
    let database = sendoff_test_support::ScratchDatabase::new();
    let [format_1, format_2] = [0, 1].map(|index| sendoff_migrations::POSTGRES[index]);
    // Roles belong to the whole cluster, so this one is rolled back.
    let output = database.psql(&format!(
        "begin; {format_1}; create role {0}; grant usage on schema sendoff to {0};
         grant select on sendoff.subscriber_lag to {0};
         alter default privileges revoke execute on functions from public;
         do $$ begin perform sendoff.register('mailer', 'subscriber', '{{*}}', 1, 0), sendoff.publish('a', '1'); end $$;
         {format_2}; set role {0}; select events_behind from sendoff.subscriber_lag; rollback",
        database.name()
    ));
    assert_eq!(output, "1");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn views_count_a_held_row_without_a_due_time_and_omit_a_resolved_row_with_one() {
    let (store, database) = create_store().await;
    let mut commit = acquire_lane(&store, 2).await;
    database.psql("select sendoff.publish('a', n) from generate_series(1, 2) n");
    let now = store.get_time().await.unwrap();
    let transitions = [Transition::Resolve { by: "operator" }, Transition::Hold];
    for ((entry, transition), sequence_number) in read_log(&store).await.into_iter().zip(transitions).zip(0..) {
        let status =
            DeliveryStatus { queue_slot: Some(QueueSlot { key: 7, sequence_number }), ..DeliveryStatus::new(0) };
        commit.writes.push(DeliveryWrite::Upsert(entry, status.apply(transition, now)));
    }
    assert_commits(&store, &commit).await;
    assert_eq!(database.psql("select state from sendoff.failure where due_at is not null"), "resolved");

    let lag = "select events_behind, seconds_behind > 0, retrying, held, delayed, dead from sendoff.subscriber_lag";
    assert_eq!(database.psql(lag), "1|t|0|1|0|0");
    assert_eq!(database.psql("select count(*) from sendoff.dead_letters"), "0");
}
