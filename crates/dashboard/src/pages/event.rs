//! What became of one event.

use super::{AppState, PageResult, QueryResult, cancel::is_cancellable, search::Search};
use crate::{
    access::Access,
    view::{
        Column, Page, PageError, Section, add_return_path, format_count, format_event_link, format_link,
        render_envelope, render_excerpt, render_state, render_state_badge, render_table, render_timestamp,
    },
};
use axum::extract::State;
use maud::{Markup, html};
use sendoff_core::{TrailRecord, Uuid};
use sendoff_runtime::admin::{Delivery, Publication, format_duration};
use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct LookupQuery {
    #[serde(default)]
    id: String,
}

pub(super) fn render_lookup_form(id: &str) -> Markup {
    html! {
        form.card.search action="event" role="search" {
            label.wide { "Event id" input name="id" value=(id) required placeholder="a UUID"; }
            button { "Look up" }
        }
    }
}

pub(super) async fn show_event(State(app): AppState, query: QueryResult<LookupQuery>) -> PageResult {
    let query = query?;
    let id = query.id.trim();
    let header = html! { h1 { "Event look-up" } (render_lookup_form(id)) };
    if id.is_empty() {
        return Ok(Page::new(Section::Events, "Event look-up", header));
    }
    let Ok(id) = Uuid::parse_str(id) else {
        let cause = "an event id is a UUID, such as 67e55044-10b1-426f-9247-bb680e5fe0c8";
        return Ok(PageError::Input(cause.into()).into_page_below(Section::Events, header));
    };
    let Some(report) = app.sendoff.admin().event(id).await? else {
        let cause = "the store knows no such event; it was never committed, went by the bus alone, or has been pruned";
        return Ok(PageError::Missing(cause.into()).into_page_below(Section::Events, header));
    };
    let body = html! {
        (header)
        @if app.access.can_change() && report.event.as_ref().is_some_and(is_cancellable) {
            div.actions { a.button href=(format_link("cancel", &[("event", id)])) { "Cancel delivery…" } }
        }
        @for publication in &report.publications { (render_deliveries(publication, id, app.access)) }
        (render_trail(&report.trail, app.access))
        @match &report.event {
            Some(event) => (render_envelope(event, app.access)),
            None => p.card.empty { "Only the trail knows this event: the outbox does not hold it." },
        }
    };
    Ok(Page::new(Section::Events, format!("Event {id}"), body))
}

/// The state, with links to the delivery's row and to the event that holds it.
pub(super) fn render_linked_state(delivery: &Delivery, event_id: Uuid, return_path: &str) -> Markup {
    let row_link = delivery.dead_letter_id.map(|id| {
        let link = Search::from_row_identity(id, &delivery.subscriber, event_id).format_link("dead-letter");
        html! { a href=(add_return_path(&link, return_path)) { "#" (id) } " " }
    });
    html! {
        (row_link.unwrap_or_default())
        (render_state(delivery))
        @if let Some(blocker) = &delivery.blocked_by {
            small { "behind " a href=(format_event_link(blocker.event_id)) { "a " (blocker.state.as_str()) " event" } }
        }
    }
}

fn render_deliveries(publication: &Publication, event_id: Uuid, access: Access) -> Markup {
    let columns = [
        Column::Text("Subscriber"),
        Column::Text("State"),
        Column::Number("Attempts"),
        Column::LongText("Error"),
        Column::Short("Runs next"),
    ];
    let render_cells = |delivery: &Delivery| {
        [
            html! { bdi.name { (delivery.subscriber) } },
            render_linked_state(delivery, event_id, &format_event_link(event_id)),
            html! { @if let Some(attempts) = delivery.attempts { (attempts) } },
            render_excerpt(delivery.error.as_deref(), access),
            html! { @if let Some(at) = delivery.due_at { (render_timestamp(at)) } },
        ]
    };
    html! {
        h2 {
            "Deliveries "
            span.muted {
                "of position " (format_count(publication.position))
                ", stored " (render_timestamp(publication.stored_at))
            }
        }
        @if publication.deliveries.is_empty() { p.card.empty { "No subscriber takes this type." } }
        @else { (render_table(columns, publication.deliveries.iter().map(render_cells))) }
    }
}

fn render_trail(records: &[TrailRecord], access: Access) -> Markup {
    let columns = [
        Column::Short("Time"),
        Column::Short("Outcome"),
        Column::Text("Subscriber"),
        Column::Short("Route"),
        Column::Text("Worker"),
        Column::Text("Error"),
        Column::Number("Duration"),
    ];
    let render_cells = |record: &TrailRecord| {
        [
            render_timestamp(record.at),
            render_state_badge(&record.outcome),
            html! { @if let Some(subscriber) = &record.subscriber { bdi { (subscriber) } } },
            html! { (record.route) },
            html! { bdi { (record.worker) } },
            render_excerpt(record.error.as_deref(), access),
            html! { (format_duration(record.duration_micros as f64 / 1e6)) },
        ]
    };
    html! {
        h2 { "Trail" }
        @if records.is_empty() {
            p.card.empty {
                "No records. A process keeps a trail if it is built with " code { "SendoffBuilder::trail" } "."
            }
        } @else { (render_table(columns, records.iter().map(render_cells))) }
    }
}
