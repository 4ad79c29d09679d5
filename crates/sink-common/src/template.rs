//! The name of a topic, a subject or a routing key, computed from an event's fields.

use crate::broker_url::report_problem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sendoff_core::{Envelope, Error, SinkError};
use std::fmt;

/// Leaves no separator, wildcard or reserved prefix, such as the `$` of NATS's API.
const TOKEN: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
const DOTTED_NAME: &AsciiSet = &TOKEN.remove(b'.');

const FIELDS: [Field; 4] = [
    Field { name: "type", get_value: |event| Some(event.event_type()), is_dotted: true },
    Field { name: "aggregate_type", get_value: Envelope::aggregate_type, is_dotted: true },
    Field { name: "source", get_value: |event| Some(event.source()), is_dotted: false },
    Field { name: "tenant_id", get_value: Envelope::tenant_id, is_dotted: false },
];

/// What a broker accepts as a name.
#[derive(Clone, Copy)]
pub struct TemplateRules {
    /// The URL parameter that holds the template.
    pub parameter: &'static str,
    /// The longest name.
    pub max_bytes: usize,
    /// Whether the broker takes this name literally. A field's value is percent-encoded before the check.
    pub is_valid: fn(&str) -> bool,
}

/// Text with the placeholders `{type}`, `{aggregate_type}`, `{source}` and `{tenant_id}`.
pub struct Template {
    text: String,
    rules: TemplateRules,
    prefix: String,
    /// Each placeholder, and the text after it.
    parts: Vec<(Field, String)>,
}

#[derive(Clone, Copy)]
struct Field {
    name: &'static str,
    get_value: fn(&Envelope) -> Option<&str>,
    /// Its dots separate levels, unless that would leave one empty.
    is_dotted: bool,
}

impl Template {
    /// Fails if `text` has an unknown placeholder, or breaks `rules` whatever the event.
    pub fn parse(text: &str, rules: TemplateRules) -> Result<Self, Error> {
        let report = |problem: &str| report_problem(&format!("has `{}={text}`, which {problem}", rules.parameter));
        let mut pieces = text.split('{');
        let prefix = pieces.next().unwrap_or_default().to_owned();
        let (mut parts, mut sample) = (Vec::new(), prefix.clone());
        for piece in pieces {
            let (name, literal) = piece.split_once('}').unwrap_or_default();
            let Some(field) = FIELDS.into_iter().find(|field| field.name == name) else {
                return Err(report("may use only {type}, {aggregate_type}, {source} and {tenant_id}"));
            };
            parts.push((field, literal.to_owned()));
            sample = format!("{sample}x{literal}");
        }
        if sample.len() > rules.max_bytes || sample.contains('}') || !(rules.is_valid)(&sample) {
            return Err(report(&format!("is not a valid name of up to {} bytes", rules.max_bytes)));
        }
        Ok(Self { text: text.to_owned(), rules, prefix, parts })
    }

    /// Refuses an event that lacks a field, or whose values do not give a valid name.
    pub fn render(&self, event: &Envelope) -> Result<String, SinkError> {
        let TemplateRules { parameter, max_bytes, is_valid } = self.rules;
        let refuse = |problem: String| SinkError::Refused(format!("`{parameter}={self}` {problem}").into());
        let mut name = self.prefix.clone();
        for (field, literal) in &self.parts {
            let value = (field.get_value)(event);
            let value = value.ok_or_else(|| refuse(format!("needs `{}`, which the event lacks", field.name)))?;
            let keeps_dots = field.is_dotted && !value.split('.').any(str::is_empty);
            name.extend(utf8_percent_encode(value, if keeps_dots { DOTTED_NAME } else { TOKEN }));
            name.push_str(literal);
        }
        if name.len() > max_bytes || !is_valid(&name) {
            return Err(refuse(format!("gives {name:?}, which is not a valid name of up to {max_bytes} bytes")));
        }
        Ok(name)
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
