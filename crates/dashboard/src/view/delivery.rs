//! States and errors. Every error text reaches a page through this file, which hides it if `access` says so.

use super::{render_badge, render_timestamp};
use crate::access::Access;
use maud::{Markup, html};
use sendoff_core::{Failure, OffsetDateTime, Resolution, extract_cause};
use sendoff_runtime::admin::{Delivery, DeliveryState};

/// `state` is the name of a delivery's state, or an outcome in the trail.
pub(crate) fn render_state_badge(state: &str) -> Markup {
    let tone = match state {
        "dead" | "failed" => "bad",
        "retrying" | "held" | "deferred" => "warn",
        "done" | "handled" => "good",
        _ => "idle",
    };
    render_badge(tone, state)
}

pub(crate) fn render_state(delivery: &Delivery) -> Markup {
    match delivery.state {
        DeliveryState::Resolved(resolution) => {
            render_resolution(resolution, delivery.resolved_by.as_deref(), delivery.resolved_at)
        }
        DeliveryState::Skipped(reason) => html! { (render_badge("idle", "skipped")) small { (reason) } },
        state => render_state_badge(state.as_str()),
    }
}

pub(crate) fn render_row_state(row: &Failure) -> Markup {
    match (row.entry.event.get_tombstone(), row.get_resolution()) {
        (Some(tombstone), _) => render_state_badge(tombstone.as_str()),
        (None, Some(resolution)) => render_resolution(resolution, row.resolved_by.as_deref(), row.resolved_at),
        (None, None) => render_state_badge(row.state.as_str()),
    }
}

fn render_resolution(resolution: Resolution, by: Option<&str>, at: Option<OffsetDateTime>) -> Markup {
    let is_discarded = !resolution.is_delivered();
    html! {
        (render_badge(if is_discarded { "idle" } else { "good" }, &resolution.to_string()))
        small {
            @if let Some(by) = by.filter(|_| is_discarded) { "by " bdi { (by) } ", " }
            @if let Some(at) = at { (render_timestamp(at)) }
        }
    }
}

/// The cause in `error`, on one line.
pub(crate) fn render_excerpt(error: Option<&str>, access: Access) -> Markup {
    match error {
        None => Markup::default(),
        Some(_) if !access.can_read_payloads() => html! { span.muted { "hidden" } },
        Some(error) => html! { code { (extract_cause(error)) } },
    }
}

/// All of `error`.
pub(crate) fn render_error(error: &str, access: Access) -> Markup {
    html! { @if access.can_read_payloads() { pre #error .error { (error) } } }
}
