//! The events of one key, in order.

use super::{
    AppState, PageResult, QueryResult, cancel::is_cancellable, dead_letters::PAGE_SIZE, events::render_events,
};
use crate::view::{Page, Section, format_key_link, format_link};
use axum::extract::State;
use maud::html;
use sendoff_core::Position;
use sendoff_runtime::admin::EventQuery;
use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct KeyQuery {
    /// It comes from a link, so white space is part of it.
    key: String,
    before: Option<Position>,
}

pub(super) async fn show_key(State(app): AppState, query: QueryResult<KeyQuery>) -> PageResult {
    let KeyQuery { key, before } = query?.0;
    let query = EventQuery { key: Some(key.clone()), before, limit: PAGE_SIZE, ..EventQuery::default() };
    let mut page = app.sendoff.admin().search_events(&query).await?;
    page.events.reverse();
    let format_page_link = |before: Option<Position>| format_link(&format_key_link(&key), &[("before", before)]);
    let body = html! {
        div.toolbar {
            h1 { "Key " bdi { (key) } }
            @if app.access.can_change() && page.events.iter().any(|found| is_cancellable(&found.event)) {
                div.actions { a.button href=(format_link("cancel", &[("key", &key)])) { "Cancel delayed events…" } }
            }
        }
        @if page.next_before.is_some() {
            p { a.button rel="prev" href=(format_page_link(page.next_before)) { "Earlier events" } }
        }
        @if page.events.is_empty() {
            p.card.empty { "No event in the outbox has this key. Retention deletes old ones." }
        } @else {
            p.muted { "Oldest first." }
            (render_events(&page.events, &format_page_link(before)))
        }
        @if before.is_some() { p { a.button href=(format_page_link(None)) { "Latest events" } } }
    };
    Ok(Page::new(Section::Events, format!("Key {key}"), body))
}
