//! What each subscriber of a worker will read next, so that one filtered page can serve several of them.

use sendoff_core::{EntryFilter, Position, TypeFilter};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// A reader that is further behind a page would find it evicted.
const MAX_DISTANCE: Position = 65_536;
/// With more, comparing each event's type with them can take the database longer than sending the event.
const MAX_PATTERN_COUNT: usize = 32;

#[derive(Default)]
pub(super) struct ReaderRegistry(Arc<Mutex<Readers>>);

#[derive(Default)]
struct Readers {
    next_id: u64,
    /// Each reader's position, and what it needs above that.
    by_id: BTreeMap<u64, (Position, EntryFilter)>,
}

/// One reader's entry in the registry, until it is dropped.
pub(super) struct ReaderRegistration {
    readers: Arc<Mutex<Readers>>,
    id: u64,
}

impl ReaderRegistry {
    pub fn register_reader(&self) -> ReaderRegistration {
        let mut readers = lock_readers(&self.0);
        readers.next_id += 1;
        ReaderRegistration { readers: self.0.clone(), id: readers.next_id }
    }

    /// The lowest position of a reader that has read up to `head`.
    pub fn find_waiting_position(&self, head: Position) -> Option<Position> {
        lock_readers(&self.0).by_id.values().map(|&(position, _)| position).filter(|&position| position >= head).min()
    }

    /// A filter that covers `required`, and that of each reader that may use a page of `count` positions above `after`.
    pub fn merge_filters(&self, after: Position, count: usize, required: Option<&EntryFilter>) -> EntryFilter {
        let readers = lock_readers(&self.0);
        let positions = after.saturating_sub(MAX_DISTANCE)..after.saturating_add(count as u64);
        let nearby = readers.by_id.values().filter(|(position, _)| positions.contains(position));
        let filters: Vec<_> = nearby.map(|(_, filter)| filter).chain(required).collect();
        let Some((&first, others)) = filters.split_first() else { return EntryFilter::all() };
        let lanes = others.iter().fold(first.lanes.clone(), |lanes, other| lanes.union(&other.lanes));
        let patterns: BTreeSet<_> = filters.iter().flat_map(|filter| filter.types.patterns()).collect();
        let types = (patterns.len() <= MAX_PATTERN_COUNT).then(|| TypeFilter::new(patterns).ok()).flatten();
        EntryFilter { types: types.unwrap_or_else(TypeFilter::all), lanes }
    }
}

impl ReaderRegistration {
    pub fn set_position(&self, position: Position, filter: EntryFilter) {
        lock_readers(&self.readers).by_id.insert(self.id, (position, filter));
    }

    /// The reader needs nothing for now.
    pub fn clear_position(&self) {
        lock_readers(&self.readers).by_id.remove(&self.id);
    }
}

impl Drop for ReaderRegistration {
    fn drop(&mut self) {
        self.clear_position();
    }
}

fn lock_readers(readers: &Mutex<Readers>) -> MutexGuard<'_, Readers> {
    readers.lock().unwrap_or_else(PoisonError::into_inner)
}

#[test]
fn merged_filter_covers_only_nearby_readers() {
    use sendoff_core::LaneFilter;
    let create_filter = |types: &[&str], lanes: &[u16]| EntryFilter {
        types: TypeFilter::new(types).unwrap(),
        lanes: LaneFilter::new(4, lanes.iter().copied()),
    };
    let registry = ReaderRegistry::default();
    let mut registrations = Vec::new();
    for (position, name, lane) in [(0, "behind", 0), (99_000, "a", 1), (100_099, "b", 2), (100_100, "ahead", 3)] {
        registrations.push_mut(registry.register_reader()).set_position(position, create_filter(&[name], &[lane]));
    }
    assert_eq!(registry.merge_filters(100_000, 100, None), create_filter(&["a", "b"], &[1, 2]));
    assert_eq!(registry.find_waiting_position(100_000), Some(100_099));
    registrations.clear();
    let required = create_filter(&["c"], &[0]);
    assert_eq!(registry.merge_filters(100_000, 100, Some(&required)), required);
}
