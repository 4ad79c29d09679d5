//! Delivery rows: what they hold, how they are selected, and the state machine that changes them.

mod filter;
mod resolution;
mod row;
mod transition;

pub use filter::{ErrorRecord, ErrorVisitor, FailureCount, FailureFilter, RowLag};
pub use resolution::Resolution;
pub use row::{DeliveryRecord, DeliveryStatus, Failure, FailureState, QueueSlot};
pub use transition::Transition;
