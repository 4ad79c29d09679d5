//! The items that a subscriber has in memory, and the rule that only one job at a time has a key.

use super::{Item, NO_TENANT, Origin, fairness::ReadyQueues};
use foldhash::HashMap;
use sendoff_core::{Envelope, OrderingKey};
use std::collections::{VecDeque, hash_map::Entry};

/// Each item is in exactly one of `incoming`, `ready`, an active key's `waiting`, and `jobs`.
pub(crate) struct Window<T> {
    /// In the order of the source, and not yet checked against their key.
    pub incoming: VecDeque<Item<T>>,
    /// The running job of each executor; empty if it has none.
    pub jobs: Vec<Vec<Item<T>>>,
    /// Each is the next of its key.
    pub ready: ReadyQueues<T>,
    /// An item with a tenant has been in the window.
    pub has_tenants: bool,
    /// The keys that have an item in `ready` or in a job.
    active_keys: HashMap<OrderingKey, ActiveKey<T>>,
}

struct ActiveKey<T> {
    /// The executor whose job has the key; `None` while its next item is in `ready`.
    executor: Option<usize>,
    waiting: VecDeque<Item<T>>,
    /// `waiting` leaves the window when the job ends.
    holds_waiting: bool,
}

impl<T> Default for ActiveKey<T> {
    fn default() -> Self {
        Self { executor: None, waiting: VecDeque::new(), holds_waiting: false }
    }
}

/// What a source has in memory.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub(crate) struct WindowSize {
    pub count: usize,
    pub bytes: usize,
}

impl WindowSize {
    #[inline]
    pub fn add_event(&mut self, event: &Envelope) {
        self.count += 1;
        self.bytes += event.size();
    }

    #[inline]
    pub fn subtract_event(&mut self, event: &Envelope) {
        self.count -= 1;
        self.bytes -= event.size();
    }
}

impl<T: Origin> Window<T> {
    pub(super) fn new(executor_count: usize) -> Self {
        Self {
            incoming: VecDeque::new(),
            jobs: (0..executor_count).map(|_| Vec::new()).collect(),
            ready: ReadyQueues::new(),
            has_tenants: false,
            active_keys: HashMap::default(),
        }
    }

    pub fn iterate_items(&self) -> impl Iterator<Item = &Item<T>> {
        let waiting = self.active_keys.values().flat_map(|active| &active.waiting);
        self.incoming.iter().chain(self.ready.iterate_items()).chain(waiting).chain(self.jobs.iter().flatten())
    }

    pub fn count_jobs(&self) -> usize {
        self.jobs.iter().filter(|job| !job.is_empty()).count()
    }

    #[inline]
    pub fn push_incoming(&mut self, item: Item<T>) {
        self.has_tenants |= item.tenant != NO_TENANT;
        self.incoming.push_back(item);
    }

    /// Whether a free executor may find an item to run.
    #[inline]
    pub fn has_candidates(&self) -> bool {
        !self.incoming.is_empty() || self.ready.count_items() > 0
    }

    pub fn is_key_active(&self, key: OrderingKey) -> bool {
        self.active_keys.contains_key(&key)
    }

    /// Adds an item ahead of the `incoming` items of its key.
    #[inline]
    pub fn resume_item(&mut self, item: Item<T>) {
        self.has_tenants |= item.tenant != NO_TENANT;
        match item.key.map(|key| self.active_keys.entry(key)) {
            Some(Entry::Occupied(mut active)) => active.get_mut().waiting.push_back(item),
            Some(Entry::Vacant(vacant)) => {
                vacant.insert(ActiveKey::default());
                self.ready.push_back(item);
            }
            None => self.ready.push_back(item),
        }
    }

    /// Removes the matching items that are in no job. `matches` must agree for all items of a key.
    pub fn extract_unstarted(&mut self, matches: impl Fn(&Item<T>) -> bool) -> Vec<Item<T>> {
        let mut extracted = self.ready.extract_items(|item, _| matches(item));
        let waiting = self.active_keys.values_mut().map(|active| &mut active.waiting);
        for queue in std::iter::once(&mut self.incoming).chain(waiting) {
            for item in std::mem::take(queue) {
                if matches(&item) { extracted.push(item) } else { queue.push_back(item) }
            }
        }
        for key in extracted.iter().filter_map(|item| item.key) {
            if self.active_keys.get(&key).is_some_and(|active| active.executor.is_none()) {
                self.active_keys.remove(&key);
            }
        }
        extracted
    }

