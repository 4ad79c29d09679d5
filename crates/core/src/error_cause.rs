//! The line of an error that says what went wrong, and the form in which errors with one cause are equal.

use memchr::{memchr, memchr_iter};
use std::borrow::Cow;

const MAX_CAUSE_CHARS: usize = 400;
/// Lines that runtimes print after the cause.
const TRAILERS: [&str; 12] = [
    "note: ",
    "Node.js v",
    "During handling of",
    "<",
    "#",
    "(Background on",
    "[SQL: ",
    "[parameters: ",
    "LINE ",
    "HINT:",
    "DETAIL:",
    "CONTEXT:",
];
/// Lines from which on there are only stack frames.
const BACKTRACE_HEADINGS: [&str; 4] = ["Stack trace:", "stack backtrace:", "Stack backtrace:", "goroutine "];
/// A short number after one of these words is a code, and so a part of the cause.
const CODE_WORDS: [&str; 8] = ["http", "status", "code", "sqlstate", "errno", "error", "signal", "returned"];

/// The cause in `error`, without terminal escape sequences: the whole of one line, or the last line of a traceback.
///
/// ```
/// let traceback = "Traceback (most recent call last):\n  File \"app.py\", line 3\n\u{1b}[1;35mKeyError\u{1b}[0m: 'email'";
/// assert_eq!(sendoff_core::extract_cause(traceback), "KeyError: 'email'");
/// ```
pub fn extract_cause(error: &str) -> String {
    truncate_cause(find_cause(&remove_escape_sequences(error))).into_owned()
}

/// A much shorter text with the same [cause](extract_cause) as `error`, if there is one. A store may keep it for grouping.
pub fn abbreviate_error(error: &str) -> Option<String> {
    Some(extract_cause(error)).filter(|cause| cause.len() <= error.len() / 2 && extract_cause(cause) == *cause)
}

fn find_cause(error: &str) -> &str {
    let is_cause = |line: &&str| {
        !line.starts_with(char::is_whitespace)
            && !TRAILERS.iter().any(|trailer| line.starts_with(trailer))
            && line.contains(char::is_alphanumeric)
    };
    let is_heading = |start: &usize| BACKTRACE_HEADINGS.iter().any(|heading| error[*start..].starts_with(heading));
    let mut line_starts = std::iter::once(0).chain(memchr_iter(b'\n', error.as_bytes()).map(|end| end + 1));
    let message = &error[..line_starts.find(is_heading).unwrap_or(error.len())];
    let last_line = match message.lines().rfind(is_cause) {
        // anyhow indents the causes, and lists the root last.
        Some("Caused by:") => message.lines().rfind(|line| !line.is_empty()),
        line => line,
    };
    last_line.unwrap_or(error).trim()
}

fn truncate_cause(cause: &str) -> Cow<'_, str> {
    if cause.len() > MAX_CAUSE_CHARS
        && let Some((end, _)) = cause.char_indices().nth(MAX_CAUSE_CHARS)
    {
        return format!("{}…", &cause[..end]).into();
    }
    cause.into()
}

/// The [cause](extract_cause) in `error`, with `*` for each word that has a digit or an `@`, apart from codes.
///
/// ```
/// let error = "HTTP 503 from https://10.0.0.7/orders/ord-42 for ann@example.com";
/// assert_eq!(sendoff_core::normalize_error(error), "HTTP 503 from https://*/orders/* for *");
/// ```
pub fn normalize_error(error: &str) -> String {
    let is_word_byte = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'.' | b'@' | b'+');
    let error = remove_escape_sequences(error);
    let cause = truncate_cause(find_cause(&error));
    let (mut pattern, mut remaining, mut previous_word) = (String::with_capacity(cause.len()), &*cause, "");
    while let Some(start) = remaining.bytes().position(is_word_byte) {
        let (separator, rest) = remaining.split_at(start);
        let (word, rest) = rest.split_at(rest.bytes().position(|byte| !is_word_byte(byte)).unwrap_or(rest.len()));
        let is_variable = word.bytes().any(|byte| byte.is_ascii_digit() || byte == b'@');
        let is_code = || word.len() <= 5 && CODE_WORDS.iter().any(|code| code.eq_ignore_ascii_case(previous_word));
        pattern.extend([separator, if is_variable && !is_code() { "*" } else { word }]);
        (remaining, previous_word) = (rest, word);
    }
    pattern + remaining
}

