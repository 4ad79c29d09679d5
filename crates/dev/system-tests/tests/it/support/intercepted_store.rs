//! A store that can fail or panic in a chosen call.

use super::{Arc, Result, Sendoff};
use sendoff::{
    StoreError,
    ports::{Decorated, Store, StoreDecorator},
};

/// A new handle on the store of `sendoff`. It calls `interceptor` with the name of each store method before running
/// it, and an error replaces the call.
pub fn intercept_store(
    sendoff: &Sendoff,
    interceptor: impl Fn(&str) -> Result<(), StoreError> + Send + Sync + 'static,
) -> Result<Sendoff> {
    Ok(Sendoff::new(Decorated(Intercepted { inner: sendoff.store()?.clone(), interceptor })))
}

struct Intercepted<F> {
    inner: Arc<dyn Store>,
    interceptor: F,
}

impl<F: Fn(&str) -> Result<(), StoreError> + Send + Sync + 'static> StoreDecorator for Intercepted<F> {
    fn get_inner(&self) -> &dyn Store {
        &*self.inner
    }

    async fn intercept<T: Send>(
        &self,
        method: &'static str,
        call: impl Future<Output = Result<T, StoreError>> + Send,
    ) -> Result<T, StoreError> {
        (self.interceptor)(method)?;
        call.await
    }
}
