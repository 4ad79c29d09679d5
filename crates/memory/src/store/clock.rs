use sendoff_core::{from_unix_micros, to_unix_micros};
use std::time::Duration;
use time::OffsetDateTime;

/// Real time plus an offset, with the microsecond precision of every store.
#[derive(Default)]
pub(super) struct Clock {
    offset: Duration,
}

impl Clock {
    pub(super) fn now(&self) -> OffsetDateTime {
        add_saturating(OffsetDateTime::now_utc(), self.offset)
    }

    pub(super) fn advance(&mut self, duration: Duration) {
        self.offset = self.offset.saturating_add(duration);
    }
}

/// `time` plus `duration` in whole microseconds, saturating at the maximum date.
pub(super) fn add_saturating(time: OffsetDateTime, duration: Duration) -> OffsetDateTime {
    from_unix_micros(to_unix_micros(time).saturating_add(duration.as_micros().try_into().unwrap_or(i64::MAX)))
}

/// Zero if `end` is before `start`.
pub(super) fn get_elapsed(start: OffsetDateTime, end: OffsetDateTime) -> Duration {
    (end - start).try_into().unwrap_or_default()
}
