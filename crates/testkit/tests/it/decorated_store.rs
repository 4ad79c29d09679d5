//! A store that only delegates works in every call.

use sendoff_core::*;
use sendoff_memory::{MemoryStore, MemoryTransaction};
use std::{assert_matches, sync::Mutex};

/// Records the name of each intercepted method.
pub struct Recorder {
    inner: Box<dyn Store>,
    methods: Mutex<Vec<&'static str>>,
}

impl StoreDecorator for Recorder {
    fn get_inner(&self) -> &dyn Store {
        &*self.inner
    }

    async fn intercept<T: Send>(
        &self,
        method: &'static str,
        call: impl Future<Output = Result<T, StoreError>> + Send,
    ) -> Result<T, StoreError> {
        self.methods.lock().unwrap().push(method);
        call.await
    }
}

pub fn decorate_store(store: impl Store) -> Decorated<Recorder> {
    Decorated(Recorder { inner: Box::new(store), methods: Mutex::default() })
}

sendoff_testkit::store_conformance!(async || (decorate_store(MemoryStore::new()), ()));

#[tokio::test]
async fn each_call_is_intercepted_once_under_its_name() -> Result<(), BoxError> {
    let store = decorate_store(MemoryStore::new());
    store.append_events(&[Envelope::new("order.placed", &1)?]).await?;
    store.put_setting("name", Some("value")).await?;
    store.get_bounds().await?;
    assert_eq!(*store.0.methods.lock().unwrap(), ["append_events", "put_setting", "get_bounds"]);
    Ok(())
}

#[tokio::test]
async fn adapter_is_reachable_through_nested_decorators() -> Result<(), BoxError> {
    let memory = MemoryStore::new();
    let store: &dyn Store = &decorate_store(decorate_store(memory.clone()));
    assert!(std::ptr::eq(store.get_loop_state(), memory.get_loop_state()));

    let mut transaction = store.begin(TransactionKind::Application).await?;
    transaction.as_adapter::<MemoryTransaction>()?.put("order", "placed");
    transaction.stage(&[Envelope::new("order.placed", &1)?]).await?;
    // The suite would accept a decorator that drops notifications, since they are optional.
    let mut notifications = store.subscribe_notifications();
    transaction.commit().await?;
    assert_eq!(notifications.try_recv()?, Notification::Head(1));
    assert_eq!(store.as_adapter::<MemoryStore>()?.get("order").as_deref(), Some("placed"));

    let undecorated: &dyn Store = &memory;
    assert_matches!(undecorated.as_adapter::<Decorated<Recorder>>().err(), Some(StoreError::Misconfigured(_)));
    Ok(())
}
