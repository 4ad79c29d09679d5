//! What an operator sees and does. The command line and the dashboard both call this and
//! [`DeadLetters`](crate::repositories::DeadLetters).

mod bus_dead_letters;
mod bus_status;
mod configured_limits;
mod consistency;
mod delivery;
mod duration;
mod erase;
mod error_groups;
mod event;
mod gauges;
mod history;
mod rebuild;
mod reset;
mod retention;
mod search;
mod status;
mod subscribers;
mod trail;

pub use bus_dead_letters::BusDeadLetterPage;
pub use bus_status::BusStatus;
pub use configured_limits::ConfiguredLimits;
pub(crate) use configured_limits::record_limits;
pub(crate) use consistency::require_progress_within_log;
pub use delivery::{Blocker, Delivery, DeliveryState};
pub use duration::format_duration;
pub use erase::Erasure;
pub use error_groups::{AffectedValues, ErrorGroup, identify_cause};
pub(crate) use event::find_queue_head;
pub use event::{EventReport, Publication};
pub(crate) use gauges::GaugeSource;
pub use rebuild::RebuildFrom;
pub use reset::ResetReport;
pub use retention::{Maintained, Retention};
pub use search::{EventPage, EventQuery, FoundEvent};
pub(crate) use search::{SEGMENT_SIZE, get_indexed_position, update_index};
pub use sendoff_core::{
    BusSubscriberStatus, EraseTarget, Resolution, consumers::ResetTo, extract_cause, lag::Lag, skipping::SkipReason,
};
pub use status::{OutboxStatus, Status, SubscriberStatus, Thresholds};
pub(crate) use subscribers::get_last_narrowed_at;
pub use trail::TrailSummary;

/// What the admin API keeps between the calls on one handle.
#[derive(Default)]
pub(crate) struct AdminState {
    store_gauges: gauges::GaugeState,
    bus_gauges: gauges::GaugeState,
}

/// The admin API. Every change is safe while workers run.
#[derive(Clone)]
pub struct Admin(pub(crate) crate::Sendoff);
