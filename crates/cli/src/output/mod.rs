//! Standard output. Everything goes through here, because `println!` panics on a closed pipe.

mod printer;
pub mod stderr;
mod table;
pub mod text;

pub use printer::Printer;
pub use table::Table;

use anyhow::{Context, Result};
use sendoff::{Envelope, ports::EnvelopeParts};
use serde::{Serialize, de::IgnoredAny};
use std::{
    borrow::Cow,
    fmt,
    io::{self, IsTerminal, Write},
    sync::LazyLock,
};

static IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

/// The reader of stdout has gone. It ends a command, and is not a failure.
#[derive(Debug)]
pub struct Closed;

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stdout is closed")
    }
}

impl std::error::Error for Closed {}

/// Writes and flushes.
pub fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        written => written.context("cannot write to stdout"),
    }
}

pub fn line(text: &str) -> Result<()> {
    write(format!("{}\n", text::visible(text)).as_bytes())
}

pub fn json(value: &impl Serialize) -> Result<()> {
    json_lines([value])
}

pub fn json_lines(values: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
    let mut lines = Vec::new();
    values.into_iter().try_for_each(|value| push_json(&mut lines, &value))?;
    write_json(&lines)
}

/// Appends `value` as exactly one line. After an error, `lines` is as it was.
pub fn push_json(lines: &mut Vec<u8>, value: &impl Serialize) -> serde_json::Result<()> {
    let start = lines.len();
    serde_json::to_writer(&mut *lines, value).inspect_err(|_| lines.truncate(start))?;
    // JSON escapes them in strings, so a raw one is white space in a payload that was stored that way.
    for byte in &mut lines[start..] {
        *byte = if matches!(*byte, b'\n' | b'\r') { b' ' } else { *byte };
    }
    lines.push(b'\n');
    Ok(())
}

/// Writes lines from [`push_json`]. A terminal gets the same values, with no control code in them.
fn write_json(lines: &[u8]) -> Result<()> {
    if *IS_TERMINAL { write(text::visible_json(&String::from_utf8_lossy(lines)).as_bytes()) } else { write(lines) }
}

/// The event, with a payload or metadata that is not JSON turned into a JSON string, so that a damaged row can be seen.
pub fn to_displayable(event: &Envelope) -> Envelope {
    fn as_json(text: &str) -> Cow<'_, str> {
        match serde_json::from_str::<IgnoredAny>(text) {
            Ok(_) => text.into(),
            Err(_) => serde_json::Value::from(text).to_string().into(),
        }
    }
    let (payload, metadata) = (as_json(event.payload()), as_json(event.metadata()));
    Envelope::from_parts(EnvelopeParts { payload: &payload, metadata: Some(&metadata), ..event.parts() })
}

/// Prints an envelope for a person, a field a line.
pub fn envelope(event: &Envelope) -> Result<()> {
    let json = |json: &str| Some(text::visible_json(&json.replace(['\n', '\r', '\t'], " ")));
    Table::fields([
        ("event_id", Some(event.event_id().to_string())),
        ("event_type", Some(event.event_type().to_owned())),
        ("source", Some(event.source().to_owned())),
        ("timestamp", Some(text::time(event.timestamp()))),
        ("schema_version", Some(event.schema_version().to_string())),
        ("key", event.key().map(str::to_owned)),
        ("aggregate_type", event.aggregate_type().map(str::to_owned)),
        ("aggregate_id", event.aggregate_id().map(str::to_owned)),
        ("tenant_id", event.tenant_id().map(str::to_owned)),
        ("deliver_at", event.deliver_at().map(text::time)),
        ("metadata", json(event.metadata())),
        ("payload", json(event.payload())),
    ])
}
