use crate::support::*;
use rustix::process::{Pid, Signal, kill_process};
use sendoff_core::{Anchor, Entry, EntryFilter, EventLog, Limit, Lookup, Scan, Store, StoreError, TypeFilter, Uuid};
use sendoff_postgres::PostgresStore;
use sendoff_test_support::{Postgres, ScratchDatabase, dump, psql, restore};
use std::time::Duration;

async fn prune_through(store: &PostgresStore, position: u64) -> u64 {
    assert_commits(store, &acquire_lane(store, position).await).await;
    store.delete_entries(u64::MAX, Duration::ZERO, usize::MAX).await.unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn late_commit_delays_only_itself_and_is_found_by_id_and_time() {
    let (store, _database) = create_store().await;
    publish(&store, "before").await;
    let (late, id) = begin_with_event(&store, "late").await;
    let time = store.get_time().await.unwrap();
    for count in 2..=4 {
        publish(&store, "prompt").await;
        assert_eq!(read_event_types(&store).await.len(), count);
    }
    assert_eq!(store.find_entries(Lookup::Ids(&[id])).await.unwrap(), []);
    late.commit().await.unwrap();

    assert_eq!(read_event_types(&store).await, ["before", "prompt", "prompt", "prompt", "late"]);
    assert_eq!(store.find_entries(Lookup::Ids(&[id])).await.unwrap()[0].position, 5);
    assert_eq!(store.find_position_before(time).await.unwrap(), 1);
    assert_eq!(prune_through(&store, 4).await, 4);
    assert_eq!(read_event_types(&store).await, ["late"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn rollbacks_and_a_jump_of_the_sequence_leave_no_gap() {
    let (store, database) = create_store().await;
    publish(&store, "a").await;
    begin_with_event(&store, "undone").await.0.rollback().await.unwrap();
    database.psql("select setval('sendoff.event_id_seq', 10000)");
    publish(&store, "b").await;
    assert_eq!(read_event_types(&store).await, ["a", "b"]);
    assert_eq!(store.get_bounds().await.unwrap().head, 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn backlog_with_id_gaps_is_paged_and_searched_exactly() {
    let (store, database) = create_store().await;
    database.psql(
        "analyze; select count(sendoff.publish('a', n, event_id => md5((n % 20000)::text)::uuid)),
                         count(case when n % 7 < 3 then nextval('sendoff.event_id_seq') end)
                  from generate_series(1, 20001) n",
    );
    let all = read_log(&store).await;
    assert_eq!(all.len(), 20_001);
    assert!(all.iter().all(|entry| entry.event.payload() == entry.position.to_string()));

    for after in [0, 1, 998, 999, 1000, 8191, 19_500] {
        let page =
            store.read_entries(after as u64, Anchor::default(), Limit { count: 1234, ..NO_LIMIT }).await.unwrap();
        assert!(page.entries == all[after..all.len().min(after + 1234)], "after {after}");
    }
    let some: Vec<Entry> = all.iter().step_by(37).cloned().collect();
    let ids: Vec<_> = some.iter().rev().map(|entry| entry.id).collect();
    assert!(store.find_entries(Lookup::Ids(&ids)).await.unwrap() == some);

    let find_positions = async |index: usize| {
        let found = store.find_entries(Lookup::Event(all[index].event.event_id())).await.unwrap();
        Vec::from_iter(found.iter().map(|entry| entry.position))
    };
    assert_eq!(find_positions(0).await, [1, 20_001]);
    for position in [8192, 8193, 16_384, 16_385] {
        assert_eq!(find_positions(position - 1).await, [position as u64]);
    }
    assert_eq!(store.find_entries(Lookup::Event(Uuid::nil())).await.unwrap(), []);

    assert_eq!(prune_through(&store, 9000).await, 9000);
    assert_eq!(find_positions(0).await, [20_001]);
    assert_eq!(find_positions(9000).await, [9001]);
    let kept = "select (select count(*) from sendoff.event), (select count(*) from sendoff.fingerprint),
                       (select min(last_position) from sendoff.seal)";
    assert_eq!(database.psql(kept), "11001|1|10000");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn databases_isolation_and_statement_timeout_do_not_stop_a_seal() {
    let (_, database) = create_store().await;
    database.psql(&format!(
        "insert into sendoff.event (event_id, event_type, source, published_at, schema_version, payload)
         select gen_random_uuid(), 'a', 'app', now(), 1, '1' from generate_series(1, 200000);
         alter database {0} set default_transaction_isolation = serializable;
         alter database {0} set statement_timeout = '50ms'",
        database.name()
    ));
    // The timeout may expire while a session is still being set up.
    wait_until("the backlog is sealed", async || match PostgresStore::connect(&database.url()).await {
        Ok(store) => store.get_bounds().await.unwrap().head == 200_000,
        Err(_) => false,
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn polling_an_idle_log_takes_no_transaction_id() {
    let server = Postgres::start_with(&["autovacuum=off"]);
    let store = open_migrated(&server.url()).await;
    psql(&server.url(), "select sendoff.publish('a', '1')");
    store.get_bounds().await.unwrap();
    let before = psql(&server.url(), "select pg_current_snapshot()");
    assert_eq!(store.get_bounds().await.unwrap().head, 1);
    assert_eq!(psql(&server.url(), "select pg_current_snapshot()"), before);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn dump_restored_in_another_cluster_continues_the_log() {
    let (old, new) = (Postgres::start(), Postgres::start());
    let consume_xids = |server: &Postgres, count| psql(&server.url(), &"select pg_current_xact_id();".repeat(count));
    consume_xids(&old, 1000);
    let store = open_migrated(&old.url()).await;
    publish(&store, "pruned").await;
    publish(&store, "sealed").await;
    store.get_bounds().await.unwrap();
    assert_eq!(prune_through(&store, 1).await, 1);
    store.close().await;
    let sealed_dump = dump(&old.url());
    psql(&old.url(), "select sendoff.publish('unsealed', '1')");

    let mut copies = Vec::new();
    for (script, mut expected) in [(sealed_dump, vec!["sealed"]), (dump(&old.url()), vec!["sealed", "unsealed"])] {
        let copy = ScratchDatabase::on(&new.url());
        restore(&copy.url(), &script);
        copy.psql("alter table sendoff.event alter id restart");
        let store = open_migrated(&copy.url()).await;
        assert_eq!(read_event_types(&store).await, expected);
        publish(&store, "new").await;
        expected.push("new");
        assert_eq!(read_event_types(&store).await, expected);
        copies.push((store, expected, copy));
    }
    // The new cluster now reaches the transaction ids that the old events carry.
    consume_xids(&new, 1200);
    for (store, expected, _copy) in copies {
        assert_eq!(read_event_types(&store).await, expected);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn autovacuum_after_a_restore_does_not_block_the_first_seal() {
    let server = Postgres::start_with(&["autovacuum_naptime=1"]);
    open_migrated(&server.url()).await.close().await;
    // Rewriting the seal is what a restore does to it. The vacuum is slowed down to last minutes.
    psql(
        &server.url(),
        "alter table sendoff.event set (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
         update sendoff.seal set size = size;
         select count(sendoff.publish('a', to_json(repeat('x', 1000)))) from generate_series(1, 5000)",
    );
    let vacuums = "select count(*) from pg_locks
                   where relation = 'sendoff.event'::regclass and mode = 'ShareUpdateExclusiveLock'";
    wait_until("autovacuum runs", async || psql(&server.url(), vacuums) == "1").await;
    assert_eq!(open_migrated(&server.url()).await.get_bounds().await.unwrap().head, 5000);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn event_deleted_by_hand_ends_a_page() {
    let (store, database) = create_store().await;
    database.psql("select sendoff.publish(t, '1') from unnest(array['a', 'b', 'c']) t; select sendoff.seal()");
    database.psql("delete from sendoff.event where event_type = 'b'");
    assert_eq!(read_event_types(&store).await, ["a"]);
    assert_eq!(store.read_entries(1, Anchor::default(), NO_LIMIT).await.unwrap().entries[0].position, 3);
}

/// Seals as a worker does, and returns the anchor of the head.
async fn poll_anchor(store: &PostgresStore) -> Anchor {
    store.poll_entries(&Scan::without_entries(Anchor::default())).await.unwrap().page.anchor
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn crash_loses_a_workers_seal_but_no_position_that_another_read_returned() {
    // The WAL writer flushes asynchronous commits, and is stopped below. Nothing else may flush.
    let mut server =
        Postgres::start_with(&["autovacuum=off", "wal_level=minimal", "max_wal_senders=0", "wal_writer_delay=10s"]);
    open_migrated(&server.url()).await.close().await;
    for read_index in 0..6 {
        let store = PostgresStore::connect(&server.url()).await.unwrap();
        let event_id = psql(&server.url(), "select sendoff.publish('a', '1')").parse().unwrap();
        let id = psql(&server.url(), "select max(id) from sendoff.event").parse().unwrap();
        let wal_writer = psql(&server.url(), "select pid from pg_stat_activity where backend_type = 'walwriter'");
        let wal_writer = Pid::from_raw(wal_writer.parse().unwrap()).unwrap();
        kill_process(wal_writer, Signal::STOP).unwrap();
        let anchor = poll_anchor(&store).await;
        let last_position = |entries: Vec<Entry>| entries.last().map(|entry| entry.position);
        let after = anchor.position - 1;
        let position = match read_index {
            0 => Some(store.get_bounds().await.unwrap().head),
            1 => last_position(store.read_entries(after, anchor, NO_LIMIT).await.unwrap().entries),
            2 => last_position(store.find_entries(Lookup::Ids(&[id])).await.unwrap()),
            3 => last_position(store.find_entries(Lookup::Event(event_id)).await.unwrap()),
            4 => Some(store.find_position_before(store.get_time().await.unwrap()).await.unwrap()),
            _ => store.read_headers(after, 1).await.unwrap().pop().map(|header| header.position),
        };
        assert_eq!(position, (read_index < 5).then_some(anchor.position));
        // The server reacts to the death of a child by crashing.
        kill_process(wal_writer, Signal::KILL).unwrap();
        server.crash();
        server.restart();

        let store = PostgresStore::connect(&server.url()).await.unwrap();
        assert_eq!(poll_anchor(&store).await.position, anchor.position, "the event survives its seal");
        let result = store.renew_anchor(anchor).await;
        assert_eq!(matches!(result, Err(StoreError::HistoryChanged)), position.is_none(), "read {read_index}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn page_for_application_code_ends_at_the_durable_head() {
    let (store, database) = create_store().await;
    database.psql("select sendoff.publish('durable', '1'); select sendoff.seal(); select sendoff.publish('new', '1')");
    assert_eq!(poll_anchor(&store).await.position, 2);
    let page = store.read_entries(0, Anchor::default(), NO_LIMIT).await.unwrap();
    assert_eq!((page.entries.len(), page.anchor.position), (1, 1));
    assert_eq!(store.renew_anchor(page.anchor).await.unwrap().position, 2);
    // A flush must not make the seal look restored.
    assert_eq!(database.psql("select bool_and(xmin = sealed_by), count(durable_position) from sendoff.seal"), "t|0");

    database.psql(&format!("alter database {} set synchronous_commit = off", database.name()));
    database.psql("select sendoff.publish('a', '1')");
    assert_eq!(poll_anchor(&PostgresStore::connect(&database.url()).await.unwrap()).await.position, 3);
    assert_eq!(database.psql("select count(durable_position) from sendoff.seal"), "0");
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn scan_does_not_pass_events_that_a_restore_has_yet_to_load() {
    let (store, database) = create_store().await;
    database.psql("select sendoff.publish(t, '1') from unnest(array['a', 'b', 'c']) t; select sendoff.seal()");
    let filter = EntryFilter { types: TypeFilter::new(["c"]).unwrap(), ..EntryFilter::all() };
    let scan = Scan { after: 0, anchor: Anchor::default(), limit: NO_LIMIT, filter: &filter };
    for (deleted_id, expected_through) in [(3, 2), (2, 1), (1, 0)] {
        database.psql(&format!("delete from sendoff.event where id = {deleted_id}"));
        let scanned = store.scan_entries(&scan).await.unwrap();
        assert_eq!((scanned.through, scanned.page.entries), (expected_through, vec![]));
    }
}