    /// Removes ready items, each with the items that wait for its key. `matches` gets those, each tenant's in order, and
    /// whether that tenant is blocked.
    pub fn extract_ready_keys(
        &mut self,
        mut matches: impl FnMut(&Item<T>, &VecDeque<Item<T>>, bool) -> bool,
    ) -> Vec<VecDeque<Item<T>>> {
        let no_items = VecDeque::new();
        let heads = self.ready.extract_items(|item, is_blocked| {
            let active = item.key.and_then(|key| self.active_keys.get(&key));
            matches(item, active.map_or(&no_items, |active| &active.waiting), is_blocked)
        });
        let attach_waiting = |head: Item<T>| {
            let active = head.key.and_then(|key| self.active_keys.remove(&key));
            let mut items = active.map_or_default(|active| active.waiting);
            items.push_front(head);
            items
        };
        heads.into_iter().map(attach_waiting).collect()
    }

    /// The keys for whose running job the items that `matches` selects wait, each with the executor of that job.
    pub fn list_contended_keys(&self, matches: impl Fn(&VecDeque<Item<T>>) -> bool) -> Vec<(OrderingKey, usize)> {
        let contended = self.active_keys.iter().filter(|(_, active)| matches(&active.waiting));
        contended.filter_map(|(&key, active)| Some((key, active.executor?))).collect()
    }

    pub fn take_waiting(&mut self, key: OrderingKey) -> VecDeque<Item<T>> {
        self.active_keys.get_mut(&key).map_or_default(|active| std::mem::take(&mut active.waiting))
    }

    /// Makes the waiting items of `key` leave the window when the job that has the key ends.
    pub fn hold_waiting_after_job(&mut self, key: OrderingKey) {
        self.active_keys.entry(key).or_default().holds_waiting = true;
    }

    /// The next item of the key that the job of `executor` ends with, if `may_start` accepts it.
    #[inline]
    pub(super) fn pop_key_run(
        &mut self,
        executor: usize,
        may_start: impl FnOnce(&ReadyQueues<T>, &Item<T>) -> bool,
    ) -> Option<Item<T>> {
        let active = self.active_keys.get_mut(&self.jobs[executor].last()?.key?)?;
        let holds_waiting = active.holds_waiting;
        active.waiting.pop_front_if(|next| !holds_waiting && !next.runs_alone && may_start(&self.ready, next))
    }

    /// `item` has left `ready` for the job of `executor`.
    #[inline]
    pub(super) fn assign_key(&mut self, item: &Item<T>, executor: usize) {
        if let Some(key) = item.key {
            self.active_keys.entry(key).or_default().executor = Some(executor);
        }
    }

    /// Reserves the key of `item` for `executor` and returns the item, or leaves it waiting for that key.
    #[inline]
    pub(super) fn reserve_key(&mut self, item: Item<T>, executor: usize, allows_key_runs: bool) -> Option<Item<T>> {
        match item.key.map(|key| self.active_keys.entry(key)) {
            None => {}
            Some(Entry::Vacant(vacant)) => {
                vacant.insert(ActiveKey { executor: Some(executor), ..ActiveKey::default() });
            }
            Some(Entry::Occupied(active)) => {
                let active = active.into_mut();
                let extends_run = allows_key_runs && active.executor == Some(executor) && active.waiting.is_empty();
                if !extends_run {
                    active.waiting.push_back(item);
                    return None;
                }
            }
        }
        Some(item)
    }

    pub(super) fn has_key_in_job(&self, key: Option<OrderingKey>, executor: usize) -> bool {
        key.is_some() && self.jobs[executor].iter().any(|item| item.key == key)
    }

    /// Puts back an item that was taken for the job of `executor` and not added to it.
    pub(super) fn unreserve_item(&mut self, item: Item<T>, executor: usize) {
        if self.has_key_in_job(item.key, executor) {
            return self.requeue_item(item);
        }
        if let Some(key) = item.key {
            self.active_keys.entry(key).or_default().executor = None;
        }
        self.ready.push_front(item);
    }

    /// Makes `item` the next of its key, which a job still has.
    pub(super) fn requeue_item(&mut self, item: Item<T>) {
        match item.key {
            Some(key) => self.active_keys.entry(key).or_default().waiting.push_front(item),
            None => self.ready.push_front(item),
        }
    }

    /// Passes a key that `executor` has to its next item. If the key becomes inactive instead, returns the items that
    /// must leave the window, which may be none.
    #[inline]
    pub(super) fn release_key(&mut self, key: OrderingKey, executor: usize) -> Option<VecDeque<Item<T>>> {
        let Entry::Occupied(mut entry) = self.active_keys.entry(key) else { return None };
        let active = entry.get_mut();
        if active.executor != Some(executor) {
            return None;
        }
        if !active.holds_waiting
            && let Some(next) = active.waiting.pop_front()
        {
            active.executor = None;
            self.ready.push_back(next);
            return None;
        }
        Some(entry.remove().waiting)
    }
}
