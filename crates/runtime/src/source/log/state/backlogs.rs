//! The key queues that have rows to load, by tenant, so that each tenant gets an even share of the window.

use crate::engine::{Item, Origin, TenantId};
use foldhash::HashMap;
use sendoff_core::OrderingKey;
use std::collections::VecDeque;

/// A tenant's id, plus 1 for its retries. Those may be throttled, and must not keep its other rows from loading.
pub(super) type BacklogId = TenantId;
/// For the queues that a lane had when it was acquired, until their first row is read. It has no share to exceed.
pub(super) const UNKNOWN_BACKLOG: BacklogId = BacklogId::MAX;

pub(super) fn get_backlog_id(item: &Item<impl Origin>) -> BacklogId {
    item.tenant | u64::from(item.is_retry())
}

pub(super) struct Backlogs {
    backlogs: HashMap<BacklogId, Backlog>,
    /// The backlogs that have a key and are within their share, in turn.
    rotation: VecDeque<BacklogId>,
    key_count: usize,
    /// The weight that all backlogs share.
    max_weight: usize,
    /// With one tenant there is nothing to share.
    pub has_tenants: bool,
}

#[derive(Default)]
struct Backlog {
    keys: VecDeque<OrderingKey>,
    /// The weight of its rows in the window.
    loaded_weight: usize,
    is_in_rotation: bool,
}

impl Backlogs {
    pub fn new(max_weight: usize) -> Self {
        Self { backlogs: HashMap::default(), rotation: VecDeque::new(), key_count: 0, max_weight, has_tenants: false }
    }

    /// Whether [`pop_key`](Self::pop_key) may have one.
    #[inline]
    pub fn has_loadable_keys(&self) -> bool {
        !self.rotation.is_empty()
    }

    pub fn has_keys(&self) -> bool {
        self.key_count > 0
    }

    /// Half of the weight stays free for the tenants that come next.
    fn get_share(&self, id: BacklogId) -> usize {
        if !self.has_tenants || id == UNKNOWN_BACKLOG {
            usize::MAX
        } else {
            (self.max_weight / 2 / self.backlogs.len().max(2)).max(1)
        }
    }

    pub fn has_capacity(&self, id: BacklogId) -> bool {
        self.backlogs.get(&id).is_none_or(|backlog| backlog.loaded_weight < self.get_share(id))
    }

    pub fn push_key(&mut self, id: BacklogId, key: OrderingKey) {
        self.backlogs.entry(id).or_default().keys.push_back(key);
        self.key_count += 1;
        self.update_backlog(id);
    }

    /// Puts back a key that was popped and not loaded.
    pub fn restore_key(&mut self, id: BacklogId, key: OrderingKey) {
        self.backlogs.entry(id).or_default().keys.push_front(key);
        self.key_count += 1;
        self.update_backlog(id);
    }

    /// The oldest key of the next backlog. `planned_counts` has the keys that this fetch has taken from each.
    pub fn pop_key(&mut self, planned_counts: &mut HashMap<BacklogId, usize>) -> Option<OrderingKey> {
        let id = self.rotation.pop_front()?;
        let share = self.get_share(id);
        let backlog = self.backlogs.get_mut(&id)?;
        let key = backlog.keys.pop_front()?;
        self.key_count -= 1;
        let planned_count = planned_counts.entry(id).or_default();
        *planned_count += 1;
        backlog.is_in_rotation = !backlog.keys.is_empty() && backlog.loaded_weight + *planned_count < share;
        self.rotation.extend(backlog.is_in_rotation.then_some(id));
        Some(key)
    }

    pub fn add_weight(&mut self, id: BacklogId, weight: usize) {
        self.backlogs.entry(id).or_default().loaded_weight += weight;
    }

    pub fn subtract_weight(&mut self, id: BacklogId, weight: usize) {
        if let Some(backlog) = self.backlogs.get_mut(&id) {
            backlog.loaded_weight -= weight;
        }
        self.update_backlog(id);
    }

    /// Returns the backlog to the rotation when half of its share is free, so that each fetch loads many rows.
    pub fn update_backlog(&mut self, id: BacklogId) {
        let share = self.get_share(id);
        let Some(backlog) = self.backlogs.get_mut(&id).filter(|backlog| !backlog.is_in_rotation) else { return };
        if backlog.keys.is_empty() && backlog.loaded_weight == 0 {
            self.backlogs.remove(&id);
        } else if !backlog.keys.is_empty() && backlog.loaded_weight <= share / 2 {
            backlog.is_in_rotation = true;
            self.rotation.push_back(id);
        }
    }
}
