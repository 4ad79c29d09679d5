//! The dead-letter filter, as it travels in links and forms.

use super::{App, get_non_empty};
use crate::{
    access::Access,
    view::{PageError, add_return_path, format_link, render_search_field},
};
use maud::{Markup, html};
use sendoff_core::{Consumer, Failure, FailureFilter, FailureId, FailureState, SubscriberId, TypeFilter, Uuid};
use sendoff_runtime::Error;
use serde::{Deserialize, Serialize};

/// The values of `state`, with their labels.
const STATE_OPTIONS: [(&str, &str); 8] = [
    ("dead", "dead"),
    ("retrying", "retrying"),
    ("held", "held"),
    ("delayed", "delayed"),
    ("delivered", "delivered after replay"),
    ("discarded", "discarded"),
    ("resolved", "delivered or discarded"),
    ("any", "any"),
];

/// An empty field sets no condition, except that an empty `state` means dead.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Search {
    pub id: Option<FailureId>,
    pub event: Option<Uuid>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub subscriber: String,
    #[serde(rename = "type", skip_serializing_if = "String::is_empty")]
    pub types: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub tenant: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub error: String,
    /// The id of an error group's cause.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cause: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub state: String,
    pub after: Option<FailureId>,
}

impl Search {
    pub fn from_state(subscriber: &str, state: FailureState) -> Self {
        Self { subscriber: subscriber.to_owned(), state: state.as_str().to_owned(), ..Self::default() }
    }

    /// One row. The id alone would not do, because a restore gives it to another.
    pub fn from_row_identity(id: FailureId, subscriber: &str, event_id: Uuid) -> Self {
        Self { id: Some(id), event: Some(event_id), subscriber: subscriber.to_owned(), ..Self::default() }
    }

    pub fn from_row(row: &Failure) -> Self {
        Self::from_row_identity(row.id, &row.subscriber, row.entry.event.event_id())
    }

    pub fn with_after(&self, after: Option<FailureId>) -> Self {
        Self { after, ..self.clone() }
    }

    pub fn format_link(&self, page: &str) -> String {
        format_link(page, self)
    }

    /// Trims the typed fields. A subscriber's name keeps its white space if one of `consumers` has that name.
    pub fn trim_fields(mut self, consumers: &[Consumer]) -> Self {
        let subscriber = (!self.has_known_subscriber(consumers)).then_some(&mut self.subscriber);
        let fields = [&mut self.types, &mut self.key, &mut self.tenant, &mut self.error, &mut self.cause];
        for field in fields.into_iter().chain(subscriber) {
            *field = field.trim().to_owned();
        }
        self
    }

    fn has_known_subscriber(&self, consumers: &[Consumer]) -> bool {
        self.subscriber.is_empty() || consumers.iter().any(|consumer| consumer.id.as_str() == self.subscriber)
    }

    /// Explains an empty result.
    pub async fn require_known_subscriber(&self, app: &App, consumers: &[Consumer]) -> Result<(), PageError> {
        if self.has_known_subscriber(consumers) {
            return Ok(());
        }
        let is_known = app.sendoff.admin().has_subscriber(&self.subscriber.parse()?).await?;
        is_known.ok_or_else(|| Error::UnknownSubscriber(self.subscriber.clone()).into())
    }

    /// Every condition but `cause` and `after`.
    pub fn to_filter(&self, access: Access) -> Result<FailureFilter, PageError> {
        if !access.can_read_payloads() && !(self.error.is_empty() && self.cause.is_empty()) {
            return Err(PageError::Forbidden("this dashboard hides error text, so it cannot be searched"));
        }
        if [&self.key, &self.tenant, &self.error].iter().any(|text| text.contains('\0')) {
            return Err(PageError::Input("a search must hold no NUL character".into()));
        }
        let (states, is_delivered) = parse_state(&self.state)?;
        Ok(FailureFilter {
            states,
            is_delivered,
            ids: self.id.map(|id| vec![id]),
            event_id: self.event,
            subscriber: get_non_empty(&self.subscriber).map(SubscriberId::new).transpose()?,
            types: parse_types(&self.types)?,
            key: get_non_empty(&self.key).map(str::to_owned),
            tenant_id: get_non_empty(&self.tenant).map(str::to_owned),
            error_contains: get_non_empty(&self.error).map(str::to_owned),
            ..FailureFilter::default()
        })
    }