/// Removes control sequences such as `ESC [ 1 ; 31 m`, and other escape sequences such as `ESC ( B`.
fn remove_escape_sequences(text: &str) -> Cow<'_, str> {
    fn skip_sequence(part: &str) -> &str {
        let (rest, first_final) = part.strip_prefix('[').map_or((part, '0'), |parameters| (parameters, '@'));
        rest.split_once(|c| (first_final..='~').contains(&c)).map_or("", |(_, after)| after)
    }
    let Some(start) = memchr(0x1b, text.as_bytes()) else { return text.into() };
    std::iter::once(&text[..start]).chain(text[start + 1..].split('\u{1b}').map(skip_sequence)).collect()
}

#[test]
fn cause_is_found_in_the_output_of_common_runtimes() {
    for (error, expected) in [
        ("", ""),
        ("  timeout ", "timeout"),
        ("<html>", "<html>"),
        ("exit status 1: Traceback (most recent call last):\r\n  File \"a.py\"\r\nTimeoutError\r\n", "TimeoutError"),
        (
            "/app/a.js:1\n^\n\nTypeError: x is null\n    at run (/app/a.js:1:7)\n\nNode.js v26.1.0",
            "TypeError: x is null",
        ),
        ("A: outer\n\tat a.B(B.java:1)\nCaused by: B: inner\n\t... 3 more", "Caused by: B: inner"),
        ("thread 'main' panicked at a.rs:2:5:\nno stock\nnote: run with `RUST_BACKTRACE=1`", "no stock"),
        ("panic: nil map\n\ngoroutine 1 [running]:\nmain.main()\n\t/a.go:5", "panic: nil map"),
        ("cannot charge\n\nCaused by:\n    card declined\n\nStack backtrace:\n   0: main", "card declined"),
        (
            "Fatal error: Uncaught NoStock in /a.php:3\nStack trace:\n#0 {main}",
            "Fatal error: Uncaught NoStock in /a.php:3",
        ),
        (
            "ERROR:  no such table\nLINE 1: table a\n[SQL: table a]\n(Background on this error at: x)",
            "ERROR:  no such table",
        ),
        ("no stock\u{1b}(B\u{1b}[m", "no stock"),
        ("HTTP 500: {\n  \"error\": 1\n}", "HTTP 500: {"),
        ("\u{1b}[31mrefusé\u{1b}[0m\u{1b}[", "refusé"),
    ] {
        assert_eq!(extract_cause(error), expected);
        let abbreviation = abbreviate_error(error).unwrap_or(error.to_owned());
        assert_eq!(
            (extract_cause(&abbreviation), normalize_error(&abbreviation)),
            (expected.into(), normalize_error(error))
        );
    }
}

#[test]
fn error_is_abbreviated_only_if_that_keeps_its_cause() {
    let padding = " ".repeat(100);
    assert_eq!(abbreviate_error(&format!("NoStock\n{padding}at a.B")).as_deref(), Some("NoStock"));
    assert_eq!(abbreviate_error("NoStock"), None);
    // Every line is indented, so the cause is all of them. Once that is trimmed, it would be the first.
    assert_eq!(abbreviate_error(&format!("{padding}first\n second")), None);
}

#[test]
fn values_are_replaced_and_codes_are_kept() {
    assert_eq!(normalize_error("order 404 für é7 not found"), "order * für é* not found");
    assert_eq!(normalize_error("status: 404 for 67e55044-10b1-426f after 1.5s"), "status: 404 for * after *");
}

#[test]
fn cause_at_either_end_survives_truncation() {
    let frames = "\n  at a.B(B.java:1)".repeat(1000);
    for error in [format!("Traceback:{frames}\nNoStock"), format!("NoStock{frames}")] {
        assert_eq!(extract_cause(&crate::sanitize_text(&error)), "NoStock");
    }
}
