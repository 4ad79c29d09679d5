use super::TenantId;
use sendoff_core::{DeliveryStatus, Envelope, OrderingKey};

/// How a source identifies one of its deliveries.
pub(crate) trait Origin: Send + 'static {
    fn get_event(&self) -> &Envelope;
}

/// One delivery in memory.
pub(crate) struct Item<T> {
    pub origin: T,
    /// Items with one key run in order. `None` waits for no other item.
    pub key: Option<OrderingKey>,
    pub tenant: TenantId,
    /// `None` until the source has stored a status for it. It does not count an isolated attempt that is running.
    pub status: Option<Box<DeliveryStatus>>,
    /// It must not share a job.
    pub runs_alone: bool,
    /// It may have crashed a process, so each of its attempts is stored before it starts.
    pub is_suspect: bool,
    /// The stored status counts the attempt that is running.
    pub is_attempt_recorded: bool,
}

impl<T: Origin> Item<T> {
    #[inline]
    pub fn new(origin: T, key: Option<OrderingKey>, tenant: TenantId) -> Self {
        Self { origin, key, tenant, status: None, runs_alone: false, is_suspect: false, is_attempt_recorded: false }
    }

    /// An item that was stored with `status`.
    pub fn with_status(origin: T, key: Option<OrderingKey>, tenant: TenantId, status: DeliveryStatus) -> Self {
        let is_suspect = status.crashes > 0;
        Self { status: Some(Box::new(status)), runs_alone: is_suspect, is_suspect, ..Self::new(origin, key, tenant) }
    }

    #[inline]
    pub fn get_event(&self) -> &Envelope {
        self.origin.get_event()
    }

    #[inline]
    pub fn is_retry(&self) -> bool {
        self.count_attempts() > 0
    }

    #[inline]
    pub fn count_attempts(&self) -> u32 {
        self.status.as_ref().map_or(0, |status| status.attempts)
    }
}
