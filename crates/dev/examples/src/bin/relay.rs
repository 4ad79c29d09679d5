//! Carries the events of `orders` to Redis. Run as many as you like: they share the work.
//!
//! ```sh
//! DATABASE_URL=postgres://localhost/orders BUS_URL=redis://localhost cargo run -p sendoff-examples --bin relay
//! ```
//!
//! `sendoff relay --bus URL` does the same with no code. Redis keeps what it was given through a crash only with
//! `appendonly yes` and `appendfsync always`.

use sendoff_examples::{setting, shutdown_signal, start_logging};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    start_logging();
    let bus = sendoff::open_bus(&setting("BUS_URL")?).await?;
    let sendoff = sendoff::builder(&setting("DATABASE_URL")?).await?.bus(bus).build()?;

    // A worker with a bus relays the outbox to it, and needs no subscribers for that.
    sendoff.worker().run(shutdown_signal()?).await?;
    sendoff.close().await;
    Ok(())
}
