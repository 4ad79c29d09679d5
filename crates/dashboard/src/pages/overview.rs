//! What is stuck, and why.

use super::{
    App, AppState, PageResult, QueryResult,
    errors::{render_group_link, render_replay_button},
    search::Search,
    subscriber::{format_subscriber_link, render_pause_button},
    subscribers::{is_unhealthy, render_conditions, render_subscribers},
};
use crate::{
    access::Access,
    error_cache::{ErrorReport, ErrorSnapshot, FAILING_STATES},
    sampler::Sample,
    view::{
        Column, Line, Page, Refresh, Section, add_return_path, format_capped_count, format_count, format_quantity,
        render_age, render_excerpt, render_plot, render_table,
    },
};
use axum::extract::State;
use maud::{Markup, html};
use sendoff_core::{Failure, FailureFilter, FailureState, OffsetDateTime};
use sendoff_runtime::{
    Error,
    admin::{Status, SubscriberStatus, Thresholds, format_duration},
};
use std::cmp::Reverse;

const MAX_SUBSCRIBER_CARDS: usize = 8;
const MAX_CAUSES_PER_CARD: usize = 3;

pub(super) async fn show_overview(State(app): AppState, refresh: QueryResult<Refresh>) -> PageResult {
    app.sampler.start();
    let refresh = refresh?.0;
    let status = app.sendoff.admin().status().await?;
    let mut unhealthy: Vec<_> = status.subscribers.iter().filter(|it| is_unhealthy(it)).collect();
    unhealthy.sort_by_key(|it| Reverse((it.dead, it.lag_events_max)));
    let shown = &unhealthy[..unhealthy.len().min(MAX_SUBSCRIBER_CARDS)];
    let report = app.sampler.error_cache.load_report(&app.sendoff, &status).await?;
    let latest_rows = load_latest_rows(&app, report.as_ref(), shown).await?;

    let body = html! {
        (render_summary(&status, unhealthy.len(), refresh))
        @for subscriber in shown {
            article.card.unhealthy {
                (render_card_header(subscriber, app.access))
                @if let Some(report) = &report {
                    (render_causes(&subscriber.id, &report.snapshot, app.access, status.at))
                } @else if subscriber.dead + subscriber.retrying > 0 {
                    p.muted { "Its errors are being grouped, and appear at the next refresh." }
                }
                @if let Some(row) = latest_rows.iter().find(|row| row.subscriber.as_str() == subscriber.id) {
                    (render_latest_error(row, app.access, status.at))
                }
            }
        }
        @if unhealthy.len() > shown.len() {
            p.muted { "And " (unhealthy.len() - shown.len()) " more, in the table below." }
        }
        (render_totals(&status))
        (render_plots(&app.sampler.get_history()))
        (render_subscribers(&status.subscribers, app.access, "overview"))
    };
    Ok(Page::new(Section::Overview, "Overview", body).with_refresh(refresh))
}

/// The row that failed last for each of `subscribers`, unless it has stopped failing since `report` was cached.
async fn load_latest_rows(
    app: &App,
    report: Option<&ErrorReport>,
    subscribers: &[&SubscriberStatus],
) -> Result<Vec<Failure>, Error> {
    let ids: Vec<_> = subscribers.iter().filter_map(|it| report?.find_latest_group(&it.id)?.latest_id).collect();
    let limit = ids.len();
    let filter = FailureFilter { states: FAILING_STATES.to_vec(), ids: Some(ids), ..FailureFilter::default() };
    app.sendoff.dlq().get_failed_events(&filter, limit).await
}

fn render_summary(status: &Status, unhealthy_count: usize, refresh: Refresh) -> Markup {
    let problems = status.problems(&Thresholds::default());
    let (tone, headline, detail) = match () {
        () if !problems.is_empty() => ("bad", "Needs attention", None),
        () if unhealthy_count > 0 => ("warn", "Worth watching", Some("No dead letters, but some events are waiting.")),
        () if status.subscribers.is_empty() => ("idle", "No subscribers yet", Some("Events wait in the outbox.")),
        () => ("good", "All clear", Some("No dead letters, no retries, and no subscriber is far behind.")),
    };
    html! {
        section #summary .(tone) {
            div {
                h1 { (headline) }
                @if let Some(detail) = detail { p { (detail) } }
                ul { @for problem in &problems { li { (problem) } } }
            }
            (refresh.render_clock("overview", status.at))
        }
    }
}

/// The parts of the backlog of `subscribers` that are not 0, such as `5 pending`.
fn list_backlog_parts(subscribers: &[SubscriberStatus]) -> Vec<String> {
    let sum = |get_count: fn(&SubscriberStatus) -> u64| subscribers.iter().map(get_count).sum::<u64>();
    let parts = [
        (sum(|it| it.pending), subscribers.iter().any(|it| it.pending_capped), "pending"),
        (sum(|it| it.retrying), false, "retrying"),
        (sum(|it| it.held), false, "held"),
    ];
    let non_zero_parts = parts.into_iter().filter(|&(count, is_capped, _)| count > 0 || is_capped);
    non_zero_parts.map(|(count, is_capped, name)| format!("{} {name}", format_capped_count(count, is_capped))).collect()
}

