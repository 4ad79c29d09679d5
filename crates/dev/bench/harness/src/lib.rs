//! The workloads that sendoff and its peers all run in the benchmark.
//!
//! A system implements [`Contender`] and calls [`main`]. The driver then starts it once for each [`Job`], and reads
//! one line of [`Figures`] from it.

mod contender;
mod event;
mod job;
mod latency;
mod support;
mod tally;
mod throughput;

pub use contender::{Contender, main, report, run};
pub use event::{Event, events};
pub use job::{Figures, Job, Step, figures};
pub use latency::{latency, percentile};
pub use support::{INSERT_ORDER, SQLITE_ORDERS, crate_file, setting};
pub use tally::Tally;
pub use throughput::{BATCH, drain, publish, read_peak_memory, settle, sustain, until};
