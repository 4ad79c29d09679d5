//! The message that confirms a change. It travels in a cookie, which the next page deletes, so it is shown once.
//!
//! The cookie has no `Path`, so a browser scopes it to the dashboard's prefix, whatever a proxy has stripped.

use super::truncate_chars;
use axum::{
    http::{HeaderMap, HeaderValue, header},
    response::{IntoResponse, Redirect, Response},
};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use maud::{Markup, Render, html};

const COOKIE_PREFIX: &str = "sendoff_notice=";
/// Keeps the cookie below the 4,096 bytes that browsers accept.
const MAX_CHARS: usize = 700;

pub(crate) struct Notice {
    pub is_warning: bool,
    pub text: String,
}

/// The response to a change: a redirect to `location`, which shows `notice`.
pub(crate) struct Completion {
    pub location: String,
    pub notice: Notice,
}

impl Notice {
    pub(super) const DELETE_COOKIE: HeaderValue = HeaderValue::from_static("sendoff_notice=; Max-Age=0");

    pub fn from_success(text: String) -> Self {
        Self { is_warning: false, text }
    }

    pub(super) fn from_cookie(headers: &HeaderMap) -> Option<Self> {
        let lines = headers.get_all(header::COOKIE).iter().filter_map(|line| str::from_utf8(line.as_bytes()).ok());
        let mut cookies = lines.flat_map(|line| line.split(';'));
        let (tone, encoded) = cookies.find_map(|cookie| cookie.trim().strip_prefix(COOKIE_PREFIX))?.split_once('.')?;
        let text = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()?;
        Some(Self { is_warning: tone == "warn", text })
    }

    fn get_tone(&self) -> &'static str {
        if self.is_warning { "warn" } else { "good" }
    }
}

impl Render for Notice {
    fn render(&self) -> Markup {
        html! { p.notice.(self.get_tone()) role="status" { (self.text) } }
    }
}

impl IntoResponse for Completion {
    fn into_response(self) -> Response {
        let encoded = BASE64_URL_SAFE_NO_PAD.encode(truncate_chars(&self.notice.text, MAX_CHARS));
        let tone = self.notice.get_tone();
        let cookie = format!("{COOKIE_PREFIX}{tone}.{encoded}; Max-Age=60; HttpOnly; SameSite=Strict");
        ([(header::SET_COOKIE, cookie)], Redirect::to(&self.location)).into_response()
    }
}
