//! The macros that expand the suites into tests.

/// Expands to one `#[test]` for each rule of [`OutboxRepository`](sendoff_core::OutboxRepository).
///
/// The argument is an async function that returns an empty outbox, and a guard that is dropped when the test ends. An
/// attribute before it, such as `#[ignore = "needs a server"]`, goes on every test. Each test has its own Tokio runtime.
///
/// ```
/// use sendoff_memory::MemoryStore;
///
/// async fn create_outbox() -> (MemoryStore, ()) {
///     (MemoryStore::new(), ())
/// }
///
/// sendoff_testkit::outbox_conformance!(create_outbox);
/// # sendoff_testkit::conformance::OUTBOX_RULES[0].check(create_outbox);
/// ```
#[macro_export]
macro_rules! outbox_conformance {
    ($($arguments:tt)+) => { $crate::repository_tests!(OutboxRule, $($arguments)+); };
}

/// As [`outbox_conformance!`], for [`DLQRepository`](sendoff_core::DLQRepository).
#[macro_export]
macro_rules! dlq_conformance {
    ($($arguments:tt)+) => { $crate::repository_tests!(DLQRule, $($arguments)+); };
}

/// As [`outbox_conformance!`], for [`CheckpointRepository`](sendoff_core::CheckpointRepository).
///
/// The function returns the repository, an empty outbox whose log its positions refer to, and the guard.
#[macro_export]
macro_rules! checkpoint_conformance {
    ($($arguments:tt)+) => { $crate::repository_tests!(CheckpointRule, $($arguments)+); };
}

/// Runs the three repository suites on a [`Store`](sendoff_core::Store), with the rules for how its repositories
/// affect each other. The arguments are those of [`store_conformance!`](crate::store_conformance).
#[macro_export]
macro_rules! repository_conformance {
    (#[$attribute:meta] $factory:expr) => { $crate::repository_conformance!(@suites [#[$attribute]] $factory); };
    (@suites [$($attribute:tt)*] $factory:expr) => {
        $crate::outbox_conformance!($($attribute)* $factory);
        $crate::dlq_conformance!($($attribute)* $factory);
        $crate::checkpoint_conformance!($($attribute)* async || $crate::conformance::share_store($factory).await);
        $crate::repository_tests!(SharedStoreRule, $($attribute)* $factory);
    };
    ($factory:expr) => { $crate::repository_conformance!(@suites [] $factory); };
}

#[doc(hidden)]
#[macro_export]
macro_rules! repository_tests {
    ($kind:ident, #[$attribute:meta] $factory:expr) => {
        $crate::with_repository_rules!($kind, $crate::rule_tests, ($kind [#[$attribute]] $factory));
    };
    ($kind:ident, $factory:expr) => {
        $crate::with_repository_rules!($kind, $crate::rule_tests, ($kind [] $factory));
    };
}
