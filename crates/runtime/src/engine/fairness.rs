//! Shares a subscriber's executors evenly between its tenants.

use super::{Item, Origin};
use foldhash::HashMap;
use sendoff_core::{Uuid, hash_key};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::Instant,
};

/// Identifies the events of one tenant, or of one value of [`group_by`](crate::Subscriber::group_by). It is even.
pub(crate) type TenantId = u64;
pub(crate) const NO_TENANT: TenantId = 0;

/// Stored limits and pauses are named after the result.
#[inline]
pub(crate) fn hash_tenant(name: Option<&str>) -> TenantId {
    name.map_or(NO_TENANT, |name| hash_key(Some(name), Uuid::nil()) & !1 | 2)
}

/// The items that are next of their keys, by tenant.
pub(crate) struct ReadyQueues<T> {
    tenants: HashMap<TenantId, TenantQueue<T>>,
    /// The tenants that have an item and are not known to be blocked, in turn.
    rotation: VecDeque<TenantId>,
    /// When blocked tenants rejoin the rotation.
    timers: BinaryHeap<Reverse<(Instant, TenantId)>>,
    item_count: usize,
}

struct TenantQueue<T> {
    /// First attempts, and retries.
    queues: [VecDeque<Item<T>>; 2],
    /// The index of the queue to try first. It alternates, so that neither starves the other.
    preferred_index: usize,
    /// The running jobs that have one of its items.
    job_count: usize,
    last_job_number: u64,
    is_in_rotation: bool,
    timer_at: Option<Instant>,
}

impl<T> Default for TenantQueue<T> {
    fn default() -> Self {
        let queues = Default::default();
        Self { queues, preferred_index: 0, job_count: 0, last_job_number: 0, is_in_rotation: false, timer_at: None }
    }
}

impl<T> TenantQueue<T> {
    fn count_items(&self) -> usize {
        self.queues[0].len() + self.queues[1].len()
    }

    fn count_other_jobs(&self, job_number: u64) -> usize {
        self.job_count - usize::from(self.last_job_number == job_number && self.job_count > 0)
    }
}

/// An item that the job being formed could take.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub tenant: TenantId,
    pub is_retry: bool,
    /// The tenant's running jobs, apart from this one.
    pub other_job_count: usize,
}

/// What one tenant has in a dispatcher.
#[derive(Clone, Copy, Default)]
pub(super) struct TenantLoad {
    pub ready_count: usize,
    pub job_count: usize,
}

impl<T: Origin> ReadyQueues<T> {
    pub(super) fn new() -> Self {
        Self { tenants: HashMap::default(), rotation: VecDeque::new(), timers: BinaryHeap::new(), item_count: 0 }
    }

    #[inline]
    pub fn count_items(&self) -> usize {
        self.item_count
    }

    /// Whether some tenant has an item and is not known to be blocked.
    #[inline]
    pub fn has_unblocked_items(&self) -> bool {
        !self.rotation.is_empty()
    }

    pub(super) fn iterate_items(&self) -> impl Iterator<Item = &Item<T>> {
        self.tenants.values().flat_map(|tenant| tenant.queues.iter().flatten())
    }

    pub(super) fn get_load(&self, tenant: TenantId) -> TenantLoad {
        let get_load =
            |queue: &TenantQueue<T>| TenantLoad { ready_count: queue.count_items(), job_count: queue.job_count };
        self.tenants.get(&tenant).map_or_default(get_load)
    }

    pub fn count_tenants(&self) -> usize {
        self.tenants.values().filter(|queue| queue.count_items() > 0).count()
    }

    #[inline]
    pub(super) fn push_back(&mut self, item: Item<T>) {
        let (tenant, queue) = (item.tenant, self.tenants.entry(item.tenant).or_default());
        queue.queues[usize::from(item.is_retry())].push_back(item);
        self.item_count += 1;
        if !std::mem::replace(&mut queue.is_in_rotation, true) {
            self.rotation.push_back(tenant);
        }
    }

    /// Makes `item` the next of its tenant.
    pub(super) fn push_front(&mut self, item: Item<T>) {
        let (tenant, queue) = (item.tenant, self.tenants.entry(item.tenant).or_default());
        queue.preferred_index = usize::from(item.is_retry());
        queue.queues[queue.preferred_index].push_front(item);
        self.item_count += 1;
        if !std::mem::replace(&mut queue.is_in_rotation, true) {
            self.rotation.push_front(tenant);
        } else if self.rotation.back() == Some(&tenant) {
            self.rotation.rotate_right(1);
        }
    }

