use crate::{InvalidInput, limits};
use serde::Serialize;
use std::{fmt, ops::Deref, str::FromStr, sync::Arc};
use time::{OffsetDateTime, PrimitiveDateTime};

/// An event's position in the log. Positions start at 1 and have no gaps; 0 is "before the first event".
pub type Position = u64;

/// Names one entry of the outbox. It exists from the moment of staging, before the entry has a [`Position`].
pub type OutboxId = i64;

/// Names one row of the [`DeliveryStore`](crate::DeliveryStore). Ids rise and are never reused.
pub type FailureId = i64;

/// One share of a subscriber's events, counted from 0. One worker at a time holds a lane.
pub type Lane = u16;

/// Identifies the events that a subscriber handles in order. To a store it is only a number.
pub type OrderingKey = i64;

/// Names one run of one worker.
pub type WorkerId = uuid::Uuid;

/// A consumer's stable name: 1 to 200 characters, none of them a control character.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubscriberId(Arc<str>);

impl SubscriberId {
    /// Checks `id` against the limits.
    pub fn new(id: &str) -> Result<Self, InvalidInput> {
        limits::check_text("subscriber id", id, limits::SUBSCRIBER_ID_CHARS)?;
        if id.contains(char::is_control) {
            return Err(InvalidInput::Malformed { field: "subscriber id", rule: "hold no control character" });
        }
        Ok(Self(id.into()))
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Deref for SubscriberId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl FromStr for SubscriberId {
    type Err = InvalidInput;

    fn from_str(id: &str) -> Result<Self, InvalidInput> {
        Self::new(id)
    }
}

impl fmt::Display for SubscriberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&*self.0, f)
    }
}

impl fmt::Debug for SubscriberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&*self.0, f)
    }
}

impl Serialize for SubscriberId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

/// Microseconds since 1970, the precision at which every store keeps time.
pub fn to_unix_micros(time: OffsetDateTime) -> i64 {
    time.unix_timestamp() * 1_000_000 + i64::from(time.microsecond())
}

/// The inverse of [`to_unix_micros`], in UTC. A value beyond the calendar gives its nearest end.
pub fn from_unix_micros(micros: i64) -> OffsetDateTime {
    OffsetDateTime::from_unix_timestamp(micros.div_euclid(1_000_000))
        .and_then(|time| time.replace_microsecond(micros.rem_euclid(1_000_000) as u32))
        .unwrap_or_else(|_| {
            if micros < 0 { PrimitiveDateTime::MIN } else { PrimitiveDateTime::MAX.truncate_to_microsecond() }
                .assume_utc()
        })
}
