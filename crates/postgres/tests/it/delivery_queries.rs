//! The queries that read a small part of a large `failure` table.

use crate::support::*;
use sendoff_core::{
    ConditionalWrite, ConsumerStore, DeliveryStatus, DeliveryStore, DeliveryWrite, DueQuery, ErrorRecord,
    FailureFilter, FailureState, Limit, QueueSlot, Store, SubscriberId, TransactionKind,
};
use sendoff_postgres::PostgresStore;
use sendoff_test_support::ScratchDatabase;

/// A row for each `n` from 1 to `row_count`, with the lane, ordering key and due time that `expressions` gives.
fn insert_rows(database: &ScratchDatabase, row_count: usize, expressions: &str) -> SubscriberId {
    database.psql(&format!(
        "insert into sendoff.failure (lane, line, due_at, place, outbox_id, log_position, stored_at, published_at,
           event_id, attempts, crashes, schema_version, subscriber, state, event_type, source, payload)
         select {expressions}, n, n, n, now(), now(), gen_random_uuid(),
           1, 0, 1, 'mailer', 'retrying', 'a', 'app', '1'
         from generate_series(1, {row_count}) n"
    ));
    SubscriberId::new("mailer").unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn each_key_queue_is_listed_once_with_its_ends_whatever_its_length() {
    let (store, database) = create_store().await;
    let key = "case when n between 100 and 500 then 100 when n > 500 then n - (n - 501) % 5 else n end";
    let id = insert_rows(&database, 1000, &format!("(n > 900)::integer, {key}, null"));
    let queues = store.list_key_queues(&id, &[0]).await.unwrap();
    let mut ends = Vec::from_iter(queues.iter().map(|queue| (queue.first_sequence_number, queue.last_sequence_number)));
    ends.sort();
    let single_rows = (1..100).map(|first| (first, first));
    let five_rows = (501..900).step_by(5).map(|first| (first, first + 4));
    assert_eq!(ends, Vec::from_iter(single_rows.chain([(100, 500)]).chain(five_rows)));
    assert!(queues.iter().all(|queue| queue.key == queue.first_sequence_number));
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn earliest_rows_are_due_first_for_any_distribution_over_lanes() {
    for lane in ["n % 16", "n / 63", "3"] {
        let (store, database) = create_store().await;
        let id = insert_rows(&database, 1000, &format!("{lane}, null, to_timestamp(n / 2)"));
        let lanes = Vec::from_iter(0..16);
        let limit = Limit { count: 100, ..NO_LIMIT };
        let query = DueQuery { lanes: &lanes, excluded: &[1], limit, ..create_due_query(&id) };
        let due = store.list_due(&query).await.unwrap();
        assert!(due.rows.iter().map(|row| row.entry.position).eq(2..=101), "{lane}");
        assert_eq!(due.next_due_at.unwrap().unix_timestamp(), 51, "{lane}");
    }
}

/// Calls each method that a worker or an operator uses on a few rows.
async fn access_few_rows(store: &PostgresStore, commit: &sendoff_core::CheckpointCommit) {
    let (id, limit) = (&commit.subscriber, Limit { count: 10, ..NO_LIMIT });
    store.list_consumers(None).await.unwrap();
    store.list_due(&DueQuery { limit, ..create_due_query(id) }).await.unwrap();
    store.list_key_queues(id, &[0]).await.unwrap();
    store.list_queued(id, &[QueueSlot { key: 1, sequence_number: 5000 }], 10, limit).await.unwrap();
    assert_commits(store, commit).await;
    let mut transaction = store.begin(TransactionKind::Delivery(commit.worker)).await.unwrap();
    let _outcome = transaction.commit_checkpoint(commit).await.unwrap();
    transaction.commit().await.unwrap();

    let filter = FailureFilter { outbox_ids: Some(vec![1, 2, 3]), ..FailureFilter::any_state() };
    store.list_deliveries(&filter, limit).await.unwrap();
    let records = store.list_delivery_records(&filter, 10).await.unwrap();
    let status = create_status(FailureState::Dead);
    let writes = records.into_iter().map(|expected| ConditionalWrite::Update { expected, status: status.clone() });
    store.write_deliveries_if(&Vec::from_iter(writes)).await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn plans_cached_for_an_empty_table_do_not_scan_a_large_one() {
    const ROW_COUNT: usize = 20_000;
    let (store, database) = create_store().await;
    database.psql("alter table sendoff.failure set (autovacuum_enabled = off); vacuum analyze sendoff.failure");
    let mut commit = acquire_lane(&store, 0).await;
    commit.writes = vec![DeliveryWrite::Update(1, create_status(FailureState::Held)), DeliveryWrite::Delete(2)];
    // The server may cache a plan from its sixth execution.
    for _ in 0..12 {
        access_few_rows(&store, &commit).await;
    }
    insert_rows(&database, ROW_COUNT, "0, n % 2, to_timestamp(n)");
    access_few_rows(&store, &commit).await;

    // A session reports its statistics when it ends.
    store.close().await;
    wait_until("every session has ended", async || count_sessions(&database, "true") == 0).await;
    let read_count = database.psql(
        "select seq_tup_read + (select sum(idx_tup_read) from pg_stat_user_indexes where relid = t.relid)
         from pg_stat_user_tables t where relname = 'failure'",
    );
    assert!(read_count.parse::<usize>().unwrap() < ROW_COUNT / 20, "{read_count} rows were read");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn stored_cause_follows_each_write_of_the_error() {
    let (store, database) = create_store().await;
    publish(&store, "a").await;
    let (entry, mut commit) = (read_log(&store).await.remove(0), acquire_lane(&store, 1).await);
    let list_errors = async || {
        let (sender, receiver) = std::sync::mpsc::channel();
        let visitor = move |record: ErrorRecord<'_>| sender.send(record.error.to_owned()).unwrap();
        store.visit_errors(&FailureFilter::any_state(), std::sync::Arc::new(visitor)).await.unwrap();
        Vec::from_iter(receiver.try_iter())
    };
    let create_dead_status = |cause: &str, frame_count| {
        let error = Some(format!("{cause}{}", "\n\tat a.B(B.java:1)".repeat(frame_count)));
        DeliveryStatus { error, ..create_status(FailureState::Dead) }
    };
    for (write, expected) in [
        (DeliveryWrite::Upsert(entry.clone(), create_dead_status("First", 10)), "First"),
        (DeliveryWrite::Upsert(entry.clone(), create_dead_status("Second", 10)), "Second"),
        (DeliveryWrite::Update(entry.id, create_dead_status("Third", 10)), "Third"),
        (DeliveryWrite::Update(entry.id, create_dead_status("Third", 11)), "Third"),
    ] {
        commit.writes = vec![write];
        assert_commits(&store, &commit).await;
        assert_eq!(list_errors().await, [expected]);
    }
    database.psql("update sendoff.failure set error = 'by hand'");
    assert_eq!(list_errors().await, ["by hand"]);

    assert_commits(&store, &commit).await;
    store.erase_events(&[entry.id], &[]).await.unwrap();
    assert_eq!(database.psql("select count(*), count(cause) from sendoff.failure").trim(), "1|0");
}
