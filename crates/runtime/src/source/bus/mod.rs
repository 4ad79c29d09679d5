//! A bus as a source. A message stays unacknowledged on the bus until it is handled or is a dead letter, so a retry
//! and the messages behind its key wait in this replica's memory. Only its attempts and due time are saved.

mod coordinator;
mod message_state;
mod outcome_writer;
mod receiver;
mod state;
mod subscriber;

pub(crate) use subscriber::RunningBusSubscriber;
