//! Bills each order that arrives through Redis exactly once, in a SQLite file of its own.
//!
//! ```sh
//! DATABASE_URL=sqlite://billing.db BUS_URL=redis://localhost cargo run -p sendoff-examples --bin billing
//! ```

use sendoff::{BusSubscriber, Envelope, Sendoff, sqlite::SqliteUnit, with_state};
use sendoff_examples::{OrderPlaced, setting, shutdown_signal, start_logging};

const NAME: &str = "billing";
const SCHEMA: &str = "create table if not exists bills (order_id integer not null, cents integer not null)";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    start_logging();
    let bus = sendoff::open_bus(&setting("BUS_URL")?).await?;
    let sendoff = sendoff::builder(&setting("DATABASE_URL")?).await?.bus(bus).build()?;
    sendoff.migrate().await?;
    let mut unit = sendoff.begin().await?;
    unit.sqlite(|db| db.execute_batch(SCHEMA)).await?;
    unit.commit().await?;

    let billing = BusSubscriber::from_fn(NAME, with_state(sendoff.clone(), bill_order));
    // This service publishes nothing, so its own outbox needs no relay.
    sendoff.worker().listen(billing.concurrency(8)).without_relay().run(shutdown_signal()?).await?;
    sendoff.close().await;
    Ok(())
}

/// The bus delivers at least once. The inbox record commits with the bill, so a repeat finds it and does nothing.
async fn bill_order(
    sendoff: Sendoff,
    OrderPlaced { order, cents, .. }: OrderPlaced,
    event: Envelope,
) -> anyhow::Result<()> {
    let mut unit = sendoff.begin().await?;
    if sendoff.record_in_inbox(&mut unit, NAME, &event).await? {
        unit.sqlite(move |db| db.execute("insert into bills values (?, ?)", (order, cents))).await?;
        unit.commit().await?;
        tracing::info!(order, "billed");
    }
    Ok(())
}
