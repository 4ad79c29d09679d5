//! The rules for publishing in a driver's own transaction.

mod driver;
mod rules;

pub use driver::{Blocking, Driver};

use super::{
    run_rule,
    support::{RuleResult, TestStore},
};
use crate::conformance::rule::{block_on, named_rules};
use driver::DriverStore;
use futures_util::{FutureExt, future::BoxFuture};
use sendoff_core::{Decorated, Store};
use std::sync::Arc;

/// Expands to one `#[test]` for each rule of [`Joined`](sendoff_core::Joined) and
/// [`JoinedBlocking`](sendoff_core::JoinedBlocking).
///
/// The argument is an async function that returns a new, migrated, empty store, and a
/// [`Driver`](crate::conformance::Driver) on the same database. The driver is dropped when the test ends, so it can
/// own a guard such as a temporary directory. Attributes work as in [`store_conformance!`](crate::store_conformance).
#[macro_export]
macro_rules! joined_conformance {
    (#[$attribute:meta] $factory:expr) => {
        $crate::with_joined_rules!($crate::rule_tests, (JoinedRule [#[$attribute]] $factory));
    };
    ($factory:expr) => {
        $crate::with_joined_rules!($crate::rule_tests, (JoinedRule [] $factory));
    };
}

macro_rules! define_rules {
    (@rules () $topic:ident { $($rule:ident)* }) => {
        /// Every rule that [`joined_conformance!`](crate::joined_conformance) makes a test of.
        pub static JOINED_RULES: &[JoinedRule] =
            &[$(JoinedRule { name: stringify!($rule), run: |fixture| $topic::$rule(fixture).boxed() },)*];
    };
}

crate::with_joined_rules!(define_rules, ());

/// One rule for a driver's own transaction.
pub struct JoinedRule {
    name: &'static str,
    run: fn(JoinedFixture) -> BoxFuture<'static, RuleResult>,
}

named_rules!(JoinedRule in JOINED_RULES);

impl JoinedRule {
    /// Checks the rule on a store and a driver from `factory`, in a runtime of its own.
    ///
    /// # Panics
    ///
    /// If the adapter violates the rule, fails, or takes more than two minutes.
    pub fn check<S: Store, D: Driver>(&self, factory: impl AsyncFnOnce() -> (S, D)) {
        block_on(async {
            let (store, driver) = factory().await;
            // This reference keeps the driver's guard until the store is closed.
            let driver = Arc::new(driver);
            let adapter = TestStore(Arc::new(store));
            let shared_driver = driver.clone();
            let join =
                move |store| TestStore(Arc::new(Decorated(DriverStore { driver: shared_driver.clone(), store })));
            let fixture = JoinedFixture { adapter: adapter.clone(), join: Box::new(join) };
            run_rule(self.name, &adapter, (self.run)(fixture)).await;
        });
    }
}

struct JoinedFixture {
    adapter: TestStore,
    /// Wraps a store in a [`DriverStore`].
    join: Box<dyn Fn(TestStore) -> TestStore + Send + Sync>,
}

impl JoinedFixture {
    fn join_adapter(&self) -> TestStore {
        (self.join)(self.adapter.clone())
    }
}
