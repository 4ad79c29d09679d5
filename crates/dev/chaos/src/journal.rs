//! A file of `WORD NUMBER` lines that every child appends to, so that what it records outlives any rollback.

use anyhow::Context;
use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

/// A publisher was told that this change committed.
pub const COMMITTED: &str = "committed";
/// A publisher published this change and then rolled it back, alone or with its transaction.
pub const ROLLED_BACK: &str = "rolled-back";
/// A publisher kept this change uncommitted for seconds.
pub const HELD_OPEN: &str = "held-open";
/// A handler failed on purpose at this change.
pub const FAILED: &str = "failed";
/// A handler paused the tenant of this change.
pub const PAUSED: &str = "paused";
/// A worker moved the event with this outbox id from its full window to a row.
pub const SPILLED: &str = "spilled";

const FILE: &str = "journal";

pub struct Journal {
    file: File,
    path: PathBuf,
}

impl Journal {
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        let path = directory.join(FILE);
        Ok(Self { file: open_for_append(&path)?, path })
    }

    /// Whether any process has noted `word`.
    pub fn has(&self, word: &str) -> bool {
        fs::read_to_string(&self.path).is_ok_and(|notes| notes.contains(word))
    }

    /// One append of a fixed size that divides a page: processes cannot interleave, and a kill cannot tear it.
    pub fn record(&self, word: &str, change: i64) {
        (&self.file).write_all(format!("{word:<11} {change:>19}\n").as_bytes()).expect("the journal is writable");
    }
}

pub fn open_for_append(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

/// The numbers noted under each word, in order.
pub fn read(directory: &Path) -> anyhow::Result<HashMap<String, Vec<i64>>> {
    read_from(directory, 0)
}

/// The journal's length in bytes.
pub fn get_length(directory: &Path) -> anyhow::Result<u64> {
    Ok(fs::metadata(directory.join(FILE))?.len())
}

/// [`read`], from an `offset` that [`get_length`] returned.
pub fn read_from(directory: &Path, offset: u64) -> anyhow::Result<HashMap<String, Vec<i64>>> {
    let mut file = File::open(directory.join(FILE))?;
    file.seek(SeekFrom::Start(offset))?;
    let mut notes = HashMap::<_, Vec<_>>::new();
    for line in io::read_to_string(file)?.lines() {
        let (word, number) = line.split_once(' ').context("a line of the journal is torn")?;
        notes.entry(word.to_owned()).or_default().push(number.trim().parse()?);
    }
    Ok(notes)
}
