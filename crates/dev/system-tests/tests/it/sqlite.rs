//! Processes that share one write lock.

use crate::support::*;

on!(sqlite => workers_outlast_a_write_lock_held_past_the_busy_timeout);
async fn workers_outlast_a_write_lock_held_past_the_busy_timeout(db: &Db) -> Result<()> {
    let (sendoff, lease) = (db.open_migrated().await?, 2 * SECOND);
    let url = db.url_with("busy_timeout=1000");
    let script = Script { url, lease: Some(lease), attempts: Some(1), role: Role::Transact };
    let mut nodes = [Node::start(&script).await?, Node::start(&script).await?, Node::start(&script).await?];
    wait_until_balanced(&sendoff, 3).await?;
    publish(&sendoff, build_numbered_events("slow", 0..150)).await?;
    wait_until("work has begun", async || Ok(!db.list_effects().await?.is_empty())).await?;

    let hog = db.connect_sqlite()?;
    hog.execute_batch("begin immediate")?;
    for node in &nodes {
        node.wait_for_lines("unhealthy", 1).await?;
    }
    wait_until("every lease has run out", async || Ok(get_main_consumer(&sendoff).await?.workers.is_empty())).await?;
    drop(hog);

    wait_until_finished(&sendoff).await?;
    wait_until_balanced(&sendoff, 3).await?;
    for node in &mut nodes {
        node.stop().await?;
    }
    assert_once_in_order(&db.list_effects().await?, 150);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    Ok(())
}
