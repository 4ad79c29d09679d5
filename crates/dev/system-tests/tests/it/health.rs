//! The readiness probe.

use crate::support::*;
use std::assert_matches;

on!(memory => health_asks_whatever_the_routing_publishes_to);
async fn health_asks_whatever_the_routing_publishes_to(db: &Db) -> Result<()> {
    for (routing, survives) in ROUTINGS.into_iter().zip([[false, true], [false, false], [true, false]]) {
        let app = db.open_app(routing).await?;
        app.health().await?;
        db.memory_store().set_available(false);
        let without_store = app.health().await.is_ok();
        db.memory_store().set_available(true);
        app.bus.set_available(false);
        assert_eq!([without_store, app.health().await.is_ok()], survives, "{routing:?}");
    }
    Ok(())
}

on!(sqlite, postgres => health_fails_until_the_tables_exist);
async fn health_fails_until_the_tables_exist(db: &Db) -> Result<()> {
    let sendoff = db.builder().await?.build()?;
    assert!(sendoff.health().await.unwrap_err().to_string().contains("run `sendoff migrate`"));
    sendoff.migrate().await?;
    Ok(sendoff.health().await?)
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn handle_with_only_a_bus_asks_redis() {
    let mut redis = sendoff_test_support::Redis::start();
    run_scenario(async {
        let bus = sendoff::open_bus(&redis.url()).await?;
        let sendoff = Sendoff::builder().bus(bus).build()?;
        sendoff.health().await?;
        redis.kill();
        assert_matches!(sendoff.health().await, Err(Error::Bus(_)));
        redis.restart();
        wait_until("the health check passes", async || Ok(sendoff.health().await.is_ok())).await
    });
}