fn render_card_header(it: &SubscriberStatus, access: Access) -> Markup {
    let (state, label) = match it.dead {
        0 => (FailureState::Retrying, "Show retries"),
        _ => (FailureState::Dead, "Show dead letters"),
    };
    let mut figures = Vec::from_iter((it.dead > 0).then(|| format!("{} dead", format_count(it.dead))));
    figures.extend(list_backlog_parts(std::slice::from_ref(it)));
    figures.extend((it.lag_seconds > 0.0).then(|| format!("lag {}", format_duration(it.lag_seconds))));
    html! {
        header {
            h2 { a href=(format_subscriber_link(&it.id)) { bdi { (it.id) } } }
            (render_conditions(it))
            span.muted { (figures.join(" · ")) }
            div.actions {
                @if it.paused { (render_pause_button(it, access, "overview")) }
                @if it.dead + it.retrying > 0 {
                    a.button href=(Search::from_state(&it.id, state).format_link("dead-letters")) { (label) }
                }
            }
        }
    }
}

fn render_causes(subscriber: &str, snapshot: &ErrorSnapshot, access: Access, now: OffsetDateTime) -> Markup {
    let groups: Vec<_> = snapshot.groups.iter().filter(|(_, group)| group.subscriber == subscriber).collect();
    let columns = [Column::LongText("Cause"), Column::Number("Count"), Column::Number("Last"), Column::Number("")];
    let rows = groups.iter().take(MAX_CAUSES_PER_CARD).map(|(state, group)| {
        let search = Search::from_state(subscriber, *state);
        [
            render_excerpt(Some(&group.excerpt), access),
            render_group_link(group, &search, access, &format!("{} {}", format_count(group.count), state.as_str())),
            group.last_failed_at.map_or_default(|at| render_age(at, now)),
            render_replay_button(group, &search, access, "overview"),
        ]
    });
    let smaller_groups = groups.get(MAX_CAUSES_PER_CARD..).unwrap_or_default();
    html! {
        @if !groups.is_empty() { (render_table(columns, rows)) }
        @for state in FAILING_STATES {
            @let group_count = smaller_groups.iter().filter(|(group_state, _)| *group_state == state).count();
            @if group_count > 0 {
                p {
                    a href=(Search::from_state(subscriber, state).format_link("errors")) {
                        (format_quantity(group_count as u64, "more cause")) " of " (state.as_str()) " events"
                    }
                }
            }
        }
        @if !groups.is_empty() && snapshot.taken_at < now {
            p.muted { "Grouped " (render_age(snapshot.taken_at, now)) "." }
        }
    }
}

fn render_latest_error(row: &Failure, access: Access, now: OffsetDateTime) -> Markup {
    html! {
        p.latest {
            a href=(add_return_path(&Search::from_row(row).format_link("dead-letter"), "overview")) { "Latest error" }
            span.muted {
                ", on " code { (row.entry.event.event_type()) }
                @if let Some(at) = row.last_failed_at { ", " (render_age(at, now)) }
                ": "
            }
            (render_excerpt(row.error.as_deref(), access))
        }
    }
}

fn render_totals(status: &Status) -> Markup {
    let subscribers = &status.subscribers;
    let is_capped = subscribers.iter().any(|it| it.pending_capped);
    let backlog = format_capped_count(subscribers.iter().map(|it| it.lag_events).sum(), is_capped);
    let lag = format_duration(subscribers.iter().map(|it| it.lag_seconds).fold(0.0, f64::max));
    let dead_count = subscribers.iter().map(|it| it.dead).sum();
    let tiles = [
        ("Backlog", backlog, list_backlog_parts(subscribers).join(" · "), false),
        ("Longest lag", lag, "since the oldest in the backlog was due".to_owned(), false),
        ("Dead letters", format_count(dead_count), "not part of the backlog".to_owned(), dead_count > 0),
        ("Published", format_count(status.outbox.head), format!("{} kept", format_count(status.outbox.events)), false),
    ];
    html! {
        section.tiles {
            @for (name, figure, note, is_alarming) in tiles {
                div.card { h2 { (name) } strong.alarm[is_alarming] { (figure) } span.muted { (note) } }
            }
        }
    }
}

fn render_plots(history: &[(f64, Sample)]) -> Markup {
    let build_line = |name, class, get_value: fn(&Sample) -> Option<f64>| Line {
        name,
        class,
        points: history.iter().map(|(age, sample)| (*age, get_value(sample))).collect(),
    };
    let is_capped = history.iter().any(|(_, sample)| sample.is_capped);
    let backlog = [build_line("backlog", "first", |it| it.backlog), build_line("dead", "alarm", |it| it.dead)];
    let throughput = [
        build_line("handled", "second", |it| it.handled_per_second),
        build_line("published", "first", |it| it.published_per_second),
    ];
    html! {
        section.plots {
            (render_plot("Backlog", if is_capped { "at least; counts were capped" } else { "deliveries" }, &backlog))
            (render_plot("Throughput", "per second", &throughput))
        }
    }
}
