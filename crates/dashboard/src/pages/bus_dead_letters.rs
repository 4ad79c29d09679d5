//! The dead letters that a bus keeps.
//!
//! A bus lists them only in order, so every link has the `cursor` of its page, and a request searches on from there.

use super::{
    App, AppState, PageResult, QueryResult,
    dead_letters::{PAGE_SIZE, render_type_and_key},
    search::Search,
};
use crate::{
    access::Access,
    view::{
        Column, Page, PageError, Section, format_link, render_age, render_change_form, render_envelope, render_error,
        render_excerpt, render_table, render_timestamp,
    },
};
use axum::{
    extract::{FromRequestParts, Query, State},
    http::request::Parts,
};
use maud::{Markup, html};
use sendoff_core::{BusDeadLetter, OffsetDateTime};
use sendoff_runtime::admin::BusDeadLetterPage;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct BusLocation {
    /// The search starts after the dead letter with this id.
    pub cursor: Option<String>,
    /// Selects only the dead letter with this id.
    pub entry: Option<String>,
}

#[derive(Clone)]
pub(super) struct BusSearch {
    pub conditions: Search,
    pub location: BusLocation,
}

impl<S: Sync> FromRequestParts<S> for BusSearch {
    type Rejection = PageError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, PageError> {
        let conditions: QueryResult<Search> = Query::try_from_uri(&parts.uri);
        Ok(Self { conditions: conditions?.0.trim_fields(&[]), location: Query::try_from_uri(&parts.uri)?.0 })
    }
}

impl BusSearch {
    pub fn format_link(&self, page: &str, entry: Option<&str>) -> String {
        let location = BusLocation { entry: entry.map(str::to_owned), ..self.location.clone() };
        format_link(&self.conditions.format_link(page), &location)
    }

    pub fn format_list_link(&self) -> String {
        self.format_link("bus-dead-letters", None)
    }

    fn with_cursor(&self, cursor: Option<String>) -> Self {
        Self { conditions: self.conditions.clone(), location: BusLocation { cursor, entry: None } }
    }

    /// Up to `limit` matches, or only `entry`.
    pub async fn load_page(&self, app: &App, limit: usize) -> Result<BusDeadLetterPage, PageError> {
        let (filter, BusLocation { cursor, entry }) = (self.conditions.to_filter(app.access)?, &self.location);
        let limit = if entry.is_some() { PAGE_SIZE } else { limit };
        let mut page = app.sendoff.admin().search_bus_dead_letters(&filter, cursor.as_deref(), limit).await?;
        if let Some(entry) = entry {
            page.dead_letters.retain(|dead_letter| dead_letter.id == *entry);
            page.next_after = None;
        }
        Ok(page)
    }
}

