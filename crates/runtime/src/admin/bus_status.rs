//! The lag of a bus's subscribers.

use super::{Admin, Thresholds, format_duration};
use crate::Error;
use sendoff_core::{BusSubscriberStatus, SubscriberId};
use serde::Serialize;

/// Every subscriber of the bus, in any service.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct BusStatus {
    /// Sorted by id.
    pub subscribers: Vec<BusSubscriberStatus>,
}

impl Admin {
    /// How far each subscriber of the bus is behind. It needs no store.
    pub async fn bus_status(&self) -> Result<BusStatus, Error> {
        Ok(BusStatus { subscribers: self.0.bus()?.list_subscribers().await? })
    }

    /// Whether the bus has a subscriber with this name.
    pub async fn has_bus_subscriber(&self, id: &SubscriberId) -> Result<bool, Error> {
        Ok(self.0.bus()?.list_subscribers().await?.iter().any(|subscriber| subscriber.id.as_str() == id.as_str()))
    }
}

impl BusStatus {
    /// One sentence for each lag threshold that a subscriber has passed. [`Thresholds::dead`] does not apply: see
    /// [`Admin::bus_dead_letters`].
    pub fn problems(&self, thresholds: &Thresholds) -> Vec<String> {
        let mut problems = Vec::new();
        for BusSubscriberStatus { id, lag_events, lag_capped, lag_seconds, replicas } in &self.subscribers {
            let cause = if *replicas == 0 { " (no replica runs it)" } else { "" };
            if *lag_seconds > thresholds.lag.as_secs_f64() {
                problems.push(format!("{id} is {} behind{cause}", format_duration(*lag_seconds)));
            }
            if thresholds.lag_events.is_some_and(|max_events| *lag_events > max_events) {
                let qualifier = if *lag_capped { "up to " } else { "" };
                problems.push(format!("{id} is {qualifier}{lag_events} events behind{cause}"));
            }
        }
        problems
    }
}
