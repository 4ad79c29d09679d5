//! The outcomes and row writes that wait for the next checkpoint commit.

use foldhash::{HashSet, fast::RandomState};
use indexmap::IndexMap;
use sendoff_core::{DeliveryWrite, Envelope, OutboxId};

/// A commit starts at this many writes, well before they fill the window.
const MAX_WRITE_COUNT: usize = 1024;
/// After at least this many outcomes, progress is committed as soon as nothing is left to do.
const MIN_BURST_SIZE: usize = 256;

/// How soon a commit is needed, least urgent first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    #[default]
    Nothing,
    /// Only events of other types or lanes were read.
    Skipped,
    Handled,
    /// A burst of events has ended, and nothing is left to do.
    Drained,
    /// Rows wait to be written, and nothing can be retried until they are.
    Rows,
    Immediate,
}

/// Batches are numbered from 1. One at a time is taken, written, and confirmed.
#[derive(Default)]
pub(super) struct WriteBuffer {
    writes: IndexMap<OutboxId, DeliveryWrite, RandomState>,
    write_bytes: usize,
    /// The rows that a fetch must not load: they are items, or their newest status is not stored.
    loaded_ids: HashSet<OutboxId>,
    /// Those of them that may be loaded again after the next batch.
    unloaded_ids: Vec<OutboxId>,
    /// A row waits for the next batch. One that is only to be deleted does not.
    has_waiting_row: bool,
    taken_batch_count: u64,
    /// Outcomes that no batch has taken.
    buffered_outcome_count: usize,
    /// Outcomes that are not stored, and that a crash would repeat.
    pub unstored_outcome_count: usize,
    /// Outcomes since the last batch that left nothing to do. A large event counts as many.
    burst_size: usize,
    /// A lane's read position has moved since the last batch.
    pub has_read_progress: bool,
    /// The deliveries in `writes` that became dead letters.
    pub dead_letters: Vec<crate::DeadLetter>,
}

/// What [`WriteBuffer::confirm_batch`] needs to know of a batch.
pub(super) struct BatchReceipt {
    pub number: u64,
    pub has_waiting_row: bool,
    unloaded_ids: Vec<OutboxId>,
    outcome_count: usize,
}

impl WriteBuffer {
    #[inline]
    pub fn record_outcome(&mut self, event: &Envelope) {
        self.buffered_outcome_count += 1;
        self.unstored_outcome_count += 1;
        self.burst_size += 1 + event.size() / 4096;
    }

    /// Buffers the write for a row whose event was handled. It is as urgent as the progress of any other event.
    pub fn add_completion(&mut self, write: DeliveryWrite) {
        self.unloaded_ids.push(write.get_outbox_id());
        self.insert_write(write);
    }

    pub fn add_write(&mut self, write: DeliveryWrite) {
        self.has_waiting_row = true;
        self.insert_write(write);
    }

    /// Replaces an earlier write of the same row.
    fn insert_write(&mut self, write: DeliveryWrite) {
        if let DeliveryWrite::Upsert(entry, _) = &write {
            self.write_bytes += entry.event.size();
        }
        match (self.writes.get_mut(&write.get_outbox_id()), write) {
            // The row does not exist yet.
            (Some(DeliveryWrite::Upsert(_, buffered)), DeliveryWrite::Update(_, status)) => *buffered = status,
            (_, write) => drop(self.writes.insert(write.get_outbox_id(), write)),
        }
    }

    pub fn iterate_writes(&self) -> impl Iterator<Item = &DeliveryWrite> {
        self.writes.values()
    }

    #[inline]
    pub fn count_writes(&self) -> usize {
        self.writes.len()
    }

    #[inline]
    pub fn count_write_bytes(&self) -> usize {
        self.write_bytes
    }

    /// False if the row is loaded already.
    pub fn mark_loaded(&mut self, id: OutboxId) -> bool {
        self.loaded_ids.insert(id)
    }

    pub fn mark_unloaded(&mut self, id: OutboxId) {
        self.has_waiting_row = true;
        self.unloaded_ids.push(id);
    }

    pub fn is_loaded(&self, id: OutboxId) -> bool {
        self.loaded_ids.contains(&id)
    }

    pub fn list_loaded_ids(&self) -> Vec<OutboxId> {
        self.loaded_ids.iter().copied().collect()
    }

    /// Whether the window has an item that has a row.
    #[inline]
    pub fn has_rows_in_window(&self) -> bool {
        self.loaded_ids.len() > self.unloaded_ids.len()
    }

    /// Whether a row has changed, or may be loaded again, after the next commit or the one in flight.
    pub fn has_unstored_rows(&self) -> bool {
        !self.writes.is_empty()
            || !self.unloaded_ids.is_empty()
            || self.unstored_outcome_count > self.buffered_outcome_count
    }

    /// The number that the next batch gets.
    pub fn get_next_batch_number(&self) -> u64 {
        self.taken_batch_count + 1
    }

    /// The number of the batch that carries, or will carry, the newest write.
    pub fn get_pending_batch_number(&self) -> u64 {
        self.taken_batch_count + u64::from(!self.writes.is_empty())
    }

    /// `is_drained` is true if nothing is left to do, and `is_awaited` if a commit is then needed at once.
    #[inline]
    pub fn get_urgency(&self, max_outcome_count: usize, is_drained: bool, is_awaited: bool) -> Urgency {
        if !self.has_waiting_row && self.buffered_outcome_count == 0 && !self.has_read_progress {
            Urgency::Nothing
        } else if self.buffered_outcome_count >= max_outcome_count
            || self.writes.len() >= MAX_WRITE_COUNT
            || is_drained && is_awaited
        {
            Urgency::Immediate
        } else if self.has_waiting_row {
            Urgency::Rows
        } else if is_drained && self.burst_size >= MIN_BURST_SIZE {
            Urgency::Drained
        } else if self.buffered_outcome_count > 0 {
            Urgency::Handled
        } else {
            Urgency::Skipped
        }
    }

    pub fn take_batch(&mut self, is_drained: bool) -> (Vec<DeliveryWrite>, BatchReceipt) {
        if is_drained {
            self.burst_size = 0;
        }
        (self.has_read_progress, self.write_bytes) = (false, 0);
        self.taken_batch_count += 1;
        let receipt = BatchReceipt {
            number: self.taken_batch_count,
            has_waiting_row: std::mem::take(&mut self.has_waiting_row),
            unloaded_ids: std::mem::take(&mut self.unloaded_ids),
            outcome_count: std::mem::take(&mut self.buffered_outcome_count),
        };
        (self.writes.drain(..).map(|(_, write)| write).collect(), receipt)
    }

    pub fn confirm_batch(&mut self, receipt: &BatchReceipt) {
        self.unstored_outcome_count -= receipt.outcome_count;
        for id in &receipt.unloaded_ids {
            self.loaded_ids.remove(id);
        }
    }
}
