//! One row in full, with the row that holds it and those that wait behind it.

use super::{
    AppState, PageResult, QueryResult,
    dead_letter_actions::format_list_link,
    dead_letters::render_rows,
    search::Search,
    selection::{Selection, get_unix_micros},
    subscriber::format_subscriber_link,
};
use crate::view::{
    Page, PageError, ReturnPath, Section, add_return_path, render_change_form, render_envelope, render_error,
    render_row_state, render_timestamp,
};
use axum::extract::State;
use maud::{Markup, html};
use sendoff_core::{Failure, FailureFilter, FailureState, Resolution};

const MAX_WAITING_ROWS: usize = 20;

pub(super) async fn show_dead_letter(
    State(app): AppState,
    search: QueryResult<Search>,
    return_path: ReturnPath,
) -> PageResult {
    let (search, admin) = (search?.0, app.sendoff.admin());
    let id = search.id.ok_or_else(|| PageError::Input("the query has no `id`".into()))?;
    let filter = FailureFilter { states: FailureState::ALL.to_vec(), ..search.to_filter(app.access)? };
    let (selection, _) = Selection::load(&app.sendoff, &[id], get_unix_micros()).await?;
    let row = app.sendoff.dlq().get_failed_events(&filter, 1).await?.pop().ok_or_else(|| {
        let causes = "a retry succeeded, retention deleted it, or a restore of the database removed it";
        PageError::Missing(format!("there is no dead letter #{id} that matches this link; {causes}"))
    })?;
    let blocker = admin.find_blocker(&row).await?;
    let mut waiting_rows = admin.list_waiting(&row, MAX_WAITING_ROWS + 1).await?;
    let has_more_waiting = waiting_rows.len() > MAX_WAITING_ROWS;
    waiting_rows.truncate(MAX_WAITING_ROWS);

    let identity = Search::from_row(&row);
    let return_path = return_path.unwrap_or(format_list_link(&identity));
    let title = match row.state {
        FailureState::Dead | FailureState::Resolved => format!("Dead letter #{id}"),
        _ => format!("Delivery #{id}"),
    };
    let body = html! {
        div.toolbar {
            h1 { (title) }
            div.actions {
                @if row.state == FailureState::Dead && app.access.can_change() {
                    @let content = html! { (selection) button.primary { "Replay" } };
                    (render_change_form(&identity.format_link("replay"), &return_path, content))
                    a.button href=(add_return_path(&identity.format_link("resolve"), &return_path)) { "Resolve…" }
                }
                a.button #back href=(return_path) { "Go back" }
            }
        }
        section.card {
            (render_facts(&row))
            @if let Some(error) = row.error.as_ref().filter(|_| app.access.can_read_payloads()) {
                @let is_delivered = row.get_resolution().is_some_and(Resolution::is_delivered);
                h3 { @if is_delivered { "Error before the delivery" } @else { "Error" } }
                (render_error(error, app.access))
            }
        }
        @if let Some(blocker) = blocker { h2 { "Held by" } (render_rows(&[blocker], app.access, &return_path)) }
        @if !waiting_rows.is_empty() {
            h2 { "Waiting behind it" @if has_more_waiting { span.muted { ", the first " (MAX_WAITING_ROWS) } } }
            (render_rows(&waiting_rows, app.access, &return_path))
        }
        (render_envelope(&row.entry.event, app.access))
    };
    Ok(Page::new(Section::DeadLetters, title, body))
}

fn render_facts(row: &Failure) -> Markup {
    let times = [
        ("First failed", row.first_failed_at),
        ("Last failed", row.last_failed_at),
        // The due time of a resolved row is that of releasing its key.
        ("Runs next", row.due_at.filter(|_| row.state != FailureState::Resolved)),
    ];
    html! {
        dl.facts {
            dt { "State" } dd { (render_row_state(row)) }
            dt { "Subscriber" } dd { a href=(format_subscriber_link(&row.subscriber)) { bdi { (row.subscriber) } } }
            dt { "Attempts" } dd { (row.attempts) }
            dt { "Replays" } dd { (row.replays) }
            @for (name, at) in times { @if let Some(at) = at { dt { (name) } dd { (render_timestamp(at)) } } }
            @if row.queue_slot.is_some() && row.state != FailureState::Resolved {
                dt { "Order" } dd { "Later events of its key wait for it." }
            }
        }
    }
}
