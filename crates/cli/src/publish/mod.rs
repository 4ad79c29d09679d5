//! `sendoff publish`. One thread reads and parses while the unit of work stages what came before.

mod lines;

use crate::{output::text, session::Session};
use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lines::Lines;
use sendoff::{Envelope, Sendoff, limits};
use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek, Write},
    path::PathBuf,
};
use tokio::sync::mpsc;

const BATCH_EVENTS: usize = 4096;
const BATCH_BYTES: usize = 2 << 20;
const SPOOL_IN_MEMORY: usize = 8 << 20;
const MAX_REPORTED_ID_COUNT: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// One JSON object a line, with `event_type` and `payload` [default: stdin]
    file: Option<PathBuf>,
    /// The largest payload to accept
    #[arg(long, value_name = "BYTES", default_value_t = limits::DEFAULT_PAYLOAD_BYTES)]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..=limits::MAX_PAYLOAD_BYTES as u64))]
    max_payload_bytes: usize,
    /// Record each publish in the store's trail
    #[arg(long)]
    trail: bool,
}

/// `None` ends the input. A channel that closes without it has lost its reader, and nothing may be committed.
type Batch = Result<Option<Vec<Envelope>>>;

#[derive(Default)]
struct Counts {
    published_count: u64,
    duplicate_count: u64,
    /// For each of the first duplicates, the id of the event that has its idempotency key.
    first_event_ids: Vec<sendoff::Uuid>,
}

struct Input {
    reader: Box<dyn Read + Send>,
    /// Known for a regular file, which never keeps its reader waiting.
    length: Option<u64>,
}

impl Input {
    fn of(file: File) -> Result<Self> {
        let about = file.metadata()?;
        ensure!(!about.is_dir(), "the input is a directory; name a JSON Lines file");
        Ok(Self { reader: Box::new(file), length: about.is_file().then_some(about.len()) })
    }
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let input = self.open()?;
        session.trail = self.trail;
        let sendoff = session.store().await?;
        sendoff.health().await?;

        // A transaction on SQLite holds the only write lock. It must not wait for a pipe, whose writer may need it.
        let spools = session.is_sqlite() && input.length.is_none();
        let progress = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        let (sender, batches) = mpsc::channel(2);
        let bar = progress.clone();
        // It ends when the channel closes, or with the process if its input never does.
        std::thread::spawn(move || {
            let read = self.read(input, spools, &bar, &sender);
            let _ = sender.blocking_send(read.map(|()| None));
        });
        let published = publish(&sendoff, batches).await;
        progress.finish_and_clear();
        let Counts { published_count, duplicate_count, first_event_ids } = published?;
        let mut summary = format!("published {}", text::count(published_count, "event"));
        let mut json = serde_json::json!({ "published": published_count });
        if duplicate_count > 0 {
            summary =
                format!("{summary}, and skipped {} by idempotency key", text::count(duplicate_count, "duplicate"));
            json["duplicates"] = duplicate_count.into();
            json["first_event_ids"] = serde_json::json!(first_event_ids);
        }
        if let [event_id] = first_event_ids[..] {
            summary = format!("{summary}, of the event {event_id}");
        }
        session.confirm(&summary, &json)
    }

    fn open(&self) -> Result<Input> {
        let Some(path) = self.file.as_ref().filter(|path| path.as_os_str() != "-") else {
            #[cfg(unix)]
            return Input::of(std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned()?.into());
            #[cfg(not(unix))]
            return Ok(Input { reader: Box::new(io::stdin()), length: None });
        };
        Input::of(File::open(path).with_context(|| format!("cannot open {}", path.display()))?)
    }

    fn read(&self, input: Input, spools: bool, bar: &ProgressBar, sender: &mpsc::Sender<Batch>) -> Result<()> {
        let input = if spools { self.spool(input, bar)? } else { input };
        let mut lines = self.lines(input, bar)?;
        loop {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while batch.len() < BATCH_EVENTS && bytes < BATCH_BYTES {
                let Some(event) = lines.next_event()? else { break };
                bytes += event.size();
                batch.push(event);
            }
            let last = batch.len() < BATCH_EVENTS && bytes < BATCH_BYTES;
            if sender.blocking_send(Ok(Some(batch))).is_err() || last {
                return Ok(());
            }
        }
    }

    /// Checks each line on the way, so that endless rubbish cannot fill the disk.
    fn spool(&self, input: Input, bar: &ProgressBar) -> Result<Input> {
        const FAILED: &str =
            "cannot keep the input in a temporary file; set TMPDIR to a directory with room, or name a file";
        let mut lines = self.lines(input, bar)?;
        let mut spool = BufWriter::with_capacity(1 << 16, tempfile::spooled_tempfile(SPOOL_IN_MEMORY));
        while lines.next_event()?.is_some() {
            spool.write_all(lines.current()).context(FAILED)?;
        }
        let mut spool = spool.into_inner().map_err(io::IntoInnerError::into_error).context(FAILED)?;
        let length = spool.stream_position()?;
        spool.rewind()?;
        Ok(Input { reader: Box::new(spool), length: Some(length) })
    }

    fn lines(&self, input: Input, bar: &ProgressBar) -> Result<Lines<impl Read + use<>>> {
        bar.reset();
        bar.set_style(ProgressStyle::with_template(match input.length {
            Some(length) => {
                bar.set_length(length);
                "publishing {wide_bar} {bytes}/{total_bytes}, {eta} left"
            }
            None => "reading {spinner} {bytes}",
        })?);
        Ok(Lines::new(bar.wrap_read(input.reader), self.max_payload_bytes))
    }
}

async fn publish(sendoff: &Sendoff, mut batches: mpsc::Receiver<Batch>) -> Result<Counts> {
    const NOTHING_PUBLISHED: &str = "nothing was published";
    let mut next = async || batches.recv().await.context("reading the input failed").and_then(|batch| batch);
    // The transaction begins only when there is something to put in it.
    let mut batch = next().await.context(NOTHING_PUBLISHED)?;
    let (mut unit, mut counts) = (sendoff.begin().await.context(NOTHING_PUBLISHED)?, Counts::default());
    while let Some(events) = batch {
        for receipt in sendoff.publish_many_returning(&mut unit, events).await.context(NOTHING_PUBLISHED)? {
            counts.published_count += u64::from(!receipt.is_duplicate);
            counts.duplicate_count += u64::from(receipt.is_duplicate);
            if receipt.is_duplicate && counts.first_event_ids.len() < MAX_REPORTED_ID_COUNT {
                counts.first_event_ids.push(receipt.event_id);
            }
        }
        batch = next().await.context(NOTHING_PUBLISHED)?;
    }
    unit.commit().await.context("the commit was not confirmed")?;
    Ok(counts)
}
