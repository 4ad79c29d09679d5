//! One consumer, with pause and resume.

use super::{AppState, FormResult, PageResult, QueryResult, subscribers::render_subscribers};
use crate::{
    access::Access,
    view::{
        Page, PageError, Refresh, ReturnPath, Section, add_return_path, format_count, format_link, render_timestamp,
        run_with_timeout,
    },
};
use axum::{extract::State, response::Redirect};
use maud::{Markup, html};
use sendoff_core::OffsetDateTime;
use sendoff_runtime::{
    Error, Sendoff,
    admin::{ConfiguredLimits, SubscriberStatus},
};
use serde::Deserialize;

/// The id is a parameter, because as a path segment `..` or `a/b` would name another page.
#[derive(Deserialize)]
pub(super) struct SubscriberParameter {
    subscriber: String,
}

pub(super) fn format_subscriber_link(id: &str) -> String {
    format_link("subscriber", &[("subscriber", id)])
}

pub(super) async fn show_subscriber(
    State(app): AppState,
    query: QueryResult<SubscriberParameter>,
    refresh: QueryResult<Refresh>,
) -> PageResult {
    let (id, refresh) = (query?.0.subscriber, refresh?.0);
    let (it, at) = get_subscriber_status(&app.sendoff, &id).await?;
    let (page_link, limits) = (format_subscriber_link(&id), list_limits(&it.limits));
    let format_action_link = |action| format_link(action, &[("subscriber", &id)]);
    let body = html! {
        div.toolbar { h1 { bdi { (id) } } (refresh.render_clock(&page_link, at)) }
        (render_subscribers(std::slice::from_ref(&it), app.access, &page_link))
        section.card {
            dl.facts {
                dt { "Kind" } dd { (it.kind.as_str()) }
                dt { "Types" } dd { code { (it.types) } }
                dt { "Position" } dd { (format_count(it.position)) ", stored " (render_timestamp(it.updated_at)) }
                dt { "Held keys" } dd { (format_count(it.held_keys)) }
                dt { "Limits" }
                dd { @for (name, value) in &limits { div { (name) " " (value) } } @if limits.is_empty() { "none" } }
                dt { "Workers" }
                dd { @for worker in &it.workers { div { bdi { (worker) } } } @if it.workers.is_empty() { "none" } }
            }
        }
        div.actions {
            a.button href=(format_action_link("errors")) { "Errors by cause" }
            @if app.access.can_change() {
                a.button href=(format_action_link("reset")) { "Reset…" }
                a.button href=(format_action_link("remove")) { "Remove…" }
            }
        }
    };
    Ok(Page::new(Section::Subscribers, id, body).with_refresh(refresh))
}

/// The status of the consumer `id`, and the store's time.
pub(super) async fn get_subscriber_status(
    sendoff: &Sendoff,
    id: &str,
) -> Result<(SubscriberStatus, OffsetDateTime), Error> {
    let status = sendoff.admin().status().await?;
    let subscriber = status.subscribers.into_iter().find(|subscriber| subscriber.id == id);
    Ok((subscriber.ok_or_else(|| Error::UnknownSubscriber(id.to_owned()))?, status.at))
}

/// The name and the value of each limit that is set. The names are those of the "waiting for" badges.
pub(super) fn list_limits(limits: &ConfiguredLimits) -> Vec<(&'static str, String)> {
    let limits = [
        ("rate limit", limits.rate_limit.clone()),
        ("global concurrency", limits.global_concurrency.map(|count| count.to_string())),
        ("tenant rate limit", limits.tenant_rate_limit.clone()),
        ("tenant concurrency", limits.tenant_concurrency.map(|count| count.to_string())),
    ];
    limits.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// Pause or Resume. It is empty for a hand-written loop that is not paused, which no worker would stop.
pub(super) fn render_pause_button(subscriber: &SubscriberStatus, access: Access, return_path: &str) -> Markup {
    let (action, label) = if subscriber.paused { ("resume", "Resume") } else { ("pause", "Pause") };
    html! {
        @if access.can_change() && (subscriber.paused || !subscriber.kind.is_hand_written()) {
            form method="post" action=(add_return_path(action, return_path)) {
                input type="hidden" name="subscriber" value=(subscriber.id);
                button aria-label={ (label) " " (subscriber.id) } { (label) }
            }
        }
    }
}

pub(super) async fn pause_subscriber(
    State(app): AppState,
    return_path: ReturnPath,
    form: FormResult<SubscriberParameter>,
) -> Result<Redirect, PageError> {
    run_with_timeout(app.sendoff.admin().pause(&form?.subscriber)).await?;
    Ok(Redirect::to(&return_path.unwrap_or("subscribers")))
}

pub(super) async fn resume_subscriber(
    State(app): AppState,
    return_path: ReturnPath,
    form: FormResult<SubscriberParameter>,
) -> Result<Redirect, PageError> {
    run_with_timeout(app.sendoff.admin().resume(&form?.subscriber)).await?;
    Ok(Redirect::to(&return_path.unwrap_or("subscribers")))
}
