//! Requests the next page of a backlog before the current one has arrived, so that the store never waits for the reader.

use super::{context::Session, log_cache::Read};
use sendoff_core::{EntryFilter, Position};
use tokio::task::JoinSet;

#[derive(Default)]
pub(super) struct ReadAhead {
    /// The position counts of the last two pages. If they are equal, the next page probably has that count too.
    page_lengths: [u64; 2],
    /// Aborted with the reader.
    tasks: JoinSet<()>,
}

impl ReadAhead {
    pub fn record_page(&mut self, position_count: u64) {
        self.page_lengths = [self.page_lengths[1], position_count];
    }

    /// Starts the read that will follow `current`, if a whole page lies between that and `head`.
    pub fn start_next_read(&mut self, session: &Session, current: &Read, filter: &EntryFilter, head: Position) {
        while let Some(result) = self.tasks.try_join_next() {
            if let Some(panic) = result.err().and_then(|error| error.try_into_panic().ok()) {
                std::panic::resume_unwind(panic);
            }
        }
        let [previous_length, length] = self.page_lengths;
        if length == 0 || length != previous_length || current.after + 2 * length > head {
            return;
        }
        let next = session.cache.find_or_add_read(current.after + length, filter);
        if !next.has_page() {
            let (log, cache) = (session.log.clone(), session.cache.clone());
            // After an error, the reader repeats the read and reports that.
            self.tasks.spawn(async move { drop(cache.fetch_page(&*log.store, &next).await) });
        }
    }
}
