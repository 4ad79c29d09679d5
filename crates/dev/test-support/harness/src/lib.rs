//! The harness of every test that uses sendoff as an application does.
//!
//! [`on!`] runs a scenario on each [`Db`] or [`Bus`]. The scenario publishes events that have a [label](get_label),
//! gives a worker the handler of a [`Probe`], and [waits](wait_until) for a condition.
//!
//! This is a separate crate from `sendoff-test-support` so that the adapters' tests and `xtask`, which only start
//! servers, never build the facade. A Cargo feature would be enabled for them in every workspace-wide build.

#![cfg(unix)]

mod app;
mod backup;
mod bus;
mod db;
mod effects;
mod events;
mod gate;
mod logs;
mod probe;
mod queries;
mod scenario;
mod settings;
mod wait;

pub use app::App;
pub use backup::{Backup, dump_schema};
pub use bus::{Bus, RedisStream};
pub use db::Db;
pub use effects::{execute_in_unit, record_effect};
pub use events::*;
pub use gate::Gate;
pub use logs::{find_log_line, install_log_capture};
pub use probe::{Probe, fail_by_label};
pub use queries::*;
pub use scenario::run_scenario;
pub use settings::*;
pub use wait::{TIMEOUT, wait_for_value, wait_until, wait_until_blocking};
