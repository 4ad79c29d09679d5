//! Places made-up orders in PostgreSQL until it is stopped. It knows nothing of Redis or of billing.
//!
//! ```sh
//! DATABASE_URL=postgres://localhost/orders cargo run -p sendoff-examples --bin orders
//! ```

use sendoff::{Sendoff, postgres::PostgresUnit};
use sendoff_examples::{OrderPlaced, setting, start_logging};
use std::time::Duration;

const SCHEMA: &str = "
    create table if not exists orders (
      id bigint generated always as identity primary key, customer bigint not null, cents bigint not null)";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    start_logging();
    let sendoff = sendoff::connect(&setting("DATABASE_URL")?).await?;
    sendoff.migrate().await?;
    let mut unit = sendoff.begin().await?;
    sqlx::query(SCHEMA).execute(unit.postgres()?).await?;
    unit.commit().await?;

    loop {
        let order = place_order(&sendoff, fastrand::i64(1..=100), fastrand::i64(100..10_000)).await?;
        tracing::info!(order, "placed");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// One commit covers the row and the event, so no crash can leave one without the other.
async fn place_order(sendoff: &Sendoff, customer: i64, cents: i64) -> anyhow::Result<i64> {
    let mut unit = sendoff.begin().await?;
    let insert = sqlx::query_scalar("insert into orders (customer, cents) values ($1, $2) returning id");
    let order = insert.bind(customer).bind(cents).fetch_one(unit.postgres()?).await?;
    sendoff.publish_committing(unit, OrderPlaced { order, customer, cents }).await?;
    Ok(order)
}
