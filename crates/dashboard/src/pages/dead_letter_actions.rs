//! Replay and resolve of the store's dead letters: a confirmation on GET, and the change on POST.

use super::{
    App, AppState, ChangeResult, PageResult, QueryResult,
    dead_letters::render_rows,
    get_non_empty,
    search::Search,
    selection::{ActionCounts, DeadLetterAction, MAX_IDS, Selection, get_unix_micros},
};
use crate::view::{
    Completion, Notice, Page, PageError, ReturnPath, Section, format_count, format_quantity, render_confirmation,
};
use axum::extract::{RawForm, State, rejection::RawFormRejection};
use maud::{Markup, html};
use sendoff_core::{FailureFilter, FailureState};
use serde::{Deserialize, de::DeserializeOwned};

pub(super) const PREVIEW_SIZE: usize = 5;

type RawFormResult = Result<RawForm, RawFormRejection>;

#[derive(Deserialize)]
struct Resolver {
    #[serde(default)]
    by: String,
}

/// The page of a confirmation, and its button's verb and class.
pub(super) struct ActionLabels {
    pub page: &'static str,
    pub verb: &'static str,
    pub class: &'static str,
}

pub(super) async fn confirm_replay(
    State(app): AppState,
    search: QueryResult<Search>,
    return_path: ReturnPath,
) -> PageResult {
    let effect =
        html! { p { "Each is delivered again with a fresh budget of attempts. Events held behind it follow." } };
    let labels = ActionLabels { page: "replay", verb: "Replay", class: "primary" };
    confirm_action(&app, &search?.0, return_path, labels, effect).await
}

pub(super) async fn confirm_resolve(
    State(app): AppState,
    search: QueryResult<Search>,
    return_path: ReturnPath,
) -> PageResult {
    let effect = html! {
        p {
            "Each is discarded and " strong { "never delivered" } ". Events held behind it are released. This cannot \
             be undone."
        }
        label { "Your name, for the record" input name="by" maxlength="100" placeholder="dashboard"; }
    };
    let labels = ActionLabels { page: "resolve", verb: "Resolve", class: "danger" };
    confirm_action(&app, &search?.0, return_path, labels, effect).await
}

async fn confirm_action(
    app: &App,
    search: &Search,
    return_path: ReturnPath,
    labels: ActionLabels,
    effect: Markup,
) -> PageResult {
    let seen = get_unix_micros();
    let filter =
        FailureFilter { states: vec![FailureState::Dead], is_delivered: None, ..search.to_filter(app.access)? };
    let matching_ids = match search.list_ids_of_cause(app, &filter).await? {
        Some(ids) => ids,
        None => app.sendoff.admin().list_failure_ids(&filter, MAX_IDS + 1).await?,
    };
    let (selection, selected_count) = Selection::load(&app.sendoff, &matching_ids, seen).await?;
    let ids = &matching_ids[..selected_count];
    let preview_ids = ids.iter().copied().take(PREVIEW_SIZE).collect();
    let preview_filter = FailureFilter { ids: Some(preview_ids), ..FailureFilter::default() };
    let preview = app.sendoff.dlq().get_failed_events(&preview_filter, PREVIEW_SIZE).await?;

    let return_path = return_path.unwrap_or(format_list_link(search));
    let title = format!("{} {}", labels.verb, format_quantity(ids.len() as u64, "dead letter"));
    let details = html! {
        (search.render_conditions(&return_path))
        (selection)
        @if ids.len() < matching_ids.len() { p { "More match than one form can hold; repeat it for the rest." } }
        @if !ids.is_empty() { (effect) }
    };
    let button = html! { @if !ids.is_empty() { button #confirm .(labels.class) { (title) } } };
    let body = html! {
        h1 { @if ids.is_empty() { "No dead letter matches" } @else { (title) "?" } }
        (render_confirmation(&search.format_link(labels.page), &return_path, details, button))
        @if !preview.is_empty() { (render_rows(&preview, app.access, &return_path)) }
        @if ids.len() > PREVIEW_SIZE { p.muted { "And " (format_count((ids.len() - PREVIEW_SIZE) as u64)) " more." } }
    };
    Ok(Page::new(Section::DeadLetters, labels.verb, body))
}

pub(super) async fn replay_dead_letters(
    State(app): AppState,
    search: QueryResult<Search>,
    return_path: ReturnPath,
    form: RawFormResult,
) -> ChangeResult {
    apply_form(&app, &search?.0, return_path, &form, DeadLetterAction::Replay).await
}

pub(super) async fn resolve_dead_letters(
    State(app): AppState,
    search: QueryResult<Search>,
    return_path: ReturnPath,
    form: RawFormResult,
) -> ChangeResult {
    let resolver: Resolver = parse_form(&form)?;
    let by = get_non_empty(resolver.by.trim()).unwrap_or("dashboard").to_owned();
    apply_form(&app, &search?.0, return_path, &form, DeadLetterAction::Resolve { by }).await
}

async fn apply_form(
    app: &App,
    search: &Search,
    return_path: ReturnPath,
    form: &RawFormResult,
    action: DeadLetterAction,
) -> ChangeResult {
    // The ids are those of the search's cause, and a row whose error has changed since has failed again.
    let filter = search.to_filter(app.access)?;
    let counts = parse_form::<Selection>(form)?.apply_action(&app.sendoff, &filter, &action).await?;
    Ok(Completion {
        location: return_path.unwrap_or(format_list_link(search)),
        notice: describe_outcome(&action, counts),
    })
}

/// One form is parsed into two types, because `serde(flatten)` cannot read its numbers.
fn parse_form<T: DeserializeOwned>(form: &RawFormResult) -> Result<T, PageError> {
    let RawForm(bytes) = form.as_ref().map_err(|rejection| PageError::Input(rejection.body_text()))?;
    serde_urlencoded::from_bytes(bytes).map_err(|error| PageError::Input(format!("the form is invalid: {error}")))
}

/// The list that has the dead letters of `search`.
pub(super) fn format_list_link(search: &Search) -> String {
    Search { id: None, event: None, after: None, state: String::new(), ..search.clone() }.format_link("dead-letters")
}

fn describe_outcome(action: &DeadLetterAction, counts: ActionCounts) -> Notice {
    let ActionCounts { selected_count, changed_count, discarded_count } = counts;
    let other_count = selected_count.saturating_sub(changed_count + discarded_count);
    let verb = if matches!(action, DeadLetterAction::Replay) { "Replayed" } else { "Resolved" };
    let format_dead_letters = |count| format_quantity(count, "dead letter");
    let mut sentences = Vec::new();
    if changed_count > 0 || selected_count == 0 {
        sentences.push(format!("{verb} {}.", format_dead_letters(changed_count)));
    }
    if discarded_count > 0 {
        sentences.push(format!("{} had already been discarded.", format_dead_letters(discarded_count)));
    }
    if other_count > 0 {
        sentences.push(format!(
            "Skipped {} that had since been replayed, failed again or been removed.",
            format_dead_letters(other_count)
        ));
    }
    Notice { is_warning: changed_count < selected_count, text: sentences.join(" ") }
}
