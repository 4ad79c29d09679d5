use crate::{Entry, Envelope, Header, InvalidInput, OutboxId, Tombstone, limits};
use uuid::Uuid;

/// Which events to erase.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EraseTarget {
    /// The one with this id.
    EventId(Uuid),
    /// Every one with this ordering key.
    Key(String),
    /// Every one with this tenant id.
    Tenant(String),
}

impl EraseTarget {
    /// Fails for a key or a tenant id that no event can have.
    pub fn validate(&self) -> Result<(), InvalidInput> {
        match self {
            Self::EventId(_) => Ok(()),
            Self::Key(key) => limits::check_text("key", key, limits::KEY_CHARS),
            Self::Tenant(tenant_id) => limits::check_text("tenant_id", tenant_id, limits::ID_CHARS),
        }
    }

    /// Whether it names `event`.
    pub fn matches(&self, event: &Envelope) -> bool {
        match self {
            Self::EventId(event_id) => event.event_id() == *event_id,
            Self::Key(key) => event.key() == Some(key),
            Self::Tenant(tenant_id) => event.tenant_id() == Some(tenant_id),
        }
    }
}

/// An entry that an [`EraseTarget`] names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ErasableEntry {
    /// Its outbox id.
    pub id: OutboxId,
    /// It is a [`Tombstone::Erased`] already.
    pub is_erased: bool,
    /// What decides which consumers have finished it.
    pub header: Header,
}

impl From<&Entry> for ErasableEntry {
    fn from(entry: &Entry) -> Self {
        Self { id: entry.id, is_erased: entry.event.get_tombstone() == Some(Tombstone::Erased), header: entry.into() }
    }
}
