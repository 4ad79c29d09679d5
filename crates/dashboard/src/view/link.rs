//! Relative links, and the `back` parameter that returns a visitor to the page where an action started.

use axum::{
    extract::FromRequestParts,
    http::{Uri, request::Parts},
};
use sendoff_core::Uuid;
use serde::{Deserialize, Serialize};
use std::convert::Infallible;

/// Appends `query` to `link`, which may have a query already.
pub(crate) fn format_link(link: &str, query: &impl Serialize) -> String {
    let query = serde_urlencoded::to_string(query).expect("a query is a flat list of text and numbers");
    match () {
        () if query.is_empty() => link.to_owned(),
        () if link.contains('?') => format!("{link}&{query}"),
        () => format!("{link}?{query}"),
    }
}

pub(crate) fn format_event_link(event_id: Uuid) -> String {
    format_link("event", &[("id", event_id)])
}

pub(crate) fn format_key_link(key: &str) -> String {
    format_link("key", &[("key", key)])
}

pub(crate) fn add_return_path(link: &str, return_path: &str) -> String {
    format_link(link, &[("back", return_path)])
}

/// A request's `back` parameter, if it is a page's name with an optional query.
///
/// The query is encoded again, so the value is safe in a `Location` header and cannot leave the dashboard.
pub(crate) struct ReturnPath(Option<String>);

#[derive(Deserialize)]
struct ReturnQuery {
    back: String,
}

impl ReturnPath {
    pub fn from_uri(uri: &Uri) -> Self {
        let parse = || {
            let ReturnQuery { back } = serde_urlencoded::from_str(uri.query()?).ok()?;
            let (page, query) = back.split_once('?').unwrap_or((&back, ""));
            let is_page_name = !page.is_empty() && page.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'-'));
            let pairs: Vec<(String, String)> = serde_urlencoded::from_str(query).ok()?;
            is_page_name.then(|| format_link(page, &pairs))
        };
        Self(parse())
    }

    pub fn unwrap_or(self, default: impl Into<String>) -> String {
        self.0.unwrap_or_else(|| default.into())
    }
}

impl<S: Sync> FromRequestParts<S> for ReturnPath {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::from_uri(&parts.uri))
    }
}