    /// The next item for job `job_number` that `check` lets start. Its error is the time to ask again.
    ///
    /// A job's first item is from the tenant with the fewest running jobs, or a tenant with slow handlers would end up
    /// with every executor.
    #[inline]
    pub(super) fn pop_item(
        &mut self,
        job_number: u64,
        is_first_item: bool,
        mut check: impl FnMut(Candidate) -> Result<(), Instant>,
    ) -> Option<Item<T>> {
        loop {
            let index = if is_first_item && self.rotation.len() > 1 { self.find_least_busy_index() } else { 0 };
            let tenant = self.rotation.remove(index)?;
            let queue = self.tenants.get_mut(&tenant)?;
            let mut timer_at = None;
            for queue_index in [queue.preferred_index, 1 - queue.preferred_index] {
                if queue.queues[queue_index].is_empty() {
                    continue;
                }
                let other_job_count = queue.count_other_jobs(job_number);
                if let Err(until) = check(Candidate { tenant, is_retry: queue_index == 1, other_job_count }) {
                    timer_at = Some(timer_at.map_or(until, |timer_at| until.min(timer_at)));
                    continue;
                }
                let item = queue.queues[queue_index].pop_front();
                (queue.preferred_index, queue.is_in_rotation) = (1 - queue_index, queue.count_items() > 0);
                self.rotation.extend(queue.is_in_rotation.then_some(tenant));
                self.item_count -= 1;
                return item;
            }
            queue.is_in_rotation = false;
            // An earlier timer would only make the tenant be checked, and blocked, again.
            if let Some(at) = timer_at.filter(|&at| queue.timer_at.is_none_or(|pending_at| at < pending_at)) {
                queue.timer_at = Some(at);
                self.timers.push(Reverse((at, tenant)));
            }
        }
    }

    /// It stops at the first tenant with no job, so it reads at most one tenant more than the jobs have.
    fn find_least_busy_index(&self) -> usize {
        let mut least = (usize::MAX, 0);
        for (index, tenant) in self.rotation.iter().enumerate() {
            least = least.min((self.tenants.get(tenant).map_or(0, |queue| queue.job_count), index));
            if least.0 == 0 {
                break;
            }
        }
        least.1
    }

    pub(super) fn describe_candidate(&self, item: &Item<T>, job_number: u64) -> Candidate {
        let other_job_count = self.tenants.get(&item.tenant).map_or(0, |queue| queue.count_other_jobs(job_number));
        Candidate { tenant: item.tenant, is_retry: item.is_retry(), other_job_count }
    }

    /// Job `job_number` has an item of `tenant`. True for its first; call [`end_job`](Self::end_job) once for that.
    #[inline]
    pub(super) fn start_job(&mut self, tenant: TenantId, job_number: u64) -> bool {
        let queue = self.tenants.entry(tenant).or_default();
        let is_new = std::mem::replace(&mut queue.last_job_number, job_number) != job_number;
        queue.job_count += usize::from(is_new);
        is_new
    }

    #[inline]
    pub(super) fn end_job(&mut self, tenant: TenantId) {
        if let Some(queue) = self.tenants.get_mut(&tenant) {
            queue.job_count -= 1;
        }
        self.unblock_tenant(tenant);
    }

    /// Makes the next job check `tenant` again. It is forgotten if it has no item and no job.
    #[inline]
    pub(super) fn unblock_tenant(&mut self, tenant: TenantId) {
        let Some(queue) = self.tenants.get_mut(&tenant).filter(|queue| !queue.is_in_rotation) else { return };
        if queue.count_items() > 0 {
            queue.is_in_rotation = true;
            self.rotation.push_back(tenant);
        } else if queue.job_count == 0 {
            self.tenants.remove(&tenant);
        }
    }

    pub(super) fn unblock_all(&mut self) {
        for tenant in self.tenants.keys().copied().collect::<Vec<_>>() {
            self.unblock_tenant(tenant);
        }
    }

    #[inline]
    pub(super) fn unblock_due(&mut self, now: Instant) {
        while let Some(&Reverse((at, tenant))) = self.timers.peek().filter(|Reverse((at, _))| *at <= now) {
            self.timers.pop();
            if self.tenants.get_mut(&tenant).is_some_and(|queue| queue.timer_at.take_if(|next| *next == at).is_some()) {
                self.unblock_tenant(tenant);
            }
        }
    }

    pub(super) fn get_next_timer(&self) -> Option<Instant> {
        self.timers.peek().map(|&Reverse((at, _))| at)
    }

    /// Removes the matching items. `matches` gets each tenant's items in order, and whether that tenant is blocked.
    pub(super) fn extract_items(&mut self, mut matches: impl FnMut(&Item<T>, bool) -> bool) -> Vec<Item<T>> {
        let mut extracted = Vec::new();
        for tenant in self.tenants.values_mut() {
            for queue in &mut tenant.queues {
                for item in std::mem::take(queue) {
                    if matches(&item, !tenant.is_in_rotation) { extracted.push(item) } else { queue.push_back(item) }
                }
            }
            tenant.is_in_rotation &= tenant.count_items() > 0;
        }
        self.item_count -= extracted.len();
        self.tenants.retain(|_, queue| queue.count_items() > 0 || queue.job_count > 0);
        self.rotation.retain(|tenant| self.tenants.get(tenant).is_some_and(|queue| queue.is_in_rotation));
        extracted
    }
}
