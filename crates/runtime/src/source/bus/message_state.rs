//! The part of a delivery's status that the bus keeps with its message. Released streams hold this JSON.

use sendoff_core::{DeliveryStatus, FailureState, from_unix_micros, to_unix_micros};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct MessageState {
    attempts: u32,
    crashes: u32,
    /// In Unix microseconds.
    due_at: Option<i64>,
    first_failed_at: Option<i64>,
}

pub(super) fn encode_status(status: &DeliveryStatus) -> String {
    let state = MessageState {
        attempts: status.attempts,
        crashes: status.crashes,
        // The replica that follows a crash has already waited for the bus to reclaim the message.
        due_at: status.due_at.filter(|_| status.crashes == 0).map(to_unix_micros),
        first_failed_at: status.first_failed_at.map(to_unix_micros),
    };
    serde_json::to_string(&state).expect("a struct of numbers is valid JSON")
}

/// `None` if `json` is unreadable. The message then gets a new budget of attempts.
pub(super) fn decode_status(json: &str) -> Option<DeliveryStatus> {
    let state: MessageState = serde_json::from_str(json).ok()?;
    Some(DeliveryStatus {
        state: FailureState::Retrying,
        attempts: state.attempts,
        crashes: state.crashes,
        due_at: state.due_at.map(from_unix_micros),
        first_failed_at: state.first_failed_at.map(from_unix_micros),
        ..DeliveryStatus::new(0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_of_format_2_is_read_and_written_unchanged() {
        let json = r#"{"attempts":2,"crashes":0,"due_at":1799409270000000,"first_failed_at":1799409268000000}"#;
        assert_eq!(encode_status(&decode_status(json).unwrap()), json);
    }
}
