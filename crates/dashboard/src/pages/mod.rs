//! The routes. Each is one segment deep and every link is relative, so no page needs to know its prefix.

mod bus_actions;
mod bus_dead_letters;
mod cancel;
mod dead_letter;
mod dead_letter_actions;
mod dead_letters;
mod errors;
mod event;
mod events;
mod key;
mod overview;
mod remove;
mod reset;
mod search;
mod selection;
mod subscriber;
mod subscribers;

use crate::{
    access::Access,
    changes::{Changes, apply_form_once},
    sampler::Sampler,
    view::{Completion, Layout, Page, PageError, render_document},
};
use axum::{
    Form, Router,
    extract::{
        Query, Request, State,
        rejection::{FormRejection, QueryRejection},
    },
    http::header::CONTENT_TYPE,
    middleware::{from_fn_with_state, map_request_with_state},
    routing::{any, get, post},
};
use sendoff_runtime::Sendoff;
use std::sync::Arc;

pub(crate) struct App {
    pub sendoff: Sendoff,
    pub access: Access,
    pub sampler: Sampler,
}

type AppState = State<Arc<App>>;
/// A handler takes the rejection too, so that it becomes a page.
type QueryResult<T> = Result<Query<T>, QueryRejection>;
type FormResult<T> = Result<Form<T>, FormRejection>;
type PageResult = Result<Page, PageError>;
type ChangeResult = Result<Completion, PageError>;

pub(crate) fn build_router(app: App) -> Router {
    let serve_asset = |content_type: &'static str, text: &'static str| {
        get(move || async move { ([(CONTENT_TYPE, content_type)], text) })
    };
    let layout = Layout { access: app.access, has_bus: app.sendoff.bus().is_ok() };
    Router::new()
        .route("/", get(overview::show_overview))
        // Links use this name, because `Router::nest` does not route `/prefix/` here.
        .route("/overview", get(overview::show_overview))
        .route("/subscribers", get(subscribers::list_subscribers))
        .route("/subscriber", get(subscriber::show_subscriber))
        .route("/errors", get(errors::list_errors))
        .route("/dead-letters", get(dead_letters::list_dead_letters))
        .route("/dead-letter", get(dead_letter::show_dead_letter))
        .route("/bus-dead-letters", get(bus_dead_letters::list_dead_letters))
        .route("/bus-dead-letter", get(bus_dead_letters::show_dead_letter))
        .route("/events", get(events::list_events))
        .route("/event", get(event::show_event))
        .route("/key", get(key::show_key))
        .route("/style.css", serve_asset("text/css; charset=utf-8", include_str!("../view/style.css")))
        .route("/icon.svg", serve_asset("image/svg+xml", include_str!("../view/icon.svg")))
        .merge(build_change_routes(app.access))
        // Not a fallback: `Router::nest` panics on one if the prefix starts with a parameter.
        .route("/{*path}", any(async || PageError::Missing("the dashboard has no page at this address".into())))
        .method_not_allowed_fallback(async || PageError::MethodNotAllowed)
        .layer(from_fn_with_state(layout, render_document))
        .with_state(Arc::new(app))
}

/// Each change on POST, and its confirmation on GET.
fn build_change_routes(access: Access) -> Router<Arc<App>> {
    Router::new()
        .route("/pause", post(subscriber::pause_subscriber))
        .route("/resume", post(subscriber::resume_subscriber))
        .route("/reset", get(reset::confirm_reset).post(reset::reset_subscriber))
        .route("/remove", get(remove::confirm_removal).post(remove::remove_subscriber))
        .route("/replay", get(dead_letter_actions::confirm_replay).post(dead_letter_actions::replay_dead_letters))
        .route("/resolve", get(dead_letter_actions::confirm_resolve).post(dead_letter_actions::resolve_dead_letters))
        .route("/bus-replay", get(bus_actions::confirm_replay).post(bus_actions::replay_dead_letters))
        .route("/bus-resolve", get(bus_actions::confirm_resolve).post(bus_actions::resolve_dead_letters))
        .route("/cancel", get(cancel::confirm_cancellation).post(cancel::cancel_events))
        .route_layer(from_fn_with_state(Arc::<Changes>::default(), apply_form_once))
        .route_layer(map_request_with_state(access, require_write_access))
}

async fn require_write_access(State(access): State<Access>, request: Request) -> Result<Request, PageError> {
    access.can_change().then_some(request).ok_or(PageError::Forbidden("this dashboard is read-only"))
}

/// An empty field of a search form sets no condition.
fn get_non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
