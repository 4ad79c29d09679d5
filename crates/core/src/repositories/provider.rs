//! Gives a type the repositories of the [`Store`] that it is or holds.
//!
//! Each repository trait is implemented once, for every type that implements its provider trait.

use crate::{
    Envelope, Error, OutboxId, Store, SubscriberId,
    idempotency::{append_events, find_outbox_ids},
};
use std::sync::Arc;

/// The name of the drain that a store's own [`OutboxRepository`](super::OutboxRepository) is.
pub const DEFAULT_DRAIN: &str = "outbox";

/// Is or holds a store.
pub trait StoreProvider: Send + Sync {
    /// The store.
    fn get_store(&self) -> Result<&dyn Store, Error>;
}

/// Implements [`OutboxRepository`](super::OutboxRepository) on the store.
pub trait OutboxProvider: StoreProvider {
    /// The consumer id under which the drain's progress is stored.
    fn get_drain_name(&self) -> &str {
        DEFAULT_DRAIN
    }

    /// Appends `events` in a transaction of their own. There is at least one.
    fn store_events(&self, events: Vec<Envelope>) -> impl Future<Output = Result<Vec<OutboxId>, Error>> + Send {
        async move {
            let store = self.get_store()?;
            Ok(find_outbox_ids(store, append_events(store, &events).await?).await?)
        }
    }
}

/// Implements [`DLQRepository`](super::DLQRepository) on the store.
pub trait DLQProvider: StoreProvider {}

/// Implements [`CheckpointRepository`](super::CheckpointRepository) on the store.
pub trait CheckpointProvider: StoreProvider {}

macro_rules! provide_all_repositories {
    ([$($generics:tt)*] $type:ty, |$this:ident| $store:expr) => {
        impl<$($generics)*> StoreProvider for $type {
            fn get_store(&self) -> Result<&dyn Store, Error> {
                let $this = self;
                Ok($store)
            }
        }

        impl<$($generics)*> OutboxProvider for $type {}
        impl<$($generics)*> DLQProvider for $type {}
        impl<$($generics)*> CheckpointProvider for $type {}
    };
}

provide_all_repositories!([S: Store] S, |store| store);
provide_all_repositories!([] dyn Store, |store| store);
provide_all_repositories!([] Arc<dyn Store>, |store| &**store);

/// A store's outbox as a drain with another name than [`DEFAULT_DRAIN`] sees it. Each drain marks entries separately.
#[derive(Clone)]
pub struct NamedOutbox {
    store: Arc<dyn Store>,
    name: SubscriberId,
}

impl NamedOutbox {
    /// Checks that `name` is a valid consumer id. It does no I/O.
    pub fn new(store: Arc<dyn Store>, name: &str) -> Result<Self, Error> {
        Ok(Self { store, name: name.parse()? })
    }
}

impl StoreProvider for NamedOutbox {
    fn get_store(&self) -> Result<&dyn Store, Error> {
        Ok(&*self.store)
    }
}

impl OutboxProvider for NamedOutbox {
    fn get_drain_name(&self) -> &str {
        &self.name
    }
}
