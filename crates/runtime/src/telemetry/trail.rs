use super::{Outage, Route};
use crate::supervisor::Supervisor;
use indexmap::IndexSet;
use sendoff_core::{Envelope, OffsetDateTime, Store, TrailRecord, Uuid, sanitize_text};
use std::{
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};
use tokio::{runtime::Handle, sync::Notify};
use tokio_util::task::AbortOnDropHandle;

/// Past this many unwritten records new ones are dropped and counted: the trail must not stop delivery.
const MAX_BUFFERED_COUNT: usize = 200_000;
const BATCH_SIZE: usize = 5_000;
const BATCH_DELAY: Duration = Duration::from_millis(50);

/// Buffers trail records, and writes them in the background, outside anyone's transaction.
pub(crate) struct Trail {
    buffer: Arc<Buffer>,
    worker: String,
    /// Where the writer runs if the first record comes from a blocking thread.
    runtime: Option<Handle>,
    writer: OnceLock<AbortOnDropHandle<()>>,
}

struct Buffer {
    store: Arc<dyn Store>,
    records: Mutex<Vec<TrailRecord>>,
    has_records: Notify,
    /// How many records with an error were ever added, and how many of those are written or dropped.
    error_count: AtomicU64,
    flushed_error_count: AtomicU64,
    write_lock: tokio::sync::Mutex<()>,
    outage: Outage,
}

/// What the trail needs of a transaction's events until it commits: 20 bytes of each, as there may be millions.
#[derive(Default)]
pub(crate) struct UncommittedEvents {
    events: Vec<(Uuid, u32)>,
    types: IndexSet<Box<str>>,
}

impl UncommittedEvents {
    pub fn extend(&mut self, events: &[Envelope]) {
        for event in events {
            let known_index = self.types.get_index_of(event.event_type());
            let index = known_index.unwrap_or_else(|| self.types.insert_full(event.event_type().into()).0);
            self.events.push((event.event_id(), index as u32));
        }
    }

    pub fn truncate(&mut self, events: usize) {
        self.events.truncate(events);
    }
}

impl Trail {
    pub fn new(store: Arc<dyn Store>, worker: String) -> Self {
        let buffer = Buffer {
            store,
            records: Mutex::default(),
            has_records: Notify::new(),
            error_count: AtomicU64::new(0),
            flushed_error_count: AtomicU64::new(0),
            write_lock: tokio::sync::Mutex::default(),
            outage: Outage::new("writing the trail"),
        };
        Self { buffer: Arc::new(buffer), worker, runtime: Handle::try_current().ok(), writer: OnceLock::new() }
    }

    /// Records the events of a commit as published. A large one waits for the store instead of overrunning the buffer.
    pub async fn record_commit(&self, committed: UncommittedEvents, duration: Duration) {
        let mut is_store_available = true;
        for (number, batch) in committed.events.chunks(BATCH_SIZE).enumerate() {
            if number > 0 && is_store_available {
                is_store_available = self.buffer.write_records().await;
            }
            for &(id, index) in batch {
                self.record_event(
                    (id, &committed.types[index as usize]),
                    None,
                    Route::Outbox,
                    "published",
                    duration,
                    None,
                );
            }
        }
    }

    pub fn record_event(
        &self,
        (event_id, event_type): (Uuid, &str),
        subscriber: Option<&str>,
        route: Route,
        outcome: &str,
        duration: Duration,
        error: Option<&str>,
    ) {
        let record = TrailRecord {
            at: OffsetDateTime::UNIX_EPOCH,
            event_id,
            event_type: event_type.to_owned(),
            subscriber: subscriber.map(str::to_owned),
            route: route.as_str().to_owned(),
            outcome: outcome.to_owned(),
            duration_micros: duration.as_micros() as u64,
            worker: self.worker.clone(),
            error: error.map(sanitize_text),
        };
        let mut records = self.buffer.lock_records();
        if records.len() >= MAX_BUFFERED_COUNT {
            return count_dropped(1);
        }
        records.push(record);
        drop(records);
        if error.is_some() {
            self.buffer.error_count.fetch_add(1, SeqCst);
        }
        if self.writer.get().is_none()
            && let Some(runtime) = Handle::try_current().ok().or_else(|| self.runtime.clone())
        {
            let buffer = self.buffer.clone();
            let writer =
                Supervisor::default().supervise("the trail".into(), move || buffer.clone().write_periodically());
            self.writer.get_or_init(|| AbortOnDropHandle::new(runtime.spawn(writer)));
        }
        self.buffer.has_records.notify_one();
    }

    pub async fn flush(&self) {
        self.buffer.write_records().await;
    }

    /// Writes the records that have an error. An erase can then find that text, which may quote the event.
    pub async fn flush_errors(&self) {
        if self.buffer.flushed_error_count.load(SeqCst) < self.buffer.error_count.load(SeqCst) {
            self.flush().await;
        }
    }
}

impl Buffer {
    fn lock_records(&self) -> MutexGuard<'_, Vec<TrailRecord>> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn write_periodically(self: Arc<Self>) {
        loop {
            self.has_records.notified().await;
            tokio::time::sleep(BATCH_DELAY).await;
            self.write_records().await;
        }
    }

    /// False if records were dropped.
    async fn write_records(&self) -> bool {
        let _in_order = self.write_lock.lock().await;
        let error_count = self.error_count.load(SeqCst);
        let records = std::mem::take(&mut *self.lock_records());
        let mut is_complete = true;
        for batch in records.chunks(BATCH_SIZE) {
            match self.outage.record_result(self.store.append_trail(batch).await) {
                Some(()) => self.outage.record_success(),
                None => {
                    count_dropped(batch.len());
                    is_complete = false;
                }
            }
        }
        self.flushed_error_count.store(error_count, SeqCst);
        is_complete
    }
}

fn count_dropped(records: usize) {
    metrics::counter!("sendoff_trail_dropped_total").increment(records as u64);
}
