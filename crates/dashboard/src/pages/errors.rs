//! Failures grouped by their cause.

use super::{
    App, AppState, PageResult, QueryResult, dead_letters::list_consumers, search::Search,
    subscriber::format_subscriber_link,
};
use crate::{
    access::Access,
    view::{
        Column, Page, PageError, Section, add_return_path, format_count, format_key_link, format_quantity, render_age,
        render_excerpt, render_table, truncate_chars,
    },
};
use axum::extract::State;
use maud::{Markup, html};
use sendoff_core::{Consumer, OffsetDateTime};
use sendoff_runtime::admin::{AffectedValues, ErrorGroup};

const MAX_GROUPS: usize = 100;

pub(super) async fn list_errors(State(app): AppState, search: QueryResult<Search>) -> PageResult {
    let consumers = list_consumers(&app).await?;
    let search = Search { cause: String::new(), after: None, ..search?.0.trim_fields(&consumers) };
    let header = html! { h1 { "Errors by cause" } (search.render_form("errors", &consumers, app.access)) };
    Ok(match render_results(&app, &search, &consumers).await {
        Ok(results) => Page::new(Section::Errors, "Errors", html! { (header) (results) }),
        Err(error) => error.into_page_below(Section::Errors, header),
    })
}

async fn render_results(app: &App, search: &Search, consumers: &[Consumer]) -> Result<Markup, PageError> {
    search.require_known_subscriber(app, consumers).await?;
    let groups = app.sendoff.admin().group_errors(&search.to_filter(app.access)?).await?;
    if groups.is_empty() {
        return Ok(html! { p.card.empty { "No errors match." } });
    }
    let (now, page_link) = (OffsetDateTime::now_utc(), search.format_link("errors"));
    let columns = [
        Column::Text("Subscriber"),
        Column::LongText("Cause"),
        Column::Number("Count"),
        Column::Text("Keys"),
        Column::Text("Tenants"),
        Column::Number("First"),
        Column::Number("Last"),
        Column::Number(""),
    ];
    let render_cells = |group: &ErrorGroup| {
        [
            html! { a.name href=(format_subscriber_link(&group.subscriber)) { bdi { (group.subscriber) } } },
            render_excerpt(Some(&group.excerpt), app.access),
            render_group_link(group, search, app.access, &format_count(group.count)),
            render_values(&group.keys, format_key_link),
            render_values(&group.tenants, |tenant| {
                Search { tenant: tenant.to_owned(), ..search.clone() }.format_link("errors")
            }),
            group.first_failed_at.map_or_default(|at| render_age(at, now)),
            group.last_failed_at.map_or_default(|at| render_age(at, now)),
            render_replay_button(group, search, app.access, &page_link),
        ]
    };
    Ok(html! {
        p #matches {
            strong { (format_quantity(groups.len() as u64, "cause")) }
            span.muted { ", largest first" @if groups.len() > MAX_GROUPS { "; showing " (MAX_GROUPS) } }
        }
        (render_table(columns, groups.iter().take(MAX_GROUPS).map(render_cells)))
    })
}

/// Their number, and links to the examples.
fn render_values(values: &AffectedValues, format_value_link: impl Fn(&str) -> String) -> Markup {
    html! {
        (format_count(values.count))
        small {
            @for (index, value) in values.examples.iter().enumerate() {
                @if index > 0 { ", " }
                a href=(format_value_link(value)) { bdi { (truncate_chars(value, 30)) } }
            }
            @if values.count > values.examples.len() as u64 { ", …" }
        }
    }
}

/// The rows of `group`, which came from `search`.
fn narrow_search(search: &Search, group: &ErrorGroup) -> Search {
    Search { subscriber: group.subscriber.clone(), cause: group.cause.clone(), ..search.clone() }
}

/// `text` as a link to the rows of `group`. If errors are hidden, so is the cause's id, which would confirm a guess.
pub(super) fn render_group_link(group: &ErrorGroup, search: &Search, access: Access, text: &str) -> Markup {
    html! {
        @if access.can_read_payloads() { a href=(narrow_search(search, group).format_link("dead-letters")) { (text) } }
        @else { (text) }
    }
}

pub(super) fn render_replay_button(group: &ErrorGroup, search: &Search, access: Access, return_path: &str) -> Markup {
    html! {
        @if access.can_change() && matches!(search.state.as_str(), "" | "dead") {
            a.button href=(add_return_path(&narrow_search(search, group).format_link("replay"), return_path)) {
                "Replay…"
            }
        }
    }
}
