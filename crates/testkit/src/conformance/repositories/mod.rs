//! The rules of the three repository traits.

mod checkpoints;
mod dlq;
mod list;
mod macros;
mod outbox;
mod shared_store;
mod support;

use super::rule::{block_on, named_rules};
use futures_util::{FutureExt, future::BoxFuture};
use sendoff_core::{CheckpointRepository, DLQRepository, OutboxRepository, Store, error_chain};
use std::{sync::Arc, time::Duration};
use support::TestResult;

const RULE_TIMEOUT: Duration = Duration::from_secs(120);

macro_rules! define_suite {
    (@rules ($kind:ident $rules:ident $input:ty) $module:ident { $($rule:ident)* }) => {
        /// One rule of a repository suite. `check` runs it in a runtime of its own, and panics if the repository breaks
        /// it, fails, or takes more than two minutes.
        pub struct $kind {
            name: &'static str,
            run: for<'a> fn($input) -> BoxFuture<'a, TestResult>,
        }

        #[doc = concat!("Every [`", stringify!($kind), "`].")]
        pub static $rules: &[$kind] =
            &[$($kind { name: stringify!($rule), run: |input| $module::$rule(input).boxed() },)*];

        named_rules!($kind in $rules);
    };
}

crate::with_repository_rules!(OutboxRule, define_suite, (OutboxRule OUTBOX_RULES &'a dyn OutboxRepository));
crate::with_repository_rules!(DLQRule, define_suite, (DLQRule DLQ_RULES &'a dyn DLQRepository));
crate::with_repository_rules!(CheckpointRule, define_suite, (CheckpointRule CHECKPOINT_RULES checkpoints::Repositories<'a>));
crate::with_repository_rules!(SharedStoreRule, define_suite, (SharedStoreRule SHARED_STORE_RULES &'a Arc<dyn Store>));

impl OutboxRule {
    /// Runs the rule on an outbox from `factory`.
    pub fn check<R: OutboxRepository, G>(&self, factory: impl AsyncFnOnce() -> (R, G)) {
        run_rule(self.name, factory, async |(outbox, _)| (self.run)(outbox).await);
    }
}

impl DLQRule {
    /// Runs the rule on a repository from `factory`.
    pub fn check<R: DLQRepository, G>(&self, factory: impl AsyncFnOnce() -> (R, G)) {
        run_rule(self.name, factory, async |(dlq, _)| (self.run)(dlq).await);
    }
}

impl CheckpointRule {
    /// Runs the rule on a repository and its outbox from `factory`.
    pub fn check<R: CheckpointRepository, O: OutboxRepository, G>(&self, factory: impl AsyncFnOnce() -> (R, O, G)) {
        run_rule(self.name, factory, async |(checkpoints, outbox, _)| (self.run)((checkpoints, outbox)).await);
    }
}

impl SharedStoreRule {
    /// Runs the rule on a store from `factory`.
    pub fn check<S: Store, G>(&self, factory: impl AsyncFnOnce() -> (S, G)) {
        run_rule(self.name, async || share_store(factory).await, async |(store, ..)| (self.run)(store).await);
    }
}

/// Returns the store from `factory` twice, as a checkpoint repository and its outbox.
#[doc(hidden)]
pub async fn share_store<S: Store, G>(factory: impl AsyncFnOnce() -> (S, G)) -> (Arc<dyn Store>, Arc<dyn Store>, G) {
    let (store, guard) = factory().await;
    let store = Arc::new(store);
    (store.clone(), store, guard)
}

fn run_rule<T>(name: &str, factory: impl AsyncFnOnce() -> T, rule: impl AsyncFnOnce(&T) -> TestResult) {
    let result = block_on(async {
        let fixture = factory().await;
        tokio::time::timeout(RULE_TIMEOUT, rule(&fixture)).await?
    });
    if let Err(error) = result {
        panic!("{name}: {}", error_chain(&*error));
    }
}
