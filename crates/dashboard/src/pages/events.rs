//! The recent events, and the search over the log.

use super::{
    App, AppState, PageResult, QueryResult,
    dead_letters::PAGE_SIZE,
    event::{render_linked_state, render_lookup_form},
    get_non_empty,
    search::parse_types,
};
use crate::view::{
    Column, Page, PageError, Section, format_count, format_event_link, format_key_link, format_link,
    render_search_field, render_table, render_timestamp, truncate_chars,
};
use axum::extract::State;
use maud::{Markup, html};
use sendoff_core::{OffsetDateTime, Position};
use sendoff_runtime::admin::{EventQuery, FoundEvent};
use serde::{Deserialize, Serialize};
use time::format_description::well_known::Rfc3339;

/// An empty field sets no condition.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct EventSearch {
    #[serde(skip_serializing_if = "String::is_empty")]
    key: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    request_id: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    tenant: String,
    #[serde(rename = "type", skip_serializing_if = "String::is_empty")]
    types: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    since: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    until: String,
    before: Option<Position>,
}

impl EventSearch {
    fn to_query(&self) -> Result<EventQuery, PageError> {
        let get_trimmed = |text: &str| get_non_empty(text.trim()).map(str::to_owned);
        Ok(EventQuery {
            key: get_trimmed(&self.key),
            request_id: get_trimmed(&self.request_id),
            tenant_id: get_trimmed(&self.tenant),
            types: parse_types(&self.types)?,
            since: parse_time("since", &self.since)?,
            until: parse_time("until", &self.until)?,
            before: self.before,
            limit: PAGE_SIZE,
        })
    }

    fn format_page_link(&self, before: Option<Position>) -> String {
        format_link("events", &Self { before, ..self.clone() })
    }
}

/// An age such as `2h`, an RFC 3339 time, or a time as the pages write it.
fn parse_time(field: &str, text: &str) -> Result<Option<OffsetDateTime>, PageError> {
    let Some(text) = get_non_empty(text.trim()) else { return Ok(None) };
    let parse_age = || OffsetDateTime::now_utc().checked_sub(humantime::parse_duration(text).ok()?.try_into().ok()?);
    let parse_absolute = || OffsetDateTime::parse(&text.replace(" UTC", "Z").replace(' ', "T"), &Rfc3339).ok();
    let remedy = "write an age such as 15m, 2h or 7d, or a time with its zone, such as 2030-01-31T09:00:00Z";
    let time = parse_age().or_else(parse_absolute);
    time.map(Some).ok_or_else(|| PageError::Input(format!("`{field}` cannot be {text:?}; {remedy}")))
}

pub(super) async fn list_events(State(app): AppState, search: QueryResult<EventSearch>) -> PageResult {
    let search = search?.0;
    let header = html! {
        h1 { "Events" }
        form.card.search action="events" role="search" {
            (render_search_field("Key", "key", search.key.trim(), "any"))
            (render_search_field("Request id", "request_id", search.request_id.trim(), "any"))
            (render_search_field("Tenant", "tenant", search.tenant.trim(), "any"))
            (render_search_field("Event type", "type", search.types.trim(), "any, or order.*"))
            (render_search_field("Since", "since", search.since.trim(), "2h, or a time"))
            (render_search_field("Until", "until", search.until.trim(), "now"))
            button { "Search" }
        }
        (render_lookup_form(""))
    };
    Ok(match render_results(&app, &search).await {
        Ok(results) => Page::new(Section::Events, "Events", html! { (header) (results) }),
        Err(error) => error.into_page_below(Section::Events, header),
    })
}

async fn render_results(app: &App, search: &EventSearch) -> Result<Markup, PageError> {
    let page = app.sendoff.admin().search_events(&search.to_query()?).await?;
    Ok(html! {
        @if page.is_cut_short {
            p.notice.warn { "The search was cut short to keep this page fast. Older events may match too." }
        }
        @if !page.events.is_empty() {
            p.muted { "Newest first." }
            (render_events(&page.events, &search.format_page_link(search.before)))
        } @else if !page.is_cut_short {
            p.card.empty { "No event in the outbox matches. Retention deletes old ones." }
        }
        nav.actions aria-label="Paging" {
            @if search.before.is_some() { a.button href=(search.format_page_link(None)) { "Newest events" } }
            @if page.next_before.is_some() {
                a.button rel="next" href=(search.format_page_link(page.next_before)) {
                    @if page.is_cut_short { "Continue the search" } @else { "Older events" }
                }
            }
        }
    })
}

/// `page_link` is the page that shows the table.
pub(super) fn render_events(events: &[FoundEvent], page_link: &str) -> Markup {
    let columns = [
        Column::Number("Position"),
        Column::Short("Stored"),
        Column::Text("Type"),
        Column::Text("Key"),
        Column::Text("Tenant"),
        Column::LongText("Deliveries"),
    ];
    let render_cells = |FoundEvent { event, publication, .. }: &FoundEvent| {
        [
            html! { (format_count(publication.position)) },
            render_timestamp(publication.stored_at),
            html! { a href=(format_event_link(event.event_id())) { code { (event.event_type()) } } },
            html! {
                @if let Some(key) = event.key() { a href=(format_key_link(key)) { bdi { (truncate_chars(key, 60)) } } }
            },
            html! { @if let Some(tenant) = event.tenant_id() { bdi { (truncate_chars(tenant, 60)) } } },
            html! {
                @if publication.deliveries.is_empty() { span.muted { "no subscriber" } }
                ul.deliveries {
                    @for delivery in &publication.deliveries {
                        li {
                            bdi { (delivery.subscriber) } " "
                            (render_linked_state(delivery, event.event_id(), page_link))
                        }
                    }
                }
            },
        ]
    };
    render_table(columns, events.iter().map(render_cells))
}
