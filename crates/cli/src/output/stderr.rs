//! Notes, errors and logs, with no control code and no password. A failure to write one is ignored.

use super::text::{visible, without_passwords};
use std::{
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

static MUTED: AtomicBool = AtomicBool::new(false);

/// Writes exactly one line.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(format!("{}\n", visible(&without_passwords(text))).as_bytes());
}

pub fn lines(text: &str) {
    text.lines().for_each(note);
}

pub fn start_logging() {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into()).from_env_lossy();
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).with_target(false).with_writer(|| Log).init();
}

pub fn mute_logs() {
    MUTED.store(true, Relaxed);
}

/// Is given one whole record at a time.
struct Log;

impl Write for Log {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        if !MUTED.load(Relaxed) {
            note(String::from_utf8_lossy(record).trim_end());
        }
        Ok(record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
