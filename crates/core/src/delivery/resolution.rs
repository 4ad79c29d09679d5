use crate::{DeliveryStatus, Failure};
use std::fmt;

/// How a row became [resolved](crate::FailureState::Resolved).
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Resolution {
    /// It was a dead letter, was replayed, and then succeeded.
    DeliveredAfterReplay,
    /// A hand-written loop marked it as published after it had failed.
    Delivered,
    /// An operator or an erase closed it without a delivery.
    Discarded,
}

impl Resolution {
    fn new(resolved_by: Option<&str>, replay_count: u32) -> Option<Self> {
        Some(match DeliveryStatus::RESOLVED_BY_DELIVERY.contains(&resolved_by?) {
            false => Self::Discarded,
            true if replay_count > 0 => Self::DeliveredAfterReplay,
            true => Self::Delivered,
        })
    }

    /// Its name in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::DeliveredAfterReplay => "delivered_after_replay",
            Self::Delivered => "delivered",
            Self::Discarded => "discarded",
        }
    }

    /// Whether the event was delivered, so that the row's error is that of an earlier attempt.
    pub fn is_delivered(self) -> bool {
        self != Self::Discarded
    }
}

impl fmt::Display for Resolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.as_str().replace('_', " "))
    }
}

impl DeliveryStatus {
    /// `None` unless it is resolved.
    pub fn get_resolution(&self) -> Option<Resolution> {
        Resolution::new(self.resolved_by.as_deref(), self.replays)
    }
}

impl Failure {
    /// `None` unless it is resolved.
    pub fn get_resolution(&self) -> Option<Resolution> {
        Resolution::new(self.resolved_by.as_deref(), self.replays)
    }
}
