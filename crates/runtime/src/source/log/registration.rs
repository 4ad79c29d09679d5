//! Registers a subscriber, and does so again if a restore has undone that.

use crate::{Error, Order, Subscriber, admin::get_last_narrowed_at};
use sendoff_core::{
    Bounds, Consumer, OffsetDateTime, Position, Registration, Start, Store, StoreError, SubscriberId, TypeFilter,
    consumers::register_consumer,
};

/// A registration that this worker has made.
pub(crate) struct SubscriberRegistration {
    registration: Registration,
    start: Start,
    /// By the store's clock.
    registered_at: OffsetDateTime,
    /// When an operator had last removed the subscriber or set its types, as of `registered_at`.
    last_narrowed_at: Option<i64>,
}

impl SubscriberRegistration {
    /// `bounds` and `now` are from just before the call.
    pub async fn register_subscriber(
        store: &dyn Store,
        subscriber: &Subscriber,
        bounds: Bounds,
        now: OffsetDateTime,
    ) -> Result<(Self, Consumer), Error> {
        let config = &subscriber.config;
        let registration = Registration {
            id: SubscriberId::new(&config.id)?,
            kind: subscriber.kind,
            types: TypeFilter::new(&config.types)?,
            lanes: if config.order == Order::Sequential { 1 } else { subscriber.lane_count },
            start: if config.start == Start::Now { bounds.head } else { bounds.pruned },
        };
        let last_narrowed_at = get_last_narrowed_at(store, &registration.id).await?;
        let stored = register_consumer(store, &registration).await?;
        Ok((Self { registration, start: config.start, registered_at: now, last_narrowed_at }, stored))
    }

    /// For a subscriber that the store lacks, or has with fewer types than were registered: registers it again, unless
    /// that was an operator's change. Returns whether it did.
    pub(super) async fn renew_registration(&self, store: &dyn Store) -> Result<bool, StoreError> {
        // First, because it fails during a restore, which may not have loaded the consumer yet.
        let bounds = store.get_bounds().await?;
        if get_last_narrowed_at(store, &self.registration.id).await? > self.last_narrowed_at {
            return Ok(false);
        }
        let start: Position = match self.start {
            Start::Beginning => bounds.pruned,
            Start::Now => store.find_position_before(self.registered_at).await?,
        };
        match register_consumer(store, &Registration { start, ..self.registration.clone() }).await {
            Ok(_) => {}
            Err(Error::Store(error)) => return Err(error),
            Err(error) => return Err(StoreError::Misconfigured(error.to_string())),
        }
        tracing::warn!(subscriber = %self.registration.id, "the database had lost its registration; registered it again");
        Ok(true)
    }
}
