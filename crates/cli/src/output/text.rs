//! Values as a person reads them.

use sendoff::OffsetDateTime;
use std::fmt::Write;
use time::format_description::well_known::Rfc3339;

/// Control codes, and the marks that break a line or reverse the text around them.
fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, with whatever would steer a terminal spelt out.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_terminal_control(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// The same JSON values, with escapes for the control codes that JSON allows in a string.
pub fn visible_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for c in json.chars() {
        if is_terminal_control(c) && !matches!(c, '\n' | '\t') {
            let _ = write!(shown, "\\u{:04x}", u32::from(c));
        } else {
            shown.push(c);
        }
    }
    shown
}

/// For messages that repeat an argument, which may be a URL given in the wrong place.
pub fn without_passwords(text: &str) -> String {
    let hide = |word: &str| {
        let mut word = word.to_owned();
        if let (Some(scheme), Some(at)) = (word.find("://"), word.rfind('@'))
            && let Some(colon) = word.get(scheme + 3..at).and_then(|user| user.find(':'))
        {
            word.replace_range(scheme + 4 + colon..at, "***");
        }
        if let Some(name) = word.find("password=") {
            word.replace_range(name + "password=".len().., "***");
        }
        word
    };
    text.split(' ').map(hide).collect::<Vec<_>>().join(" ")
}

/// At most `chars` characters of `text`, on one line.
pub fn truncate_chars(text: &str, chars: usize) -> String {
    let mut short = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if let Some((end, _)) = short.char_indices().nth(chars) {
        short.replace_range(end.., "…");
    }
    short
}

/// As much of an error's cause as fits in a table.
pub fn error(error: Option<&str>) -> String {
    or_dash(error.map(|error| truncate_chars(&sendoff::admin::extract_cause(error), 100)))
}

pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// To the second.
pub fn time(time: OffsetDateTime) -> String {
    time.replace_nanosecond(0).unwrap_or(time).format(&Rfc3339).unwrap_or_else(|_| time.to_string())
}

pub fn micros(micros: u64) -> String {
    format!("{:.1?}", std::time::Duration::from_micros(micros))
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_for_a_terminal_keeps_its_values_and_loses_its_control_codes() {
        let json = "{\"a\":\t\"\u{9b}2J\u{7f}\u{202e}é\"}\n";
        let shown = visible_json(json);
        assert_eq!(shown, "{\"a\":\t\"\\u009b2J\\u007f\\u202eé\"}\n");
        let value = |json| serde_json::from_str::<serde_json::Value>(json).unwrap();
        assert_eq!(value(&shown), value(json));
    }

    #[test]
    fn passwords_are_hidden_and_other_text_is_not() {
        assert_eq!(without_passwords("at 'postgres://me:p@ss@db/x' now"), "at 'postgres://me:***@db/x' now");
        assert_eq!(without_passwords("postgres://db/x?password=secret"), "postgres://db/x?password=***");
        assert_eq!(without_passwords("me@home redis://db:6379 a@b://"), "me@home redis://db:6379 a@b://");
    }
}
