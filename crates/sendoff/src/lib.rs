//! A transactional outbox with durable subscribers. Write your data and your events in one transaction, and sendoff
//! gets each event to every subscriber, with retries, dead letters and checkpoints.
//!
//! ```
//! use sendoff::{Payload, Start, Subscriber};
//!
//! #[derive(Payload, serde::Serialize, serde::Deserialize)]
//! #[payload(event_type = "order.placed")]
//! struct OrderPlaced {
//!     #[payload(key)]
//!     order: i64,
//! }
//!
//! async fn send_receipt(placed: OrderPlaced) -> anyhow::Result<()> {
//!     println!("thank you for order {}", placed.order);
//!     Ok(())
//! }
//!
//! # #[cfg(not(feature = "memory"))] fn main() {}
//! # #[cfg(feature = "memory")]
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let sendoff = sendoff::connect("memory://").await?; // or postgres://… or sqlite://PATH
//! sendoff.migrate().await?;
//!
//! let unit = sendoff.begin().await?;
//! // Your own writes go here, in the same transaction.
//! sendoff.publish_committing(unit, OrderPlaced { order: 7 }).await?;
//!
//! let mailer = Subscriber::from_fn("mailer", Start::Beginning, send_receipt);
//! sendoff.worker().subscribe(mailer).run_until_idle().await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Where to look
//!
//! | To | Start at |
//! |---|---|
//! | Open a store | [`connect`], or [`builder`] for a bus and other settings |
//! | Make an event | [`Envelope`], and [`Payload`](derive@Payload) for typed, versioned ones |
//! | Publish | [`Sendoff::publish_on_commit`], in your own transaction or a [`UnitOfWork`] |
//! | Handle events | [`Subscriber::from_fn`] and [`Worker`]; [`HandlerError`], [`RetryPolicy`] and [`Order`] for failures |
//! | Read from a bus | [`BusSubscriber`] |
//! | Feed a broker or a webhook | [`open_sink`] and [`Subscriber::relay`] |
//! | Operate | [`admin`] and [`repositories`] |
//! | Write an adapter | [`ports`] |
//!
//! Delivery is at least once, and in order for each key. The manual, in the repository's `docs` directory, states the
//! guarantees in full.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `memory` (default) | The `memory://` store and bus, with no driver |
//! | `postgres` | `postgres://` stores, on sqlx |
//! | `sqlite` | `sqlite://` stores, on rusqlite |
//! | `tokio-postgres`, `deadpool-postgres`, `diesel-postgres`, `diesel-async`, `sea-orm-postgres` | `postgres`, and publishing in that driver's transaction |
//! | `sqlx-sqlite`, `diesel-sqlite`, `sea-orm-sqlite` | The same for `sqlite` |
//! | `redis` | `redis://` and `rediss://` buses |
//! | `kafka`, `nats`, `amqp`, `webhook` | That sink, and `cloudevents`. `kafka` compiles librdkafka and links OpenSSL |
//! | `cloudevents` | The mapping between envelopes and CloudEvents, for a consumer with its own client |
//! | `dashboard` | The operator's dashboard, as an axum router |
//! | `opentelemetry` | W3C trace context from publisher to handler |

#[cfg(feature = "memory")]
pub mod memory;
mod open;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "sqlite")]
pub mod sqlite;

pub use open::{builder, connect, migration_sql, open_bus, open_sink};
/// The ports, for writing an adapter or calling one directly.
pub use sendoff_core as ports;
#[doc(hidden)]
pub use sendoff_core::__derive;
pub use sendoff_core::{
    BusError, CancelTarget, Cancellation, Entry, Envelope, EnvelopeBuilder, EventRegistry, Failure, FailureFilter,
    FailureState, FromEnvelope, IntoEnvelope, InvalidInput, OffsetDateTime, Payload, PayloadError, RegistryError,
    Start, StoreError, SubscriberId, Tombstone, TypeFilter, Upgrades, Uuid, limits,
};
#[cfg(feature = "dashboard")]
pub use sendoff_dashboard as dashboard;
/// Implements [`Payload`](trait@Payload), so that a value can be published directly and a handler can take it.
///
/// ```
/// use sendoff::{IntoEnvelope, Payload};
///
/// #[derive(Payload, serde::Serialize, serde::Deserialize)]
/// #[payload(event_type = "invoice.paid")]
/// struct InvoicePaid {
///     #[payload(tenant)]
///     tenant: String,
///     #[payload(key = "invoice-{}")]
///     invoice: i64,
/// }
///
/// let event = InvoicePaid { tenant: "acme".into(), invoice: 7 }.into_envelope()?;
/// assert_eq!((event.key(), event.tenant_id()), (Some("invoice-7"), Some("acme")));
/// # Ok::<(), sendoff::InvalidInput>(())
/// ```
///
/// | In `#[payload(...)]` | On | Sets |
/// |---|---|---|
/// | `event_type = "a.b"` | The type | The event type |
/// | `version = 2` | The type | The schema version. The default is 1 |
/// | `upgrades = function` | The type | A `fn() -> Upgrades` for the older versions |
/// | `crate = path` | The type | The path of this crate, if it was renamed |
/// | `key`, `key = "a-{}"` | A field that is `Display`, or an `Option` of one | The ordering key |
/// | `tenant`, `tenant = "a-{}"` | The same | The tenant id |
///
pub use sendoff_derive::Payload;
// Nothing names the crate, which only implements `Joined` for the drivers' types.
#[cfg(feature = "sendoff-drivers")]
use sendoff_drivers as _;
#[cfg(feature = "redis")]
pub use sendoff_redis_bus as redis;
pub use sendoff_runtime::*;
#[cfg(feature = "cloudevents")]
pub use sendoff_sink_common::cloudevents;
#[cfg(feature = "webhook")]
pub use sendoff_webhook_sink as webhook;
