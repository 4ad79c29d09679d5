//! The operator's dashboard of the sendoff transactional outbox, as an axum router.
//!
//! It shows what is stuck and why, finds events, manages subscribers, and replays and resolves dead letters. Pages are
//! rendered on the server and hold no script. Start at [`Dashboard`].

mod access;
mod changes;
mod dashboard;
mod error_cache;
mod guard;
mod pages;
mod sampler;
mod server;
mod view;

pub use dashboard::Dashboard;
pub use server::{DashboardError, Server};
