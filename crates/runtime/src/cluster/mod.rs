//! How workers find each other and share lanes, with no leader.

mod assignment;
mod heartbeat;
mod membership;
mod presence;

pub(crate) use assignment::assign_lanes;
pub(crate) use heartbeat::{leave_cluster, send_heartbeats};
pub(crate) use membership::{Membership, MembershipSnapshot};
pub(crate) use presence::Presence;
