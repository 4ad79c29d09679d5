//! Removes a consumer from the store, or a subscriber from the bus.

use super::{
    AppState, ChangeResult, PageResult, QueryResult,
    subscriber::{format_subscriber_link, get_subscriber_status},
};
use crate::view::{
    Completion, Notice, Page, Section, format_capped_count, format_count, format_link, render_confirmation,
    run_with_timeout,
};
use axum::extract::State;
use maud::html;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct RemovalQuery {
    subscriber: String,
    #[serde(default)]
    on_bus: bool,
}

pub(super) async fn confirm_removal(State(app): AppState, query: QueryResult<RemovalQuery>) -> PageResult {
    let mut query = query?.0;
    let (section, return_path, details) = if query.on_bus {
        // This name was typed.
        query.subscriber = query.subscriber.trim().to_owned();
        let details = html! {
            p {
                "The bus forgets it and " strong { "drops the events that it has not read" }
                ". Stop its replicas first."
            }
        };
        (Section::Bus, "bus-dead-letters".to_owned(), details)
    } else {
        let (subscriber, _) = get_subscriber_status(&app.sendoff, &query.subscriber).await?;
        let details = html! {
            dl.facts {
                dt { "Backlog" } dd { (format_capped_count(subscriber.lag_events, subscriber.pending_capped)) }
                dt { "Dead letters" } dd { (format_count(subscriber.dead)) }
                dt { "Workers" } dd { (subscriber.workers.len()) }
            }
            p {
                "Its progress and its dead letters are " strong { "deleted" } ". Running workers drop it, and one that \
                 starts later registers it anew. This cannot be undone."
            }
        };
        (Section::Subscribers, format_subscriber_link(&query.subscriber), details)
    };
    let button = html! { button #confirm .danger { "Remove" } };
    let body = html! {
        h1 { "Remove " bdi { (query.subscriber) } @if query.on_bus { " from the bus" } "?" }
        (render_confirmation(&format_link("remove", &query), &return_path, details, button))
    };
    Ok(Page::new(section, "Remove", body))
}

pub(super) async fn remove_subscriber(State(app): AppState, query: QueryResult<RemovalQuery>) -> ChangeResult {
    let (RemovalQuery { subscriber, on_bus }, admin) = (query?.0, app.sendoff.admin());
    let location = if on_bus {
        run_with_timeout(admin.remove_from_bus(&subscriber)).await?;
        "bus-dead-letters"
    } else {
        run_with_timeout(admin.remove(&subscriber)).await?;
        "subscribers"
    };
    Ok(Completion { location: location.to_owned(), notice: Notice::from_success(format!("Removed {subscriber}.")) })
}
