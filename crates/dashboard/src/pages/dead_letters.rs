//! The search over dead letters, and over the rows in other states.

use super::{App, AppState, PageResult, QueryResult, search::Search};
use crate::{
    access::Access,
    view::{
        Column, Page, PageError, Section, add_return_path, format_count, format_key_link, render_age, render_excerpt,
        render_row_state, render_table, truncate_chars,
    },
};
use axum::extract::State;
use maud::{Markup, html};
use sendoff_core::{Consumer, Envelope, Failure, FailureFilter, FailureState, OffsetDateTime, Resolution};
use sendoff_runtime::Error;

pub(super) const PAGE_SIZE: usize = 50;

struct RowPage {
    rows: Vec<Failure>,
    total_count: u64,
    /// The matches on this page and the later ones.
    remaining_count: u64,
}

pub(super) async fn list_consumers(app: &App) -> Result<Vec<Consumer>, Error> {
    Ok(app.sendoff.store()?.list_consumers(None).await?)
}

pub(super) async fn list_dead_letters(State(app): AppState, search: QueryResult<Search>) -> PageResult {
    let consumers = list_consumers(&app).await?;
    let search = search?.0.trim_fields(&consumers);
    let header = html! { h1 { "Dead letters" } (search.render_form("dead-letters", &consumers, app.access)) };
    Ok(match render_results(&app, &search, &consumers).await {
        Ok(results) => Page::new(Section::DeadLetters, "Dead letters", html! { (header) (results) }),
        Err(error) => error.into_page_below(Section::DeadLetters, header),
    })
}

async fn render_results(app: &App, search: &Search, consumers: &[Consumer]) -> Result<Markup, PageError> {
    search.require_known_subscriber(app, consumers).await?;
    let filter = search.to_filter(app.access)?;
    let can_change = app.access.can_change() && filter.states == [FailureState::Dead];
    let RowPage { rows, total_count, remaining_count } = load_page(app, search, filter).await?;
    let (offset, row_count) = (total_count.saturating_sub(remaining_count), rows.len() as u64);
    let next_after = rows.last().filter(|_| remaining_count > row_count).map(|row| row.id);
    let first_page = search.with_after(None);
    Ok(html! {
        div.toolbar {
            p #matches {
                strong { (format_count(total_count)) } @if total_count == 1 { " match" } @else { " matches" }
                @if 0 < row_count && row_count < total_count {
                    span.muted {
                        ", oldest first; showing " (format_count(offset + 1)) "–" (format_count(offset + row_count))
                    }
                }
            }
            @if can_change && total_count > 0 {
                div.actions {
                    a.button.primary href=(first_page.format_link("replay")) { "Replay all…" }
                    a.button href=(first_page.format_link("resolve")) { "Resolve all…" }
                }
            }
        }
        @if rows.is_empty() { p.card.empty { "Nothing here." } }
        @else { (render_rows(&rows, app.access, &search.format_link("dead-letters"))) }
        nav.actions aria-label="Paging" {
            @if search.after.is_some() { a.button href=(first_page.format_link("dead-letters")) { "First page" } }
            @if next_after.is_some() {
                a.button rel="next" href=(search.with_after(next_after).format_link("dead-letters")) { "Next page" }
            }
        }
    })
}

async fn load_page(app: &App, search: &Search, filter: FailureFilter) -> Result<RowPage, Error> {
    let dlq = app.sendoff.dlq();
    let ids = match search.list_ids_of_cause(app, &filter).await? {
        // It reads every error, so one scan must give the page and both counts.
        None if filter.error_contains.is_some() => {
            Some(app.sendoff.admin().list_failure_ids(&filter, usize::MAX).await?)
        }
        ids => ids,
    };
    if let Some(ids) = ids {
        let remaining_ids = &ids[ids.partition_point(|&id| Some(id) <= search.after)..];
        let page_ids = remaining_ids.iter().copied().take(PAGE_SIZE).collect();
        let rows = dlq.get_failed_events(&FailureFilter { ids: Some(page_ids), ..filter }, PAGE_SIZE).await?;
        return Ok(RowPage { rows, total_count: ids.len() as u64, remaining_count: remaining_ids.len() as u64 });
    }
    let page_filter = FailureFilter { after: search.after, ..filter.clone() };
    let (rows, total_count) = tokio::try_join!(dlq.get_failed_events(&page_filter, PAGE_SIZE), dlq.count(&filter))?;
    let remaining_count = if search.after.is_some() { dlq.count(&page_filter).await? } else { total_count };
    Ok(RowPage { rows, total_count, remaining_count })
}

/// An action on one of `rows` leads to `return_path`.
pub(super) fn render_rows(rows: &[Failure], access: Access, return_path: &str) -> Markup {
    let now = OffsetDateTime::now_utc();
    let columns = [
        Column::Short("Id"),
        Column::Short("State"),
        Column::Text("Subscriber"),
        Column::Text("Event"),
        Column::LongText("Error"),
        Column::Number("Attempts"),
        Column::Number("Failed"),
    ];
    let render_cells = |row: &Failure| {
        let link = add_return_path(&Search::from_row(row).format_link("dead-letter"), return_path);
        let is_delivered = row.get_resolution().is_some_and(Resolution::is_delivered);
        [
            html! { a href=(link) { "#" (row.id) } },
            render_row_state(row),
            html! { bdi { (row.subscriber) } },
            render_type_and_key(&row.entry.event),
            render_excerpt(row.error.as_deref().filter(|_| !is_delivered), access),
            html! { (row.attempts) },
            html! { @if let Some(at) = row.last_failed_at { (render_age(at, now)) } },
        ]
    };
    render_table(columns, rows.iter().map(render_cells))
}

pub(super) fn render_type_and_key(event: &Envelope) -> Markup {
    html! {
        code { (event.event_type()) }
        @if let Some(key) = event.key() {
            small { a href=(format_key_link(key)) { bdi { (truncate_chars(key, 60)) } } }
        }
    }
}
