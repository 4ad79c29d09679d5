//! Turns a scenario into one test for each adapter.

use crate::{TIMEOUT, install_log_capture};
use anyhow::Result;

/// Declares a module named after a scenario, with one test for each adapter.
///
/// | Form | Scenario |
/// |---|---|
/// | `on!(sqlite, postgres => f)` | `async fn f(&Db)`, for each of these constructors of [`Db`](crate::Db) |
/// | `on!(every store => f)` | The same for `memory, sqlite, postgres` |
/// | `on!(memory, sqlite + redis => f)` | The same, for a scenario that also starts Redis |
/// | `on!(sqlite, postgres => f via g)` | A blocking `fn f(&T)`, where `g` is a `fn(Db) -> T` |
/// | `on!(every bus => f)` | `async fn f(&Bus)`, for each [`Bus`](crate::Bus) |
/// | `on!(alone => f)` | `async fn f()` |
///
/// A test that needs a server is marked `#[ignore]`; `cargo xtask test` includes it.
#[macro_export]
macro_rules! on {
    (alone => $scenario:ident) => {
        mod $scenario {
            $crate::on!(@test alone $crate::run_scenario(super::$scenario()));
        }
    };
    (every store => $scenario:ident) => {
        $crate::on!(memory, sqlite, postgres => $scenario);
    };
    (every bus => $scenario:ident) => {
        mod $scenario {
            $crate::on!(@test memory $crate::run_scenario(super::$scenario(&$crate::Bus::memory())));
            $crate::on!(@ignored "needs Redis; run `cargo xtask test`"
                redis $crate::run_scenario(super::$scenario(&$crate::Bus::redis())));
        }
    };
    ($($db:ident),+ => $scenario:ident) => {
        mod $scenario {
            $($crate::on!(@store $db $db $crate::run_scenario(super::$scenario(&$crate::Db::$db())));)+
        }
    };
    ($($db:ident),+ + redis => $scenario:ident) => {
        mod $scenario {
            $($crate::on!(@ignored "needs Redis; run `cargo xtask test`"
                $db $crate::run_scenario(super::$scenario(&$crate::Db::$db())));)+
        }
    };
    ($($db:ident),+ => $scenario:ident via $create_fixture:path) => {
        mod $scenario {
            use super::*;
            $($crate::on!(@store $db $db super::$scenario(&$create_fixture($crate::Db::$db())));)+
        }
    };
    (@store memory $name:ident $body:expr) => { $crate::on!(@test $name $body); };
    (@store sqlite $name:ident $body:expr) => { $crate::on!(@test $name $body); };
    (@store $db:ident $name:ident $body:expr) => {
        $crate::on!(@ignored "needs PostgreSQL; run `cargo xtask test`" $name $body);
    };
    (@test $name:ident $body:expr) => {
        #[test]
        fn $name() {
            $body;
        }
    };
    (@ignored $reason:literal $name:ident $body:expr) => {
        #[test]
        #[ignore = $reason]
        fn $name() {
            $body;
        }
    };
}

/// Runs `scenario` on this thread and its tasks on two others, so it may block while its workers continue.
pub fn run_scenario(scenario: impl Future<Output = Result<()>>) {
    install_log_capture();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    let result = runtime.block_on(async { tokio::time::timeout(8 * TIMEOUT, scenario).await });
    result.expect("the scenario timed out").unwrap();
}
