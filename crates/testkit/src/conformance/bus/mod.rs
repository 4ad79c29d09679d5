// A rule that `list` leaves out is dead code, which the compiler reports.
mod dead_letters;
mod delivery;
mod lag;
mod limits;
mod list;
mod order;
mod replicas;
mod states;
mod support;

pub(super) use delivery::build_edge_case_events;

use super::rule::{block_on, named_rules};
use futures_util::{FutureExt, future::BoxFuture};
use sendoff_core::EventBus;

/// Expands to one `#[test]` for each rule of [`EventBus`] and [`Subscription`](sendoff_core::Subscription).
///
/// The argument is an async function that returns a fresh, empty bus, and a guard that is dropped when the test ends.
/// An attribute before it, such as `#[ignore = "needs a server"]`, goes on every test. Each test brings its own Tokio
/// runtime.
///
/// ```
/// use sendoff_memory::MemoryBus;
///
/// async fn create_bus() -> (MemoryBus, ()) {
///     (MemoryBus::new(), ())
/// }
///
/// sendoff_testkit::bus_conformance!(create_bus);
/// # sendoff_testkit::conformance::BUS_RULES[0].check(create_bus);
/// ```
///
/// The bus has to notice a dropped subscription within a minute. It need keep no history.
#[macro_export]
macro_rules! bus_conformance {
    (#[$attribute:meta] $factory:expr) => {
        $crate::with_bus_rules!($crate::rule_tests, (BusRule [#[$attribute]] $factory));
    };
    ($factory:expr) => {
        $crate::with_bus_rules!($crate::rule_tests, (BusRule [] $factory));
    };
}

macro_rules! define_rules {
    (@rules () $($topic:ident { $($rule:ident)* })*) => {
        /// Every rule that [`bus_conformance!`](crate::bus_conformance) makes a test of.
        pub static BUS_RULES: &[BusRule] =
            &[$($(BusRule { name: stringify!($rule), run: |bus| $topic::$rule(bus).boxed() },)*)*];
    };
}

crate::with_bus_rules!(define_rules, ());

/// One requirement that every bus must meet.
pub struct BusRule {
    name: &'static str,
    run: fn(&dyn EventBus) -> BoxFuture<'_, ()>,
}

named_rules!(BusRule in BUS_RULES);

impl BusRule {
    /// Runs the rule on a bus from `factory`, in a runtime of its own.
    ///
    /// # Panics
    ///
    /// If the bus breaks the rule, fails, or takes more than three minutes.
    pub fn check<B: EventBus, G>(&self, factory: impl AsyncFnOnce() -> (B, G)) {
        block_on(async {
            let (_guard, bus);
            (bus, _guard) = factory().await;
            let outcome = tokio::time::timeout(support::TIMEOUT * 3, (self.run)(&bus)).await;
            assert!(outcome.is_ok(), "{}: a call never returned", self.name);
        });
    }
}