pub(super) async fn list_dead_letters(State(app): AppState, search: BusSearch) -> PageResult {
    let header = html! {
        h1 { "Dead letters on the bus" }
        form.card.search action="bus-dead-letters" role="search" {
            (search.conditions.render_fields(app.access))
            button { "Search" }
        }
    };
    let BusDeadLetterPage { dead_letters, next_after, .. } = match search.load_page(&app, PAGE_SIZE).await {
        Ok(page) => page,
        Err(error) => return Ok(error.into_page_below(Section::Bus, header)),
    };
    let is_cut_short = next_after.is_some() && dead_letters.len() < PAGE_SIZE;
    let empty_text = match search.conditions.to_filter(app.access)?.subscriber {
        Some(id) if dead_letters.is_empty() && !app.sendoff.admin().has_bus_subscriber(&id).await? => {
            format!("The bus has no subscriber named {:?}.", id.as_str())
        }
        _ => "Nothing here.".to_owned(),
    };
    let body = html! {
        (header)
        @if is_cut_short {
            p.notice.warn { "The search was cut short to keep this page fast. Later ones may match too." }
        }
        @if !dead_letters.is_empty() {
            div.toolbar {
                p.muted { "Oldest first." }
                @if app.access.can_change() {
                    div.actions {
                        a.button.primary href=(search.format_link("bus-replay", None)) { "Replay all…" }
                        a.button href=(search.format_link("bus-resolve", None)) { "Resolve all…" }
                    }
                }
            }
            (render_dead_letters(&dead_letters, &search, app.access))
        } @else if !is_cut_short { p.card.empty { (empty_text) } }
        nav.actions aria-label="Paging" {
            @if search.location.cursor.is_some() {
                a.button href=(search.with_cursor(None).format_list_link()) { "First page" }
            }
            @if next_after.is_some() {
                a.button rel="next" href=(search.with_cursor(next_after).format_list_link()) {
                    @if is_cut_short { "Continue the search" } @else { "Next page" }
                }
            }
        }
        @if app.access.can_change() {
            h2 { "Remove a subscriber from the bus" }
            form.card.search action="remove" {
                input type="hidden" name="on_bus" value="true";
                label { "Subscriber" input name="subscriber" required; }
                button { "Remove…" }
            }
        }
    };
    Ok(Page::new(Section::Bus, "Dead letters on the bus", body))
}

pub(super) fn render_dead_letters(dead_letters: &[BusDeadLetter], search: &BusSearch, access: Access) -> Markup {
    let now = OffsetDateTime::now_utc();
    let columns = [
        Column::Short("Id"),
        Column::Text("Subscriber"),
        Column::Text("Event"),
        Column::LongText("Error"),
        Column::Number("Attempts"),
        Column::Number("Failed"),
    ];
    let render_cells = |it: &BusDeadLetter| {
        [
            html! { a href=(search.format_link("bus-dead-letter", Some(&it.id))) { (it.id) } },
            html! { bdi { (it.subscriber) } },
            it.event.as_ref().map_or_else(|| html! { span.muted { "malformed" } }, render_type_and_key),
            render_excerpt(Some(&it.error), access),
            html! { (it.attempts) },
            render_age(it.failed_at, now),
        ]
    };
    render_table(columns, dead_letters.iter().map(render_cells))
}

pub(super) async fn show_dead_letter(State(app): AppState, search: BusSearch) -> PageResult {
    let id = search.location.entry.as_deref().ok_or_else(|| PageError::Input("the query has no `entry`".into()))?;
    let dead_letter = search.load_page(&app, 1).await?.dead_letters.pop().ok_or_else(|| {
        PageError::Missing(format!(
            "the bus has no dead letter {id} that matches this link; it was replayed or resolved"
        ))
    })?;
    let title = format!("Dead letter {id} on the bus");
    let body = html! {
        div.toolbar {
            h1 { (title) }
            div.actions {
                @if app.access.can_change() {
                    @let content = html! { input type="hidden" name="ids" value=(id); button.primary { "Replay" } };
                    @if dead_letter.event.is_some() {
                        (render_change_form("bus-replay", &search.format_list_link(), content))
                    }
                    a.button href=(search.format_link("bus-resolve", Some(id))) { "Resolve…" }
                }
                a.button #back href=(search.format_list_link()) { "Go back" }
            }
        }
        section.card {
            dl.facts {
                dt { "Subscriber" } dd { bdi { (dead_letter.subscriber) } }
                dt { "Attempts" } dd { (dead_letter.attempts) }
                dt { "Failed" } dd { (render_timestamp(dead_letter.failed_at)) }
            }
            (render_error(&dead_letter.error, app.access))
        }
        @if let Some(event) = &dead_letter.event {
            (render_envelope(event, app.access))
        } @else if app.access.can_read_payloads() {
            h2 { "Fields of the malformed entry" }
            section.card { @for (name, value) in &dead_letter.fields { h3 { code { (name) } } pre { (value) } } }
        }
    };
    Ok(Page::new(Section::Bus, title, body))
}
