use crate::{
    DeliveryStatus, DeliveryWrite, Entry, Failure, FailureState, OffsetDateTime, Progress, Transition,
    repositories::{EntryStatus, OutboxEntry},
};

/// An entry with its status in one drain.
#[derive(Clone)]
pub(super) struct EntryState {
    pub entry: Entry,
    pub status: EntryStatus,
    pub row: Option<DeliveryStatus>,
}

impl EntryState {
    pub fn from_log(entry: Entry, finished: &Progress) -> Self {
        let status = if finished.contains(entry.position) { EntryStatus::Published } else { EntryStatus::Pending };
        Self { entry, status, row: None }
    }

    pub fn from_row(row: Failure) -> Self {
        let status = EntryStatus::from(row.state);
        let (record, entry) = row.into_parts();
        Self { entry, status, row: Some(record.status) }
    }

    pub fn build_write(&self, transition: Transition<'_>, now: OffsetDateTime) -> DeliveryWrite {
        match self.row.clone() {
            Some(row) => DeliveryWrite::Update(self.entry.id, row.apply(transition, now)),
            None => DeliveryWrite::Upsert(self.entry.clone(), DeliveryStatus::new(0).apply(transition, now)),
        }
    }
}

impl From<FailureState> for EntryStatus {
    fn from(state: FailureState) -> Self {
        match state {
            FailureState::Retrying | FailureState::Held | FailureState::Delayed => Self::Pending,
            FailureState::Dead => Self::Failed,
            FailureState::Resolved => Self::Published,
        }
    }
}

impl From<EntryState> for OutboxEntry {
    fn from(EntryState { entry, status, row }: EntryState) -> Self {
        let row = row.unwrap_or_else(|| DeliveryStatus::new(0));
        Self {
            id: entry.id,
            position: entry.position,
            event: entry.event,
            created_at: entry.stored_at,
            published_at: row.resolved_at,
            status,
            retry_count: row.attempts,
            last_error: row.error,
        }
    }
}
