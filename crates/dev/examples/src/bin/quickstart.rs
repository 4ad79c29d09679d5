//! The program in the README. It keeps `shop.db` in the current directory.

use sendoff::{Payload, Start, Subscriber, sqlite::SqliteUnit};

#[derive(Payload, serde::Serialize, serde::Deserialize)]
#[payload(event_type = "order.placed")]
struct OrderPlaced {
    order: i64,
}

async fn send_receipt(placed: OrderPlaced) -> anyhow::Result<()> {
    println!("thank you for order {}", placed.order);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let sendoff = sendoff::connect("sqlite://shop.db").await?;
    sendoff.migrate().await?;

    // Your row and the event commit together, or neither does.
    let mut unit = sendoff.begin().await?;
    unit.sqlite(|db| db.execute_batch("create table if not exists orders (id); insert into orders values (7)")).await?;
    sendoff.publish_on_commit(&mut unit, OrderPlaced { order: 7 }).await?;
    unit.commit().await?;

    let mailer = Subscriber::from_fn("mailer", Start::Beginning, send_receipt);
    Ok(sendoff.worker().subscribe(mailer).run_until_idle().await?)
}
