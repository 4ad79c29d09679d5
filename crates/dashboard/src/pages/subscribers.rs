//! The table of every consumer.

use super::{
    AppState, PageResult, QueryResult,
    search::Search,
    subscriber::{format_subscriber_link, list_limits, render_pause_button},
};
use crate::{
    access::Access,
    view::{Column, Page, Refresh, Section, format_capped_count, format_count, render_badge, render_table},
};
use axum::extract::State;
use maud::{Markup, html};
use sendoff_core::{ConsumerKind, FailureState};
use sendoff_runtime::admin::{SubscriberStatus, Thresholds, format_duration};

pub(super) async fn list_subscribers(State(app): AppState, refresh: QueryResult<Refresh>) -> PageResult {
    let refresh = refresh?.0;
    let status = app.sendoff.admin().status().await?;
    let body = html! {
        div.toolbar { h1 { "Subscribers" } (refresh.render_clock("subscribers", status.at)) }
        (render_subscribers(&status.subscribers, app.access, "subscribers"))
        p.muted {
            "The backlog is the pending, retrying and held events. Pending events have had no attempt. Held events \
             wait behind a retrying or dead event of their key, or for their tenant's turn or limit. A paused subscriber \
             starts no event and loses none."
        }
    };
    Ok(Page::new(Section::Subscribers, "Subscribers", body).with_refresh(refresh))
}

fn lacks_worker(subscriber: &SubscriberStatus) -> bool {
    !subscriber.kind.is_hand_written() && subscriber.workers.is_empty()
}

fn is_behind(subscriber: &SubscriberStatus) -> bool {
    subscriber.lag_seconds > Thresholds::default().lag.as_secs_f64()
}

pub(super) fn is_unhealthy(subscriber: &SubscriberStatus) -> bool {
    let is_stalled = lacks_worker(subscriber) && subscriber.lag_events_max > 0;
    subscriber.dead + subscriber.retrying > 0 || subscriber.paused || is_behind(subscriber) || is_stalled
}

pub(super) fn render_conditions(it: &SubscriberStatus) -> Markup {
    html! {
        span.badges {
            @if it.dead > 0 { (render_badge("bad", "failing")) }
            @else if it.retrying > 0 { (render_badge("warn", "retrying")) }
            @if it.paused { (render_badge("warn", "paused")) }
            @if it.lag_unknown { (render_badge("bad", "lag unknown")) }
            @else if is_behind(it) { (render_badge("bad", "behind")) }
            @if lacks_worker(it) { (render_badge(if it.lag_events_max > 0 { "warn" } else { "idle" }, "no worker")) }
            @else if !is_unhealthy(it) { (render_badge("good", "ok")) }
            @for reason in &it.waiting_for { (render_badge("idle", &format!("waiting for {reason}"))) }
        }
    }
}

/// `page_link` is the page that shows the table.
pub(super) fn render_subscribers(subscribers: &[SubscriberStatus], access: Access, page_link: &str) -> Markup {
    if subscribers.is_empty() {
        return html! { p.card.empty { "A subscriber appears here when a worker first runs it." } };
    }
    let columns = [
        Column::Text("Subscriber"),
        Column::Text("State"),
        Column::Number("Backlog"),
        Column::Number("Pending"),
        Column::Number("Retrying"),
        Column::Number("Held"),
        Column::Number("Delayed"),
        Column::Number("Dead"),
        Column::Number("Lag"),
        Column::Number("Handled"),
        Column::Number(""),
    ];
    let rows = subscribers.iter().map(|it| {
        [
            render_name(it),
            render_conditions(it),
            html! { (format_capped_count(it.lag_events, it.pending_capped)) },
            html! { (format_capped_count(it.pending, it.pending_capped)) },
            render_row_count(it, FailureState::Retrying, it.retrying),
            render_row_count(it, FailureState::Held, it.held),
            render_row_count(it, FailureState::Delayed, it.delayed),
            render_row_count(it, FailureState::Dead, it.dead),
            html! { (format_duration(it.lag_seconds)) },
            html! { (format_count(it.processed)) },
            render_pause_button(it, access, page_link),
        ]
    });
    html! {
        (render_table(columns, rows))
        @if subscribers.iter().any(|it| it.pending_capped) {
            p.muted { "≥ marks a count that was capped to keep this page fast. There may be more." }
        }
    }
}

fn render_name(subscriber: &SubscriberStatus) -> Markup {
    html! {
        a.name href=(format_subscriber_link(&subscriber.id)) { bdi { (subscriber.id) } }
        @if subscriber.kind != ConsumerKind::Subscriber { " " (render_badge("idle", subscriber.kind.as_str())) }
        @for (name, value) in list_limits(&subscriber.limits) { small { (name) " " (value) } }
    }
}

fn render_row_count(subscriber: &SubscriberStatus, state: FailureState, row_count: u64) -> Markup {
    let link = Search::from_state(&subscriber.id, state).format_link("dead-letters");
    html! {
        @if row_count == 0 { span.muted { "0" } }
        @else { a.alarm[state == FailureState::Dead] href=(link) { (format_count(row_count)) } }
    }
}
