//! Cancels a delayed event, or those of a key.

use super::{AppState, ChangeResult, PageResult, QueryResult};
use crate::view::{
    Completion, Notice, Page, PageError, Section, format_event_link, format_key_link, format_link, format_quantity,
    render_confirmation, run_with_timeout,
};
use axum::extract::State;
use maud::html;
use sendoff_core::{CancelTarget, Cancellation, Envelope, OffsetDateTime, Uuid};
use sendoff_runtime::{Error, Sendoff};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct CancelQuery {
    event: Option<Uuid>,
    key: Option<String>,
}

impl CancelQuery {
    /// The target, and the link to its page.
    fn parse_target(&self) -> Result<(CancelTarget, String), PageError> {
        match (self.event, &self.key) {
            (Some(event_id), None) => Ok((CancelTarget::EventId(event_id), format_event_link(event_id))),
            (None, Some(key)) => Ok((CancelTarget::Key(key.clone()), format_key_link(key))),
            _ => Err(PageError::Input("the query must have either `event` or `key`".into())),
        }
    }
}

/// Whether to offer the cancellation. The store decides, by its own clock.
pub(super) fn is_cancellable(event: &Envelope) -> bool {
    event.is_delayed(OffsetDateTime::now_utc()) && event.get_tombstone().is_none()
}

pub(super) async fn confirm_cancellation(query: QueryResult<CancelQuery>) -> PageResult {
    let query = query?.0;
    let (target, return_path) = query.parse_target()?;
    let (title, field, value) = match target {
        CancelTarget::EventId(event_id) => ("Cancel this delayed event", "Event id", event_id.to_string()),
        CancelTarget::Key(key) => ("Cancel all of this key's delayed events", "Key", key),
    };
    let details = html! {
        dl.facts { dt { (field) } dd { code { (value) } } }
        p {
            "Each such event that is not due when you confirm is " strong { "never delivered" } " to any subscriber. This cannot be undone."
        }
    };
    let button = html! { button #confirm .danger { "Never deliver" } };
    let body = html! {
        h1 { (title) "?" }
        (render_confirmation(&format_link("cancel", &query), &return_path, details, button))
    };
    Ok(Page::new(Section::Events, title, body))
}

pub(super) async fn cancel_events(State(app): AppState, query: QueryResult<CancelQuery>) -> ChangeResult {
    let (target, location) = query?.parse_target()?;
    let cancellation = run_with_timeout(commit_cancellation(&app.sendoff, target)).await?;
    let Cancellation { cancelled_count, too_late_count } = cancellation;
    let mut text = format!("Cancelled {}.", format_quantity(cancelled_count, "event"));
    if too_late_count > 0 {
        text += &format!(" It was too late for {}, already due.", format_quantity(too_late_count, "event"));
    } else if cancelled_count == 0 {
        text = "No delayed event matches: it has no delay, is cancelled already, or is pruned.".to_owned();
    }
    Ok(Completion { location, notice: Notice { is_warning: cancelled_count == 0 || too_late_count > 0, text } })
}

async fn commit_cancellation(sendoff: &Sendoff, target: CancelTarget) -> Result<Cancellation, Error> {
    let mut unit = sendoff.begin().await?;
    let cancellation = sendoff.cancel_on_commit(&mut unit, target).await?;
    unit.commit().await?;
    Ok(cancellation)
}
