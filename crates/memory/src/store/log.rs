use super::{budget::Budget, clock::get_elapsed};
use sendoff_core::{Anchor, Bounds, Entry, Limit, Lookup, OutboxId, Position, Tombstone};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};
use time::OffsetDateTime;
use uuid::Uuid;

/// The committed events.
#[derive(Default)]
pub(super) struct Log {
    /// Each with the time of its commit.
    entries: VecDeque<(Entry, OffsetDateTime)>,
    pruned: Position,
    /// The start of each run of consecutive ids at consecutive positions. A single writer makes a single run.
    id_runs: BTreeMap<OutboxId, Position>,
    /// Updated by the lookups that need it, so that a commit does not pay for an index.
    by_event_id: BTreeSet<(Uuid, Position)>,
    indexed_through: Position,
}

impl Log {
    pub(super) fn get_bounds(&self) -> Bounds {
        Bounds { pruned: self.pruned, head: self.pruned + self.entries.len() as u64 }
    }

    pub(super) fn get_head_anchor(&self) -> Anchor {
        self.entries.back().map_or(Anchor { position: self.pruned, history_id: 0 }, |(last, _)| last.into())
    }

    pub(super) fn has_anchor(&self, anchor: Anchor) -> bool {
        anchor.position <= self.pruned || self.get_by_position(anchor.position).map(Anchor::from) == Some(anchor)
    }

    /// Assigns the next positions to `staged`.
    pub(super) fn append(&mut self, staged: Vec<Entry>, now: OffsetDateTime) {
        for (mut entry, position) in staged.into_iter().zip(self.get_bounds().head + 1..) {
            if self.entries.back().is_none_or(|(last, _)| last.id + 1 != entry.id) {
                self.id_runs.insert(entry.id, position);
            }
            entry.position = position;
            self.entries.push_back((entry, now));
        }
    }

    pub(super) fn iter_after(&self, position: Position) -> impl ExactSizeIterator<Item = &Entry> {
        let skipped_count = position.saturating_sub(self.pruned).min(self.entries.len() as u64);
        self.entries.range(skipped_count as usize..).map(|(entry, _)| entry)
    }

    pub(super) fn read_entries(&self, after: Position, limit: Limit) -> Vec<Entry> {
        let entries = self.iter_after(after);
        let mut budget = Budget::new(limit);
        let mut page = Vec::with_capacity(entries.len().min(limit.count));
        page.extend(entries.take_while(|entry| budget.try_admit(entry)).cloned());
        page
    }

    fn get_by_position(&self, position: Position) -> Option<&Entry> {
        self.iter_after(position - 1).next().filter(|entry| entry.position == position)
    }

    pub(super) fn write_tombstone(&mut self, id: OutboxId, tombstone: Tombstone) {
        if let Some(position) = self.get_by_id(id).map(|entry| entry.position) {
            let (entry, _) = &mut self.entries[(position - self.pruned - 1) as usize];
            entry.event = tombstone.apply_to(&entry.event);
        }
    }

    pub(super) fn get_by_id(&self, id: OutboxId) -> Option<&Entry> {
        let (first_id, first_position) = self.id_runs.range(..=id).next_back()?;
        self.get_by_position(first_position.checked_add(id.abs_diff(*first_id))?).filter(|entry| entry.id == id)
    }

    pub(super) fn find_entries(&mut self, lookup: Lookup<'_>) -> Vec<Entry> {
        let positions: BTreeSet<Position> = match lookup {
            Lookup::Ids(ids) => ids.iter().filter_map(|&id| self.get_by_id(id)).map(|entry| entry.position).collect(),
            Lookup::Event(id) => {
                self.update_event_index();
                self.by_event_id.range((id, 0)..=(id, Position::MAX)).map(|&(_, position)| position).collect()
            }
        };
        positions.into_iter().filter_map(|position| self.get_by_position(position)).cloned().collect()
    }

    fn update_event_index(&mut self) {
        let unindexed = self.iter_after(self.indexed_through);
        let index_keys: Vec<_> = unindexed.map(|entry| (entry.event.event_id(), entry.position)).collect();
        self.by_event_id.extend(index_keys);
        self.indexed_through = self.get_bounds().head;
    }

    pub(super) fn prune(&mut self, through: Position, age: Duration, limit: usize, now: OffsetDateTime) -> u64 {
        let pruned_before = self.pruned;
        while self.pruned < through.min(pruned_before.saturating_add(limit as u64))
            && let Some((entry, _)) =
                self.entries.pop_front_if(|(_, committed_at)| get_elapsed(*committed_at, now) >= age)
        {
            self.pruned = entry.position;
            self.by_event_id.remove(&(entry.event.event_id(), entry.position));
            self.id_runs.remove(&entry.id);
            if let Some((next, _)) = self.entries.front() {
                self.id_runs.insert(next.id, next.position);
            }
        }
        self.pruned - pruned_before
    }
}
