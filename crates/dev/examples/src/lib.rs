//! What the example programs in `src/bin` share. Each says at its top how to run it.
//!
//! | Program | Shows |
//! |---|---|
//! | `quickstart` | The program in the README |
//! | `orders`, `relay`, `billing` | Two services: PostgreSQL, through Redis, to SQLite, with each order billed once |
//! | `service` | A multi-tenant billing service on axum, with its own pool, a projection, the dashboard and a unit test |

#[cfg(doctest)]
mod manual;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// A customer has placed an order.
#[derive(Debug, sendoff::Payload, Serialize, Deserialize)]
#[payload(event_type = "order.placed")]
pub struct OrderPlaced {
    /// The order's id. Events with one key are handled in order.
    #[payload(key = "order-{}")]
    pub order: i64,
    /// The customer's id.
    pub customer: i64,
    /// The total.
    pub cents: i64,
}

/// The value of a required environment variable.
pub fn setting(name: &str) -> anyhow::Result<String> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty());
    value.with_context(|| format!("set the environment variable {name}"))
}

/// Logs to standard output, at the level in `RUST_LOG` or else at `info`.
pub fn start_logging() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info"));
    tracing_subscriber::fmt().with_env_filter(filter).init();
}

/// Completes at the first Ctrl-C or SIGTERM after this call.
pub fn shutdown_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
