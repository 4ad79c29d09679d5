//! Reads events from JSON Lines, and says what is wrong with a line that is not one.

use crate::output::text::truncate_chars;
use anyhow::{Context, Result, anyhow, bail, ensure};
use sendoff::{
    Envelope, EnvelopeBuilder, InvalidInput,
    cloudevents::{self, DecodeError},
    limits,
};
use std::io::{BufRead, BufReader, Read};

/// Room for every field but the payload, even with each character escaped.
const MAX_ENVELOPE_OVERHEAD: usize = limits::METADATA_BYTES + (64 << 10);
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    /// An envelope, with `event_type` and `payload`
    #[default]
    Envelope,
    /// A structured CloudEvent 1.0
    #[value(name = "cloudevents")]
    CloudEvents,
}

pub struct Lines<R> {
    reader: BufReader<R>,
    format: Format,
    max_payload_bytes: usize,
    line: Vec<u8>,
    number: u64,
}

impl<R: Read> Lines<R> {
    pub fn new(reader: R, format: Format, max_payload_bytes: usize) -> Self {
        Self {
            reader: BufReader::with_capacity(1 << 16, reader),
            format,
            max_payload_bytes,
            line: Vec::new(),
            number: 0,
        }
    }

    pub fn next_event(&mut self) -> Result<Option<Envelope>> {
        loop {
            self.line.clear();
            self.number += 1;
            let enough = self.longest_line() as u64 + 1;
            let mut bounded = (&mut self.reader).take(enough);
            if bounded.read_until(b'\n', &mut self.line).context("cannot read the input")? == 0 {
                return Ok(None);
            }
            if let Some(event) = self.parse().with_context(|| format!("line {}", self.number))? {
                return Ok(Some(event));
            }
        }
    }

    /// The line that the last event came from, with its ending.
    pub fn current(&self) -> &[u8] {
        &self.line
    }

    fn longest_line(&self) -> usize {
        self.max_payload_bytes + MAX_ENVELOPE_OVERHEAD
    }

    /// `None` for a blank line.
    fn parse(&self) -> Result<Option<Envelope>> {
        match self.line[..] {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] | [1..=0x7f, 0, ..] => {
                bail!("the input is UTF-16; save it as UTF-8, or pipe it through `iconv -f UTF-16 -t UTF-8`")
            }
            [0x1f, 0x8b, ..] => bail!("the input is compressed; pipe it through `gunzip`"),
            _ => {}
        }
        // Files that were joined with `cat` have a mark at the start of each.
        let line = self.line.trim_prefix(BYTE_ORDER_MARK).trim_ascii_end();
        let first = line.trim_ascii_start().first();
        ensure!(first != Some(&b'['), "a JSON array, where one object a line is needed; convert it with `jq -c '.[]'`");
        ensure!(
            self.line.len() <= self.longest_line(),
            "longer than {} bytes, and the limit on a payload is {}; put one event on each line, or raise \
             --max-payload-bytes",
            self.longest_line(),
            self.max_payload_bytes,
        );
        let Some(first) = first else { return Ok(None) };
        let required_fields = match self.format {
            Format::Envelope => "`event_type` and `payload`",
            Format::CloudEvents => "`specversion`, `id`, `source` and `type`",
        };
        ensure!(*first == b'{', "not a JSON object; each line needs one, with {required_fields}");
        let line = str::from_utf8(line)
            .map_err(|error| anyhow!("byte {} is not UTF-8; save the input as UTF-8", error.valid_up_to() + 1))?;
        let built = match self.format {
            Format::Envelope => {
                let builder: EnvelopeBuilder<'_> =
                    serde_json::from_str(line).map_err(|error| describe_json_error(line, &error))?;
                builder.max_payload_bytes(self.max_payload_bytes).build()
            }
            Format::CloudEvents => match cloudevents::decode_json(line, self.max_payload_bytes) {
                Err(DecodeError::Invalid(error)) => Err(error),
                Err(DecodeError::Json(error)) if error.is_eof() => return Err(describe_json_error(line, &error)),
                decoded => Ok(decoded?),
            },
        };
        match built {
            Err(error @ InvalidInput::TooLarge { field: "payload", .. }) => bail!("{error}; raise --max-payload-bytes"),
            built => Ok(Some(built?)),
        }
    }
}

fn describe_json_error(line: &str, error: &serde_json::Error) -> anyhow::Error {
    if error.is_eof() {
        return anyhow!("the object does not end on this line; if it is pretty-printed, convert it with `jq -c .`");
    }
    // Tracking the field costs time, so only a line that has failed pays for it.
    let mut parser = serde_json::Deserializer::from_str(line);
    let Err(tracked) = serde_path_to_error::deserialize::<_, EnvelopeBuilder<'_>>(&mut parser) else {
        return anyhow!(
            "text follows the object, at column {}; put each event on its own line, ended by LF or CRLF with no comma",
            error.column()
        );
    };
    let message = error.to_string();
    let message = truncate_chars(message.rsplit_once(" at line ").map_or(&message, |(message, _)| message), 300);
    match tracked.path().iter().next().filter(|_| error.is_data() && !message.starts_with("unknown field")) {
        Some(field) => match &*field.to_string() {
            field @ ("timestamp" | "deliver_at") => {
                anyhow!("`{field}` must be an RFC 3339 time with its zone, such as \"2030-01-31T09:00:00+01:00\"")
            }
            field => anyhow!("`{field}`: {message}"),
        },
        None if error.is_data() => anyhow!(message),
        None => anyhow!("not valid JSON: {message}, at column {}", error.column()),
    }
}
