use crate::{
    Result,
    store::{PlainStore, Tables, apply_limit, get_age, read_clock},
};
use sendoff_core::*;
use std::time::Duration;

impl Tables {
    pub fn get_head(&self) -> Position {
        self.pruned + self.log.len() as u64
    }

    pub fn has_anchor(&self, anchor: Anchor) -> bool {
        anchor.position <= self.pruned || self.log.iter().any(|entry| Anchor::from(entry) == anchor)
    }
}

#[async_trait]
impl EventLog for PlainStore {
    async fn get_bounds(&self) -> Result<Bounds> {
        let tables = self.get_snapshot();
        Ok(Bounds { pruned: tables.pruned, head: tables.get_head() })
    }

    async fn read_entries(&self, after: Position, anchor: Anchor, limit: Limit) -> Result<Page> {
        let tables = self.get_snapshot();
        if !tables.has_anchor(anchor) {
            return Err(StoreError::HistoryChanged);
        }
        let entries = apply_limit(limit, tables.log.iter().filter(|entry| entry.position > after), |entry| entry);
        let anchor = tables.log.last().map_or(Anchor { position: tables.pruned, history_id: 0 }, Anchor::from);
        Ok(Page { entries, anchor, pruned: tables.pruned, now: read_clock() })
    }

    async fn find_entries(&self, lookup: Lookup<'_>) -> Result<Vec<Entry>> {
        // A production store needs an index here.
        let is_selected = |entry: &&Entry| match lookup {
            Lookup::Ids(ids) => ids.contains(&entry.id),
            Lookup::Event(id) => entry.event.event_id() == id,
        };
        Ok(self.get_snapshot().log.iter().filter(is_selected).cloned().collect())
    }

    async fn delete_entries(&self, through: Position, age: Duration, limit: usize) -> Result<u64> {
        self.write_tables(|tables| {
            let finished = tables.consumers.values().map(Consumer::position).min().unwrap_or(0);
            let is_prunable =
                |entry: &&Entry| entry.position <= through.min(finished) && get_age(entry.stored_at) >= age;
            let count = tables.log.iter().take(limit).take_while(is_prunable).count();
            tables.log.drain(..count);
            tables.pruned += count as u64;
            count as u64
        })
        .await
    }
}
