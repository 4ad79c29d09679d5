//! The server's clock, and an estimate of it that needs no round trip.

use crate::{database::Database, values::Timestamp};
use sendoff_core::StoreError;
use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};
use time::OffsetDateTime;

/// Bounds the drift between the two clocks, and how long a step of the server's goes unnoticed.
const MAX_SAMPLE_AGE: Duration = Duration::from_millis(100);

/// The server's clock showed `time` at some instant from `requested_at` to `received_at`.
#[derive(Clone, Copy)]
struct Sample {
    time: OffsetDateTime,
    requested_at: Instant,
    received_at: Instant,
}

impl Sample {
    /// The time closest to `local_time` that the server's clock can show at `now`. It is exact if the clocks agree.
    fn extrapolate(&self, now: Instant, local_time: OffsetDateTime) -> OffsetDateTime {
        local_time.clamp(self.time + (now - self.received_at), self.time + (now - self.requested_at))
    }
}

#[derive(Default)]
pub(crate) struct ServerClock {
    last_sample: Mutex<Option<Sample>>,
}

impl ServerClock {
    pub async fn read_time(&self, database: &Database) -> Result<OffsetDateTime, StoreError> {
        let requested_at = Instant::now();
        let time = database.fetch_value::<Timestamp>(database.build_query("select clock_timestamp()")).await?.into();
        let sample = Sample { time, requested_at, received_at: Instant::now() };
        *self.last_sample.lock().unwrap_or_else(PoisonError::into_inner) = Some(sample);
        Ok(time)
    }

    pub async fn estimate_time(&self, database: &Database) -> Result<OffsetDateTime, StoreError> {
        let last_sample = *self.last_sample.lock().unwrap_or_else(PoisonError::into_inner);
        match last_sample.filter(|sample| sample.requested_at.elapsed() < MAX_SAMPLE_AGE) {
            Some(sample) => Ok(sample.extrapolate(Instant::now(), OffsetDateTime::now_utc())),
            None => self.read_time(database).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimate_stays_within_the_round_trip_whatever_the_local_clock_shows() {
        let (requested_at, time) = (Instant::now(), OffsetDateTime::now_utc());
        let sample = Sample { time, requested_at, received_at: requested_at + Duration::from_millis(2) };
        let now = requested_at + Duration::from_millis(10);
        for (local_millis, expected_millis) in [(-60_000, 8), (9, 9), (60_000, 10)] {
            let estimate = sample.extrapolate(now, time + time::Duration::milliseconds(local_millis));
            assert_eq!((estimate - time).whole_milliseconds(), expected_millis);
        }
    }
}
