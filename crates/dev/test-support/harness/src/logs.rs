//! Captures the warnings and errors of every test in the process.

use sendoff::Envelope;
use std::{
    io,
    sync::{Mutex, Once},
};
use tracing::Level;
use tracing_subscriber::{filter::dynamic_filter_fn, fmt, prelude::*, registry};

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Installs the global `tracing` subscriber. Idempotent.
pub fn install_log_capture() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // `tracing` caches a static filter's answer for every thread. That would disable the spans of a test that
        // sets a subscriber for its own thread.
        let filter = dynamic_filter_fn(|metadata, _| *metadata.level() <= Level::WARN);
        registry().with(filter).with(fmt::layer().with_ansi(false).with_writer(|| LogWriter)).init();
    });
}

/// The only captured line that contains both the id of `event` and `text`. Panics if there is not exactly one.
#[track_caller]
pub fn find_log_line(event: &Envelope, text: &str) -> String {
    let event_id = event.event_id().to_string();
    let is_match = |line: &&String| line.contains(&event_id) && line.contains(text);
    let mut matches: Vec<_> = LINES.lock().unwrap().iter().filter(is_match).cloned().collect();
    assert_eq!(matches.len(), 1, "{matches:?}");
    matches.remove(0)
}

struct LogWriter;

impl io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        // libtest prints this if the test fails.
        eprint!("{text}");
        LINES.lock().unwrap().extend(text.lines().map(str::to_owned));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
