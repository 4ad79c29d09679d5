//! Replay and resolve of a bus's dead letters: a confirmation on GET, and the change on POST.

use super::{
    App, AppState, ChangeResult, FormResult, PageResult,
    bus_dead_letters::{BusSearch, render_dead_letters},
    dead_letter_actions::{ActionLabels, PREVIEW_SIZE},
};
use crate::view::{
    Completion, Notice, Page, ReturnPath, Section, format_count, format_quantity, render_confirmation, run_with_timeout,
};
use axum::extract::State;
use maud::{Markup, html};
use serde::Deserialize;

/// The dead letters that a form was rendered for.
#[derive(Deserialize)]
pub(super) struct BusSelection {
    /// Separated by spaces.
    ids: String,
}

impl BusSelection {
    fn list_ids(&self) -> Vec<String> {
        self.ids.split_whitespace().map(str::to_owned).collect()
    }
}

pub(super) async fn confirm_replay(State(app): AppState, search: BusSearch) -> PageResult {
    let labels = ActionLabels { page: "bus-replay", verb: "Replay", class: "primary" };
    confirm_action(&app, &search, labels, html! { "Each is delivered again, to its own subscriber alone." }).await
}

pub(super) async fn confirm_resolve(State(app): AppState, search: BusSearch) -> PageResult {
    let effect = html! { "Each is deleted and " strong { "never delivered" } ". The bus keeps no record of it." };
    confirm_action(&app, &search, ActionLabels { page: "bus-resolve", verb: "Resolve", class: "danger" }, effect).await
}

async fn confirm_action(app: &App, search: &BusSearch, labels: ActionLabels, effect: Markup) -> PageResult {
    let page = search.load_page(app, usize::MAX).await?;
    let ids: Vec<_> = page.dead_letters.iter().map(|dead_letter| dead_letter.id.as_str()).collect();
    let (preview, others) = page.dead_letters.split_at(ids.len().min(PREVIEW_SIZE));
    let title = format!("{} {}", labels.verb, format_quantity(ids.len() as u64, "dead letter"));
    let details = html! {
        @if search.location.entry.is_none() {
            (search.conditions.render_conditions(&search.format_list_link()))
            @if search.location.cursor.is_some() { p { "Those on earlier pages are not included." } }
        }
        input type="hidden" name="ids" value=(ids.join(" "));
        @if page.next_after.is_some() { p { "More may match than one form can hold; repeat it for the rest." } }
        @if !ids.is_empty() { p { (effect) } }
    };
    let button = html! { @if !ids.is_empty() { button #confirm .(labels.class) { (title) } } };
    let body = html! {
        h1 { @if ids.is_empty() { "No dead letter matches" } @else { (title) " on the bus?" } }
        (render_confirmation(labels.page, &search.format_list_link(), details, button))
        @if !preview.is_empty() { (render_dead_letters(preview, search, app.access)) }
        @if !others.is_empty() { p.muted { "And " (format_count(others.len() as u64)) " more." } }
    };
    Ok(Page::new(Section::Bus, labels.verb, body))
}

pub(super) async fn replay_dead_letters(
    State(app): AppState,
    return_path: ReturnPath,
    form: FormResult<BusSelection>,
) -> ChangeResult {
    let ids = form?.list_ids();
    let changed_count = run_with_timeout(app.sendoff.admin().replay_bus_dead_letters(&ids)).await?;
    let skip_causes = "already replayed or resolved, malformed, or of a removed subscriber";
    Ok(build_completion(return_path, "Replayed", changed_count, ids.len(), skip_causes))
}

pub(super) async fn resolve_dead_letters(
    State(app): AppState,
    return_path: ReturnPath,
    form: FormResult<BusSelection>,
) -> ChangeResult {
    let ids = form?.list_ids();
    let changed_count = run_with_timeout(app.sendoff.admin().resolve_bus_dead_letters(&ids)).await?;
    Ok(build_completion(return_path, "Resolved", changed_count, ids.len(), "already replayed or resolved"))
}

fn build_completion(
    return_path: ReturnPath,
    verb: &str,
    changed_count: u64,
    selected_count: usize,
    skip_causes: &str,
) -> Completion {
    let skipped_count = (selected_count as u64).saturating_sub(changed_count);
    let mut text = format!("{verb} {}.", format_quantity(changed_count, "dead letter"));
    if skipped_count > 0 {
        text += &format!(" Skipped {}: {skip_causes}.", format_count(skipped_count));
    }
    Completion {
        location: return_path.unwrap_or("bus-dead-letters"),
        notice: Notice { is_warning: skipped_count > 0, text },
    }
}
