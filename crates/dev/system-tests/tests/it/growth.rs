//! Large logs and long snapshots.

use crate::support::*;
use std::time::Instant;

const MILLION: usize = 1_000_000;
const ROWS_READ: &str = "seq_tup_read + idx_tup_fetch";

/// Each backlog takes well over this when all of it is in memory.
const FLAT: usize = 96 << 20;

on!(sqlite, postgres => events_flow_past_a_hung_key_in_flat_memory);
async fn events_flow_past_a_hung_key_in_flat_memory(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [Envelope::builder("hang", &0).key("hung").build()?]).await?;
    let padding = " ".repeat(1200);
    let batch: Vec<_> = (0..5000).map(|key| build_keyed_event(&key.to_string(), &padding)).collect();
    for _ in 0..20 {
        publish(&sendoff, batch.clone()).await?;
    }
    let node = Node::start(&Script::for_store(db, Role::Count)).await?;
    node.wait_for_lines("counted", 100).await?;
    assert_flat(&node)?;
    assert_eq!(get_main_consumer(&sendoff).await?.position(), 0, "the first event should still hang");
    Ok(())
}

fn assert_flat(node: &Node) -> Result<()> {
    let peak = node.peak_memory()?;
    assert!(peak < FLAT, "the worker took {} MiB", peak >> 20);
    Ok(())
}

on!(sqlite, postgres => million_events_from_one_transaction_stream_out);
async fn million_events_from_one_transaction_stream_out(db: &Db) -> Result<()> {
    stream_out_a_million(db, 1).await
}

on!(postgres => million_events_from_many_transactions_stream_out);
async fn million_events_from_many_transactions_stream_out(db: &Db) -> Result<()> {
    stream_out_a_million(db, 1000).await
}

async fn stream_out_a_million(db: &Db, transactions: usize) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    if db.is_postgres() {
        db.execute("alter table sendoff.event set (autovacuum_enabled = off)").await?;
    }
    db.execute("analyze").await?;
    let batch = build_numbered_events("plain", 0..1000);
    for _ in 0..transactions {
        let mut unit = sendoff.begin().await?;
        for _ in 0..MILLION / transactions / batch.len() {
            sendoff.publish_many_on_commit(&mut unit, batch.clone()).await?;
        }
        unit.commit().await?;
    }
    sendoff.close().await;

    // In flat memory, the first event cannot have waited for the rest to be read.
    let mut node = Node::start(&Script::for_store(db, Role::Count)).await?;
    for thousands in (100..=MILLION / 1000).step_by(100) {
        node.wait_for_lines("counted", thousands).await?;
    }
    assert_flat(&node)?;
    node.stop().await?;
    if db.is_postgres() {
        // A page that cost more as the log grew would read each row hundreds of times.
        let read = db.get_table_statistic("event", ROWS_READ).await?;
        assert!(read < 8 * MILLION as u64, "{read} rows were read");
    }
    Ok(())
}

on!(sqlite, postgres => held_snapshot_causes_no_lag);
async fn held_snapshot_causes_no_lag(db: &Db) -> Result<()> {
    const EVENTS: usize = 400;
    let (sendoff, probe, began) = (db.open_migrated().await?, Probe::default(), Instant::now());
    let (mut on_postgres, mut on_sqlite) = (None, None);
    if db.is_postgres() {
        let snapshot = sqlx::raw_sql("begin isolation level repeatable read; select from tally");
        snapshot.execute(on_postgres.insert(db.connect_postgres().await?)).await?;
    } else {
        on_sqlite.insert(db.connect_sqlite()?).execute_batch("begin; select count(*) from tally")?;
    }
    let worker = sendoff.worker().subscribe(probe.main()).retention(zero_retention()).start().await?;
    for (sent, event) in build_numbered_events("plain", 0..EVENTS).into_iter().enumerate() {
        publish(&sendoff, [event]).await?;
        probe.wait_for(sent + 1).await?;
    }
    worker.stop().await;
    sendoff.close().await;
    let seconds = began.elapsed().as_secs();
    drop((on_postgres, on_sqlite));
    assert_once_in_order(&probe.labels(), EVENTS);

    if db.is_postgres() {
        // The snapshot keeps every old version of a row, and later statements have to step over them.
        assert_eq!(db.get_table_statistic("event", "n_tup_upd").await?, 0);
        let rewrites = db.get_table_statistic("lane", "n_tup_upd").await? / 16;
        assert!(rewrites <= 2 * seconds + 6, "each lane was rewritten {rewrites} times in {seconds} s");
        let read = db.get_table_statistic("event", ROWS_READ).await?;
        assert!(read < 20 * EVENTS as u64, "{read} rows were read");
    }
    Ok(())
}
