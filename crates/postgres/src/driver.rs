//! Writing in a transaction of any PostgreSQL driver. A [`Driver`] only runs a statement.

use crate::{PostgresStore, staging::Statements};
use async_trait::async_trait;
use sendoff_core::{CancelTarget, Cancellation, Envelope, Notification, StagedEvent, StoreError, SubscriberId};
use uuid::Uuid;

pub use crate::{
    error::{convert_server_error, convert_sqlx_error},
    values::Timestamp,
};

/// A driver's connection, inside the application's transaction.
#[async_trait]
pub trait Driver: Send {
    /// Runs `statement`, and returns its result: one row with one column, of type `text` and named `value`.
    async fn query_text(&mut self, statement: Statement<'_>) -> Result<String, StoreError>;

    /// Whether its calls block, so that the future of a call through it must never wait.
    fn is_blocking(&self) -> bool {
        false
    }
}

/// A statement for a [`Driver`].
#[derive(Clone, Copy)]
pub struct Statement<'a> {
    /// Its placeholders are `$1`, `$2` and so on. It has no other `$`.
    pub sql: &'a str,
    /// The value of each placeholder.
    pub parameters: &'a [Parameter<'a>],
    /// False behind a pooler, where a prepared statement must not outlive the transaction.
    pub is_cacheable: bool,
}

/// The value of a placeholder. An array that can hold nulls is cast, so a driver may also pass its literal as text.
#[allow(missing_docs, reason = "each variant is named for its SQL type")]
pub enum Parameter<'a> {
    Uuid(Option<Uuid>),
    Integer(i32),
    BigInteger(i64),
    Timestamp(Option<Timestamp>),
    Text(Option<&'a str>),
    UuidArray(Vec<Uuid>),
    IntegerArray(Vec<i32>),
    BigIntegerArray(Vec<i64>),
    TimestampArray(Vec<Option<Timestamp>>),
    TextArray(Vec<Option<&'a str>>),
}

impl PostgresStore {
    /// [`Joined::stage`](sendoff_core::Joined::stage) through `driver`.
    pub async fn stage_through(
        &self,
        driver: &mut dyn Driver,
        events: &[Envelope],
    ) -> Result<Vec<StagedEvent>, StoreError> {
        if events.is_empty() {
            return Ok(Vec::new());
        }
        // With an empty payload, the notification also reaches this store's receivers.
        let notification_payload = self.notifier.admit_notification().then_some("");
        let staged = Statements::new(&self.database, driver).stage_events(events, notification_payload).await?;
        if !staged.notifies_on_commit || !self.notifier.is_listening() {
            self.database.notify_locally(Notification::Staged);
        }
        if staged.needs_notifier() {
            self.notifier.record_staging();
        }
        Ok(staged.events)
    }

    /// [`Joined::cancel_events`](sendoff_core::Joined::cancel_events) through `driver`.
    pub async fn cancel_through(
        &self,
        driver: &mut dyn Driver,
        target: &CancelTarget,
    ) -> Result<Cancellation, StoreError> {
        Statements::new(&self.database, driver).cancel_events(target).await
    }

    /// [`Joined::record_in_inbox`](sendoff_core::Joined::record_in_inbox) through `driver`.
    pub async fn record_in_inbox_through(
        &self,
        driver: &mut dyn Driver,
        consumer: &SubscriberId,
        event_id: Uuid,
    ) -> Result<bool, StoreError> {
        Statements::new(&self.database, driver).record_in_inbox(consumer, event_id).await
    }
}
