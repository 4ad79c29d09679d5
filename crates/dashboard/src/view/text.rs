//! Numbers, times and badges.

use maud::{Markup, html};
use sendoff_core::OffsetDateTime;
use sendoff_runtime::admin::format_duration;

/// `1,234,567`.
pub(crate) fn format_count(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", format_count(count / 1000), count % 1000),
    }
}

/// `1 event`, or `2,000 events`.
pub(crate) fn format_quantity(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", format_count(count), if count == 1 { "" } else { "s" })
}

pub(crate) fn format_capped_count(count: u64, is_capped: bool) -> String {
    format!("{}{}", if is_capped { "≥ " } else { "" }, format_count(count))
}

fn format_utc(at: OffsetDateTime) -> String {
    format!("{} {:02}:{:02}:{:02} UTC", at.date(), at.hour(), at.minute(), at.second())
}

/// `at` must be in UTC, as every store's times are.
pub(crate) fn render_timestamp(at: OffsetDateTime) -> Markup {
    html! { span.time title=(at) { (format_utc(at)) } }
}

pub(crate) fn render_age(at: OffsetDateTime, now: OffsetDateTime) -> Markup {
    let seconds = (now - at).as_seconds_f64();
    html! {
        span.time title=(format_utc(at)) {
            @if seconds < 1.0 { "just now" } @else { (format_duration(seconds)) " ago" }
        }
    }
}

pub(crate) fn truncate_chars(text: &str, max_chars: usize) -> String {
    text.char_indices().nth(max_chars).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

pub(crate) fn render_badge(tone: &str, text: &str) -> Markup {
    html! { span.badge.(tone) { (text) } }
}
