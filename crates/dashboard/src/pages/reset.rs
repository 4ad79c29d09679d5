//! Moves a consumer in the log: a form for the target, a confirmation, and the change.

use super::{AppState, ChangeResult, PageResult, QueryResult, subscriber::format_subscriber_link};
use crate::view::{
    Completion, Notice, Page, PageError, Section, format_count, format_link, format_quantity, render_confirmation,
    render_search_field, run_with_timeout,
};
use axum::extract::State;
use maud::{Markup, html};
use sendoff_core::{
    Anchor, Position, SubscriberId,
    consumers::{ResetPlan, ResetTo},
};
use sendoff_runtime::{Error, Sendoff};
use serde::{Deserialize, Serialize};
use std::cmp::Ordering;

#[derive(Serialize, Deserialize)]
pub(super) struct ResetQuery {
    subscriber: String,
    #[serde(default)]
    to: String,
}

/// What the preview showed. After a restore, its position would be another event's.
#[derive(Serialize, Deserialize)]
pub(super) struct ResetConfirmation {
    subscriber: String,
    to: String,
    position: Position,
    history_id: i64,
    /// The preview did not move back. A subscriber that runs may pass the position before the confirmation.
    #[serde(default)]
    is_forward: bool,
}

pub(super) async fn confirm_reset(State(app): AppState, query: QueryResult<ResetQuery>) -> PageResult {
    let query = query?.0;
    let return_path = format_subscriber_link(&query.subscriber);
    let header = html! {
        h1 { "Reset " bdi { (query.subscriber) } }
        form.card.search action="reset" {
            input type="hidden" name="subscriber" value=(query.subscriber);
            (render_search_field("To: beginning, now, a position, or a time", "to", &query.to, "2030-01-31T09:00:00Z"))
            button { "Preview" }
        }
    };
    if query.to.trim().is_empty() {
        let body = html! { (header) p { a.button href=(return_path) { "Cancel" } } };
        return Ok(Page::new(Section::Subscribers, "Reset", body));
    }
    let (plan, confirmation) = match load_plan(&app.sendoff, query).await {
        Ok(loaded) => loaded,
        Err(error) => return Ok(PageError::from(error).into_page_below(Section::Subscribers, header)),
    };
    let button = html! { button #confirm .danger { "Reset" } };
    let body = html! { (header) (render_confirmation(&format_link("reset", &confirmation), &return_path, render_preview(&plan), button)) };
    Ok(Page::new(Section::Subscribers, "Reset", body))
}

async fn load_plan(sendoff: &Sendoff, query: ResetQuery) -> Result<(ResetPlan, ResetConfirmation), Error> {
    let ResetQuery { subscriber, to } = query;
    let target = to.trim().parse()?;
    let plan = ResetPlan::load(&**sendoff.store()?, &SubscriberId::new(&subscriber)?, target).await?;
    let Anchor { position, history_id } = sendoff.admin().renew_anchor(Anchor::default()).await?;
    // So that it does not skip what is published after the preview.
    let to = if target == ResetTo::Now { plan.position.to_string() } else { to };
    let is_forward = plan.position >= plan.consumer.position();
    Ok((plan, ResetConfirmation { subscriber, to, position, history_id, is_forward }))
}

fn render_preview(plan: &ResetPlan) -> Markup {
    let current_position = plan.consumer.position();
    let distance = format_quantity(plan.position.abs_diff(current_position), "position");
    html! {
        dl.facts {
            dt { "From position" } dd { (format_count(current_position)) }
            dt { "To position" } dd { (format_count(plan.position)) }
        }
        p {
            @match plan.position.cmp(&current_position) {
                Ordering::Less => { "It moves back " (distance) ", and " strong { "gets those events again" } ". " }
                Ordering::Greater => { "It moves forward " (distance) ", and " strong { "skips those events" } ". " }
                Ordering::Equal => { "It is at that position now. " }
            }
            @if !plan.consumer.kind.is_hand_written() {
                "Its retries and dead letters after the new position are deleted."
            }
        }
    }
}

pub(super) async fn reset_subscriber(State(app): AppState, query: QueryResult<ResetConfirmation>) -> ChangeResult {
    let ResetConfirmation { subscriber, to, position, history_id, is_forward } = query?.0;
    run_with_timeout(app.sendoff.admin().renew_anchor(Anchor { position, history_id })).await?;
    let (location, target) = (format_subscriber_link(&subscriber), to.trim().parse()?);
    let load = async { ResetPlan::load(&**app.sendoff.store()?, &SubscriberId::new(&subscriber)?, target).await };
    let plan = run_with_timeout(load).await?;
    if is_forward && plan.position < plan.consumer.position() {
        let text = format!(
            "Nothing changed: {subscriber} has passed position {} since the preview.",
            format_count(plan.position)
        );
        return Ok(Completion { location, notice: Notice { is_warning: true, text } });
    }
    let report = run_with_timeout(app.sendoff.admin().reset(&subscriber, target)).await?;
    let warnings = report.list_warnings();
    let mut text = format!("{subscriber} continues after position {}.", format_count(report.position));
    text.extend(warnings.iter().map(|warning| format!(" Warning: {warning}.")));
    let notice = Notice { is_warning: !warnings.is_empty(), text };
    Ok(Completion { location, notice })
}
