//! The envelope, errors and ports of the sendoff transactional outbox.
//!
//! Applications depend on the `sendoff` crate. This one is for adapter authors: implement [`Store`],
//! [`EventBus`] or [`EventSink`], and prove the result with the conformance suite in `sendoff-testkit`.
//!
//! A store is one log ([`EventLog`]), a cursor for each consumer ([`ConsumerStore`]) and rows only
//! for deliveries that failed or wait ([`DeliveryStore`]). Every store also implements the three [`repositories`].

mod anchor;
pub mod cancellation;
pub mod consumers;
mod delivery;
mod entry_filter;
mod envelope;
mod erase_target;
mod error;
mod error_cause;
mod hashing;
mod history;
pub mod idempotency;
mod ids;
pub mod lag;
mod payload;
mod payload_conversion;
mod ports;
mod progress;
mod registry;
pub mod repositories;
pub mod retention;
mod schema_version;
mod search;
mod settings;
pub mod skipping;
mod tombstone;
mod type_filter;

pub use anchor::Anchor;
pub use async_trait::async_trait;
pub use cancellation::{CancelTarget, Cancellation};
pub use delivery::*;
pub use entry_filter::{EntryFilter, LaneFilter};
pub use envelope::{Envelope, EnvelopeBuilder, EnvelopeParts, limits};
pub use erase_target::{ErasableEntry, EraseTarget};
pub use error::{BoxError, BusError, Error, InvalidInput, StoreError, error_chain, sanitize_text};
pub use error_cause::{abbreviate_error, extract_cause, normalize_error};
pub use hashing::{hash_key, select_lane};
pub use history::History;
pub use idempotency::StagedEvent;
pub use ids::{
    FailureId, Lane, OrderingKey, OutboxId, Position, SubscriberId, WorkerId, from_unix_micros, to_unix_micros,
};
pub use payload::{Payload, PayloadError, Upgrades};
#[doc(hidden)]
pub use payload_conversion::__derive;
pub use payload_conversion::{FromEnvelope, IntoEnvelope};
pub use ports::*;
pub use progress::Progress;
pub use registry::{EventRegistry, RegistryError};
pub use repositories::{CheckpointRepository, DLQRepository, OutboxRepository};
pub use schema_version::SchemaVersion;
pub use search::{EventFilter, SearchTerms};
pub use settings::list_json_settings;
pub use time::OffsetDateTime;
pub use tombstone::Tombstone;
pub use type_filter::TypeFilter;
pub use uuid::Uuid;

/// The upper bound of every delay and age: 100 years, which overflows no clock's arithmetic.
pub const MAX_DELAY: std::time::Duration = std::time::Duration::from_secs(100 * 365 * 86_400);
