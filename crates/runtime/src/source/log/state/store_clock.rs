use sendoff_core::OffsetDateTime;
use std::time::Instant;

/// Estimates the store's time from its last answer, so that computing a status needs no round trip.
///
/// It counts from when the request was sent, so it runs ahead by less than a round trip and no retry is early.
#[derive(Default)]
pub(super) struct StoreClock(Option<(OffsetDateTime, Instant)>);

impl StoreClock {
    pub fn record_time(&mut self, time: OffsetDateTime, requested_at: Instant) {
        if self.0.is_none_or(|(_, last_requested_at)| last_requested_at <= requested_at) {
            self.0 = Some((time, requested_at));
        }
    }

    /// Every item comes with an answer of the store, so no status is computed before the first.
    pub fn estimate_time(&self, now: Instant) -> OffsetDateTime {
        self.0.map_or(OffsetDateTime::UNIX_EPOCH, |(time, requested_at)| {
            time.saturating_add(now.saturating_duration_since(requested_at).try_into().unwrap_or_default())
        })
    }

    /// A time that the store has certainly reached.
    pub fn get_observed_time(&self) -> OffsetDateTime {
        self.0.map_or(OffsetDateTime::UNIX_EPOCH, |(time, _)| time)
    }
}
