//! When each call of the limited subscriber started and ended, and when a fault suspended the limits.

use crate::journal::open_for_append;
use anyhow::Context;
use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::UNIX_EPOCH,
};

const FILE_NAME: &str = "calls";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum RecordKind {
    Start,
    End,
    /// The process is about to continue after a freeze of at least one lease.
    Thaw,
    RestoreStart,
    RestoreEnd,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Record {
    pub kind: RecordKind,
    /// Unix microseconds, the clock of the store and of the logs.
    pub time: i64,
    pub process_id: i64,
    /// Unique within the process; 0 unless the record is of a call.
    pub call_id: i64,
    pub tenant: i64,
}

pub struct CallJournal {
    file: File,
    next_call_id: AtomicI64,
}

/// Records the end of a call when it is dropped, so also when the handler is cancelled.
pub struct CallGuard<'a> {
    journal: &'a CallJournal,
    call_id: i64,
    tenant: i64,
}

impl CallJournal {
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        Ok(Self { file: open_for_append(&directory.join(FILE_NAME))?, next_call_id: AtomicI64::new(1) })
    }

    pub fn start_call(&self, tenant: i64) -> CallGuard<'_> {
        let call_id = self.next_call_id.fetch_add(1, Relaxed);
        self.append_record(RecordKind::Start, std::process::id(), call_id, tenant);
        CallGuard { journal: self, call_id, tenant }
    }

    pub fn record_fault(&self, kind: RecordKind, process_id: u32) {
        self.append_record(kind, process_id, 0, 0);
    }

    /// Each line has 64 bytes, for the reason that [`Journal::record`](crate::journal::Journal::record) gives.
    fn append_record(&self, kind: RecordKind, process_id: u32, call_id: i64, tenant: i64) {
        let time = UNIX_EPOCH.elapsed().expect("the clock is past 1970").as_micros();
        let line = format!("{:<14} {time:>18} {process_id:>10} {call_id:>12} {tenant:>5}\n", crate::name_of(kind));
        (&self.file).write_all(line.as_bytes()).expect("the call journal is writable");
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.journal.append_record(RecordKind::End, std::process::id(), self.call_id, self.tenant);
    }
}

/// The records, ordered by time.
pub(super) fn read_records(directory: &Path) -> anyhow::Result<Vec<Record>> {
    let mut records = Vec::new();
    for line in fs::read_to_string(directory.join(FILE_NAME))?.lines() {
        records.push(parse_record(line).with_context(|| format!("the call journal has the malformed line {line:?}"))?);
    }
    records.sort_by_key(|record| record.time);
    Ok(records)
}

fn parse_record(line: &str) -> Option<Record> {
    let mut fields = line.split_whitespace();
    let kind = clap::ValueEnum::from_str(fields.next()?, false).ok()?;
    let mut parse_number = || fields.next()?.parse().ok();
    Some(Record {
        kind,
        time: parse_number()?,
        process_id: parse_number()?,
        call_id: parse_number()?,
        tenant: parse_number()?,
    })
}
