//! What a search asks of the log.

use crate::{Envelope, Position, TypeFilter};

/// Selects events. An event must meet every condition given.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct EventFilter {
    /// With this ordering key.
    pub key: Option<String>,
    /// With this tenant id.
    pub tenant_id: Option<String>,
    /// Of these types.
    pub types: Option<TypeFilter>,
    /// Whose metadata, as stored, holds this text.
    pub metadata_contains: Option<String>,
}

impl EventFilter {
    /// Whether `event` meets the conditions.
    pub fn matches(&self, event: &Envelope) -> bool {
        Self::match_fields(event, &self.key, &self.tenant_id, &self.types, &self.metadata_contains)
    }

    pub(crate) fn match_fields(
        event: &Envelope,
        key: &Option<String>,
        tenant_id: &Option<String>,
        types: &Option<TypeFilter>,
        metadata_contains: &Option<String>,
    ) -> bool {
        let is_in_metadata = |text: &str| event.parts().metadata.is_some_and(|json| json.contains(text));
        key.as_deref().is_none_or(|key| event.key() == Some(key))
            && tenant_id.as_deref().is_none_or(|tenant_id| event.tenant_id() == Some(tenant_id))
            && types.as_ref().is_none_or(|types| types.matches(event.event_type()))
            && metadata_contains.as_deref().is_none_or(is_in_metadata)
    }
}

/// The values under which the search index lists an entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SearchTerms {
    /// The entry's position.
    pub position: Position,
    /// Its [key](Envelope::key).
    pub key: Option<String>,
    /// Its [request id](Envelope::request_id).
    pub request_id: Option<String>,
}

impl SearchTerms {
    /// From the stored columns.
    pub fn new(position: Position, key: Option<&str>, metadata: Option<&str>) -> Self {
        let request_id = metadata.and_then(|json| crate::envelope::metadata::find_member(json, Envelope::REQUEST_ID));
        Self { position, key: key.map(str::to_owned), request_id }
    }
}
