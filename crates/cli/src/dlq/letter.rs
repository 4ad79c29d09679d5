//! One dead letter, as it is printed.

use crate::output::{self, Table, text};
use anyhow::Result;
use sendoff::{
    Envelope, Failure, FailureState, OffsetDateTime,
    admin::{Blocker, Resolution},
    ports::{BusDeadLetter, FailureId, Position},
};
use serde::Serialize;
use time::serde::rfc3339;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Letter {
    Store(Box<DeadLetter>),
    Bus(BusDeadLetter),
}

/// A [`Failure`] with the fields that `--json` prints.
#[derive(Serialize)]
pub struct DeadLetter {
    id: FailureId,
    subscriber: String,
    state: FailureState,
    #[serde(skip_serializing_if = "Option::is_none")]
    resolution: Option<Resolution>,
    attempts: u32,
    replays: u32,
    error: Option<String>,
    #[serde(with = "rfc3339::option")]
    first_failed_at: Option<OffsetDateTime>,
    #[serde(with = "rfc3339::option")]
    last_failed_at: Option<OffsetDateTime>,
    #[serde(with = "rfc3339::option", skip_serializing_if = "Option::is_none")]
    due_at: Option<OffsetDateTime>,
    #[serde(with = "rfc3339::option", skip_serializing_if = "Option::is_none")]
    resolved_at: Option<OffsetDateTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resolved_by: Option<String>,
    position: Position,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked_by: Option<Blocker>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waiting: Vec<Blocker>,
    event: Envelope,
}

impl From<Failure> for DeadLetter {
    fn from(row: Failure) -> Self {
        Self {
            id: row.id,
            subscriber: row.subscriber.to_string(),
            state: row.state,
            resolution: row.get_resolution(),
            blocked_by: None,
            waiting: Vec::new(),
            attempts: row.attempts,
            replays: row.replays,
            error: row.error,
            first_failed_at: row.first_failed_at,
            last_failed_at: row.last_failed_at,
            due_at: row.due_at,
            resolved_at: row.resolved_at,
            resolved_by: row.resolved_by,
            position: row.entry.position,
            event: output::to_displayable(&row.entry.event),
        }
    }
}

impl DeadLetter {
    fn is_delivered(&self) -> bool {
        self.resolution.is_some_and(Resolution::is_delivered)
    }

    fn describe_state(&self) -> String {
        if let Some(tombstone) = self.event.get_tombstone() {
            return tombstone.as_str().to_owned();
        }
        match (self.resolution, &self.resolved_by, self.resolved_at) {
            (Some(Resolution::Discarded), Some(name), Some(time)) => {
                format!("discarded by {name} at {}", text::time(time))
            }
            (Some(resolution), ..) => resolution.to_string(),
            (None, ..) => self.state.as_str().to_owned(),
        }
    }
}

fn describe_queued_row(row: &Blocker) -> String {
    format!("{} ({}), event {}", row.id, row.state.as_str(), row.event_id)
}

impl From<Failure> for Letter {
    fn from(row: Failure) -> Self {
        Self::Store(Box::new(row.into()))
    }
}

impl From<BusDeadLetter> for Letter {
    fn from(letter: BusDeadLetter) -> Self {
        Self::Bus(BusDeadLetter { event: letter.event.as_ref().map(output::to_displayable), ..letter })
    }
}

impl Letter {
    pub const HEADINGS: [&str; 8] = ["ID", "SUBSCRIBER", "STATE", "ATTEMPTS", "FAILED", "TYPE", "KEY", "ERROR"];

    pub fn id(&self) -> String {
        match self {
            Self::Store(it) => it.id.to_string(),
            Self::Bus(it) => it.id.clone(),
        }
    }

    fn event(&self) -> Option<&Envelope> {
        match self {
            Self::Store(it) => Some(&it.event),
            Self::Bus(it) => it.event.as_ref(),
        }
    }

    fn error(&self) -> Option<&str> {
        match self {
            Self::Store(it) => it.error.as_deref().filter(|_| !it.is_delivered()),
            Self::Bus(it) => Some(&it.error),
        }
    }

    pub fn row(&self) -> [String; 8] {
        let (subscriber, state, attempts, failed_at) = match self {
            Self::Store(it) => (&it.subscriber, it.describe_state(), it.attempts, it.last_failed_at),
            Self::Bus(it) => (&it.subscriber, FailureState::Dead.as_str().to_owned(), it.attempts, Some(it.failed_at)),
        };
        [
            self.id(),
            subscriber.clone(),
            state,
            attempts.to_string(),
            text::or_dash(failed_at.map(text::time)),
            text::or_dash(self.event().map(Envelope::event_type)),
            text::or_dash(self.event().and_then(Envelope::key).map(|key| text::truncate_chars(key, 40))),
            text::error(self.error()),
        ]
    }

    pub fn print(&self) -> Result<()> {
        let names = ["id", "subscriber", "state", "attempts", "last_failed_at"];
        let mut fields: Vec<_> = names.into_iter().zip(self.row().map(Some)).collect();
        match self {
            Self::Store(it) => {
                fields.extend([
                    ("first_failed_at", it.first_failed_at.map(text::time)),
                    ("replays", Some(it.replays.to_string())),
                    ("due_at", it.due_at.map(text::time)),
                    ("resolved_at", it.resolved_at.map(text::time)),
                    ("position", Some(it.position.to_string())),
                    ("blocked_by", it.blocked_by.as_ref().map(describe_queued_row)),
                    ("waiting", Some(Vec::from_iter(it.waiting.iter().map(describe_queued_row)).join("\n"))),
                    ("earlier_error", it.error.clone().filter(|_| it.is_delivered())),
                ]);
            }
            Self::Bus(it) => {
                fields.extend(it.fields.iter().map(|(name, value)| ("field", Some(format!("{name}={value}")))))
            }
        }
        fields.push(("error", self.error().map(str::to_owned)));
        Table::fields(fields)?;
        self.event().map_or(Ok(()), |event| output::line("").and_then(|()| output::envelope(event)))
    }
}
