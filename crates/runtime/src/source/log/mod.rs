//! The log as a source. A worker owns some of a subscriber's lanes, reads their events from the log, and commits
//! checkpoints together with the rows of deliveries that failed or wait.
//!
//! | Part | Does |
//! |---|---|
//! | [`state`] | Every decision, with no I/O |
//! | [`reader`] | Fills the window from the log, through the worker's [`log_cache`] |
//! | [`coordinator`] | Runs [`committer`], [`lane_leases`] and [`row_fetcher`] in turn |

mod commit_requests;
mod committer;
mod context;
mod coordinator;
mod key_scheme;
mod lane_leases;
mod log_cache;
mod log_head;
mod read_ahead;
mod reader;
mod reader_registry;
mod registration;
mod row_fetcher;
mod state;
mod type_change;

pub(crate) use commit_requests::{CommitRequests, REQUEST_INTERVAL, follow_commit_requests, request_commits};
pub(crate) use context::{LogContext, LogSubscriber};
pub(crate) use coordinator::run_subscriber;
pub(crate) use log_head::{LogHead, follow_head};
pub(crate) use registration::SubscriberRegistration;