    /// The ascending ids of the rows that match `filter` and have this search's `cause`; `None` if it has none.
    pub async fn list_ids_of_cause(&self, app: &App, filter: &FailureFilter) -> Result<Option<Vec<FailureId>>, Error> {
        let Some(cause) = get_non_empty(&self.cause) else { return Ok(None) };
        Ok(app.sendoff.admin().narrow_to_cause(filter, cause).await?.ids)
    }

    /// The fields that apply to both the store and a bus.
    pub fn render_fields(&self, access: Access) -> Markup {
        html! {
            label { "Subscriber" input name="subscriber" value=(self.subscriber) list="subscribers" placeholder="any"; }
            (render_search_field("Event type", "type", &self.types, "any, or order.*"))
            (render_search_field("Key", "key", &self.key, "any"))
            (render_search_field("Tenant", "tenant", &self.tenant, "any"))
            @if access.can_read_payloads() { (render_search_field("Error contains", "error", &self.error, "any text")) }
        }
    }

    pub fn render_form(&self, action: &str, consumers: &[Consumer], access: Access) -> Markup {
        let selected_state = get_non_empty(&self.state).unwrap_or("dead");
        html! {
            form.card.search action=(action) role="search" {
                (self.render_fields(access))
                datalist #subscribers { @for consumer in consumers { option value=(consumer.id) {} } }
                label.narrow {
                    "State"
                    select name="state" {
                        @for (value, label) in STATE_OPTIONS {
                            option value=(value) selected[value == selected_state] { (label) }
                        }
                    }
                }
                button { "Search" }
                @if !self.cause.is_empty() {
                    p.cause-filter {
                        input type="hidden" name="cause" value=(self.cause);
                        "Only the cause " code { (self.cause) } ". "
                        @let wider_search = Self { cause: String::new(), after: None, ..self.clone() };
                        a href=(wider_search.format_link(action)) { "Show every cause" }
                    }
                }
            }
        }
    }

    /// The conditions, for a confirmation.
    pub fn render_conditions(&self, return_path: &str) -> Markup {
        let conditions = [
            ("Subscriber", &self.subscriber),
            ("Event type", &self.types),
            ("Key", &self.key),
            ("Tenant", &self.tenant),
            ("Error contains", &self.error),
            ("Cause", &self.cause),
        ];
        html! {
            dl.facts {
                @if let Some(id) = self.id {
                    dt { "Dead letter" } dd { a href=(add_return_path(&self.format_link("dead-letter"), return_path)) { "#" (id) } }
                } @else if self.subscriber.is_empty() {
                    dt { "Subscriber" } dd { strong { "every subscriber" } }
                }
                @for (name, value) in conditions { @if !value.is_empty() { dt { (name) } dd { code { (value) } } } }
            }
        }
    }
}

/// Patterns that are separated by commas.
pub(super) fn parse_types(text: &str) -> Result<Option<TypeFilter>, PageError> {
    Ok(get_non_empty(text.trim()).map(|list| TypeFilter::new(list.split(',').map(str::trim))).transpose()?)
}

/// The filter's `states` and `is_delivered`.
fn parse_state(name: &str) -> Result<(Vec<FailureState>, Option<bool>), PageError> {
    match name {
        "" => Ok((vec![FailureState::Dead], None)),
        "any" => Ok((FailureState::ALL.to_vec(), None)),
        "delivered" | "discarded" => Ok((vec![FailureState::Resolved], Some(name == "delivered"))),
        _ => FailureState::parse(name).map(|state| (vec![state], None)).map_err(|_| {
            let names = STATE_OPTIONS.map(|(value, _)| value).join(", ");
            PageError::Input(format!("{name:?} is not a state; choose one of {names}"))
        }),
    }
}
