// A rule that `list` leaves out is dead code, which the compiler reports.
mod checkpoints;
mod conditional_writes;
mod consumer_updates;
mod consumers;
mod due_rows;
mod event_log;
mod filters;
mod history;
mod idempotency_keys;
mod inbox;
mod jobs;
mod joined;
mod key_queues;
mod leases;
mod list;
mod migration;
mod notifications;
mod prune;
mod round_trips;
mod rows;
mod scans;
mod settings;
mod support;
mod tombstones;
mod trail;
mod transactions;

pub use joined::{Blocking, Driver, JOINED_RULES, JoinedRule};

use super::rule::{block_on, named_rules};
use futures_util::{FutureExt, future::BoxFuture};
use sendoff_core::Store;
use std::{panic::AssertUnwindSafe, sync::Arc};
use support::{RuleResult, TIMEOUT, TestStore, UnexpectedError};
use tokio::time::timeout;

/// Expands to one `#[test]` for each rule of [`Store`](sendoff_core::Store) and the other storage ports.
///
/// The argument is an async function that returns a new, migrated, empty store, and a guard that is dropped when
/// the test ends (a temporary directory, say). An attribute before it, such as `#[ignore = "needs a server"]`, goes
/// on every test. Each test brings its own Tokio runtime.
///
/// ```
/// use sendoff_memory::MemoryStore;
///
/// async fn create_store() -> (MemoryStore, ()) {
///     (MemoryStore::new(), ())
/// }
///
/// sendoff_testkit::store_conformance!(create_store);
/// # sendoff_testkit::conformance::STORE_RULES[0].check(create_store);
/// ```
///
/// The rules hold for a store with one write lock, and need no hook into its clock. Notifications, the trail,
/// idempotency keys, cancelling and erasing are optional: a store that keeps their provided methods is checked against those.
#[macro_export]
macro_rules! store_conformance {
    (#[$attribute:meta] $factory:expr) => {
        $crate::with_store_rules!($crate::rule_tests, (StoreRule [#[$attribute]] $factory));
    };
    ($factory:expr) => {
        $crate::with_store_rules!($crate::rule_tests, (StoreRule [] $factory));
    };
}

macro_rules! define_rules {
    (@rules () $($topic:ident { $($rule:ident)* })*) => {
        /// Every rule that [`store_conformance!`](crate::store_conformance) makes a test of.
        pub static STORE_RULES: &[StoreRule] =
            &[$($(StoreRule { name: stringify!($rule), run: |store| $topic::$rule(store).boxed() },)*)*];
    };
}

crate::with_store_rules!(define_rules, ());

/// One rule of the storage ports.
pub struct StoreRule {
    name: &'static str,
    run: fn(TestStore) -> BoxFuture<'static, RuleResult>,
}

named_rules!(StoreRule in STORE_RULES);

impl StoreRule {
    /// Checks the rule on a store from `factory`, in a runtime of its own.
    ///
    /// # Panics
    ///
    /// If the store violates the rule, fails, or takes more than two minutes.
    pub fn check<S: Store, G>(&self, factory: impl AsyncFnOnce() -> (S, G)) {
        block_on(async {
            let (store, _guard) = factory().await;
            let store = TestStore(Arc::new(store));
            run_rule(self.name, &store, (self.run)(store.clone())).await;
        });
    }
}

/// Runs `rule` with a timeout, and closes `store` whatever the result. Panics if either fails.
async fn run_rule(name: &str, store: &TestStore, rule: impl Future<Output = RuleResult>) {
    let result = AssertUnwindSafe(timeout(TIMEOUT * 6, rule)).catch_unwind().await;
    let close_result = timeout(TIMEOUT, store.close()).await;
    match result {
        Err(panic) => std::panic::resume_unwind(panic),
        Ok(Err(_)) => panic!("{name}: a call timed out"),
        Ok(Ok(Err(UnexpectedError(error)))) => panic!("{name}: {error}"),
        Ok(Ok(Ok(()))) => assert!(close_result.is_ok(), "{name}: `close` timed out"),
    }
}
