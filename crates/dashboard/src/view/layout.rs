//! The document around every page.

use super::{Notice, PageError, ReturnPath, format_link, render_badge, render_timestamp, run_with_timeout};
use crate::access::Access;
use axum::{
    extract::{OriginalUri, Request, State},
    http::{StatusCode, header},
    middleware::Next,
    response::{Html, IntoResponse, Response},
};
use maud::{DOCTYPE, Markup, html};
use sendoff_core::OffsetDateTime;
use serde::Deserialize;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Section {
    Overview,
    Subscribers,
    Errors,
    DeadLetters,
    Bus,
    Events,
}

const SECTIONS: [(Section, &str, &str); 6] = [
    (Section::Overview, "overview", "Overview"),
    (Section::Subscribers, "subscribers", "Subscribers"),
    (Section::Errors, "errors", "Errors"),
    (Section::DeadLetters, "dead-letters", "Dead letters"),
    (Section::Bus, "bus-dead-letters", "Bus"),
    (Section::Events, "events", "Events"),
];

/// A page's own content. [`render_document`] adds the rest.
#[derive(Clone)]
pub(crate) struct Page {
    pub(super) status: StatusCode,
    /// `None` for an error page, which gets a link back.
    pub(super) section: Option<Section>,
    pub(super) title: String,
    pub(super) body: Markup,
    pub(super) is_refreshing: bool,
}

impl Page {
    pub fn new(section: Section, title: impl Into<String>, body: Markup) -> Self {
        Self { status: StatusCode::OK, section: Some(section), title: title.into(), body, is_refreshing: false }
    }

    pub fn with_refresh(self, refresh: Refresh) -> Self {
        Self { is_refreshing: !refresh.frozen, ..self }
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        response.extensions_mut().insert(self);
        response
    }
}

/// The query of a page that reloads every 10 s.
#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Refresh {
    #[serde(default)]
    frozen: bool,
}

impl Refresh {
    /// The time of the page at `link`, and the link that stops or resumes reloading.
    pub fn render_clock(self, link: &str, at: OffsetDateTime) -> Markup {
        html! {
            p.clock {
                (render_timestamp(at)) br;
                @if self.frozen {
                    a href=(link) { "Refresh every 10 s" }
                } @else {
                    a href=(format_link(link, &[("frozen", true)])) { "Stop refreshing" }
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub access: Access,
    pub has_bus: bool,
}

impl Layout {
    fn render_navigation(self, current: Option<Section>) -> Markup {
        html! {
            nav aria-label="Sections" {
                span.brand {
                    img src="icon.svg" alt="" width="22" height="22"; "sendoff"
                    @if !self.access.can_change() { (render_badge("idle", "read-only")) }
                }
                @for (section, href, name) in SECTIONS {
                    @if section != Section::Bus || self.has_bus {
                        a href=(href) aria-current=[(current == Some(section)).then_some("page")] { (name) }
                    }
                }
            }
        }
    }
}

/// Turns the [`Page`] that a handler returned into a document.
pub(crate) async fn render_document(
    State(layout): State<Layout>,
    OriginalUri(original_uri): OriginalUri,
    request: Request,
    next: Next,
) -> Response {
    let base = get_base_href(original_uri.path(), request.uri().path());
    let return_path = ReturnPath::from_uri(request.uri()).unwrap_or("overview");
    let is_read = request.method().is_safe();
    // Under another base, the deletion would have another default path than the cookie.
    let notice = Notice::from_cookie(request.headers()).filter(|_| is_read && base.is_none());
    let mut response = if is_read {
        run_with_timeout(async { Ok::<_, PageError>(next.run(request).await) }).await.into_response()
    } else {
        // A bulk change may take longer, so each of its steps has the timeout.
        next.run(request).await
    };
    let Some(page) = response.extensions_mut().remove::<Page>() else { return response };
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if let Some(base) = base { base href=(base); }
                @if page.is_refreshing && is_read { meta http-equiv="refresh" content="10"; }
                title { (page.title) " · sendoff" }
                link rel="stylesheet" href="style.css";
                link rel="icon" href="icon.svg";
            }
            body {
                header.top { (layout.render_navigation(page.section)) }
                main {
                    @if let Some(notice) = &notice { (notice) }
                    (page.body)
                    @if page.section.is_none() { p { a.button #back href=(return_path) { "Go back" } } }
                }
            }
        }
    };
    let cookie = notice.map(|_| [(header::SET_COOKIE, Notice::DELETE_COOKIE)]);
    (page.status, cookie, Html(document.into_string())).into_response()
}

/// The `<base>` that makes relative links resolve below the prefix, if they would not. `path` has no prefix.
fn get_base_href(original_path: &str, path: &str) -> Option<String> {
    if path == "/" {
        // At `/prefix`, with no slash, a browser would look for `style.css` beside the prefix.
        let last_segment = original_path.rsplit('/').next().filter(|segment| !segment.is_empty())?;
        return Some(format!("./{last_segment}/"));
    }
    let depth = path.matches('/').count().saturating_sub(1);
    (depth > 0).then(|| "../".repeat(depth))
}
