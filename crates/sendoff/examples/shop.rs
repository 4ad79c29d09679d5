//! A small shop. It runs on a temporary SQLite file, or on the database whose URL is its argument.

use sendoff::{
    Envelope, FailureFilter, HandlerError, HandlerResult, Payload, RetryPolicy, Sendoff, Start, Subscriber, UnitOfWork,
    postgres::{PostgresUnit, sqlx},
    sqlite::SqliteUnit,
};
use serde::{Deserialize, Serialize};
use std::time::Duration;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Serialize, Deserialize)]
struct OrderPlaced {
    id: i64,
    email: String,
}

impl Payload for OrderPlaced {
    const EVENT_TYPE: &str = "order.placed";

    fn key(&self) -> Option<String> {
        Some(format!("order-{}", self.id))
    }
}

#[tokio::main]
async fn main() -> Result {
    let directory = tempfile::tempdir()?;
    let url = std::env::args().nth(1).unwrap_or_else(|| format!("sqlite://{}/shop.db", directory.path().display()));
    for line in run(&sendoff::connect(&url).await?).await? {
        println!("{line}");
    }
    Ok(())
}

/// Returns what became of the orders.
async fn run(sendoff: &Sendoff) -> Result<Vec<String>> {
    sendoff.migrate().await?;
    let mut unit = sendoff.begin().await?;
    execute(&mut unit, "create table if not exists shop_orders (id bigint primary key, email text)", None).await?;
    unit.commit().await?;

    // New ids for each run, so that the example can run twice on one database.
    let first = sendoff.admin().status().await?.outbox.head as i64 * 2 + 1;
    let emails = ["ada@example.com", "declined@example.com", "flaky@example.com", "not an address"];
    for (id, email) in (first..).zip(emails) {
        place_order(sendoff, OrderPlaced { id, email: email.to_owned() }).await?;
    }

    let quick = RetryPolicy::default().backoff(Duration::from_millis(50));
    let worker = sendoff.worker().subscribe(Subscriber::typed("warehouse", Start::Beginning, pack));
    worker.subscribe(Subscriber::typed("mailer", Start::Beginning, mail).retry(quick)).run_until_idle().await?;

    let mut report = Vec::new();
    for it in sendoff.admin().status().await?.subscribers {
        report.push(format!("{}: {} handled, {} dead", it.id, it.processed, it.dead));
    }
    for dead in sendoff.dlq().get_failed_events(&FailureFilter::default(), 10).await? {
        let (key, error) = (dead.entry.event.key().unwrap_or_default(), dead.error.unwrap_or_default());
        report.push(format!("dead letter of {}: {key}: {error}", dead.subscriber));
    }
    sendoff.close().await;
    Ok(report)
}

/// The order and its event commit together, or neither does.
async fn place_order(sendoff: &Sendoff, order: OrderPlaced) -> Result {
    let mut unit = sendoff.begin().await?;
    execute(&mut unit, "insert into shop_orders values ($1, $2)", Some(&order)).await?;
    sendoff.publish_on_commit(&mut unit, Envelope::of(&order).source("shop").build()?).await?;
    if order.email.starts_with("declined") {
        println!("shop: order {} was declined and rolled back, so no subscriber hears of it", order.id);
        return Ok(unit.rollback().await?);
    }
    println!("shop: order {} is placed", order.id);
    Ok(unit.commit().await?)
}

async fn pack(order: OrderPlaced, _: Envelope) -> HandlerResult {
    println!("warehouse: packing order {}", order.id);
    Ok(())
}

async fn mail(order: OrderPlaced, _: Envelope) -> HandlerResult {
    if !order.email.contains('@') {
        println!("mailer: order {} can never be mailed", order.id);
        return Err(HandlerError::permanent("the address is not valid"));
    }
    if order.email.starts_with("flaky") && sendoff::attempt() < Some(3) {
        println!("mailer: the mail server timed out for order {}; sendoff will retry", order.id);
        return Err("the mail server timed out".into());
    }
    println!("mailer: mailed {} about order {}", order.email, order.id);
    Ok(())
}

/// The shop's own SQL is the only part that knows the driver. A real application has just one of these branches.
async fn execute(unit: &mut UnitOfWork, sql: &'static str, order: Option<&OrderPlaced>) -> Result {
    let values = order.map(|order| (order.id, order.email.clone()));
    if let Ok(connection) = unit.postgres() {
        let query = values.into_iter().fold(sqlx::query(sql), |query, (id, email)| query.bind(id).bind(email));
        query.execute(connection).await?;
    } else {
        unit.sqlite(move |connection| {
            values.map_or_else(|| connection.execute(sql, ()), |it| connection.execute(sql, it))
        })
        .await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    async fn ends_with_one_dead_letter(url: &str) {
        let report = super::run(&sendoff::connect(url).await.unwrap()).await.unwrap();
        let dead = "dead letter of mailer: order-4: the address is not valid";
        assert_eq!(report, ["mailer: 2 handled, 1 dead", "warehouse: 3 handled, 0 dead", dead]);
        let again = super::run(&sendoff::connect(url).await.unwrap()).await.unwrap();
        assert_eq!(again[..2], ["mailer: 4 handled, 2 dead", "warehouse: 6 handled, 0 dead"]);
    }

    #[tokio::test]
    async fn runs_on_sqlite() {
        let directory = tempfile::tempdir().unwrap();
        ends_with_one_dead_letter(&format!("sqlite://{}/shop.db", directory.path().display())).await;
    }

    #[tokio::test]
    #[ignore = "needs PostgreSQL; run `cargo xtask test`"]
    async fn runs_on_postgres() {
        ends_with_one_dead_letter(&sendoff_test_support::ScratchDatabase::new().url()).await;
    }
}
