//! Merges `Delayed` rows with the log, so that a key's events run by due time and then by position.
//!
//! A row that is due at `T` is loaded only when its lane has read every event that was stored before `T`. An event
//! that was stored at or after `T` starts only when that row has been loaded.

use super::{LogItem, checkpoint_tracker::CheckpointTracker};
use sendoff_core::{FailureState, Lane, OffsetDateTime, Position};
use std::collections::VecDeque;

pub(super) struct DelayedRows {
    /// By lane number; `None` unless the lane is active.
    lanes: Vec<Option<LaneDelays>>,
    /// Every event that was committed before this time is at or below this position.
    horizon: Option<(OffsetDateTime, Position)>,
    /// Whether [`plan_fetch`](Self::plan_fetch) has a lane.
    is_loadable: bool,
}

struct LaneDelays {
    /// No row that is outside the window is due before this. `None` if there is no such row.
    next_due_at: Option<OffsetDateTime>,
    /// The earliest due time of the rows in the write buffer.
    buffered_due_at: Option<OffsetDateTime>,
    /// The lane has read every event that was stored before this time.
    read_until: OffsetDateTime,
}

impl LaneDelays {
    /// The due time up to which stored rows may be loaded, if there may be any.
    fn get_load_limit(&self) -> Option<OffsetDateTime> {
        let next_due_at = self.next_due_at?;
        let is_stored = self.buffered_due_at.is_none_or(|buffered_due_at| next_due_at < buffered_due_at);
        (is_stored && next_due_at <= self.read_until)
            .then(|| get_earliest(Some(self.read_until), self.buffered_due_at))?
    }
}

fn get_earliest(first: Option<OffsetDateTime>, second: Option<OffsetDateTime>) -> Option<OffsetDateTime> {
    first.into_iter().chain(second).min()
}

impl DelayedRows {
    pub fn new(lane_count: usize) -> Self {
        Self { lanes: (0..lane_count).map(|_| None).collect(), horizon: None, is_loadable: false }
    }

    /// Until its first fetch, the lane may have a row of any due time.
    pub fn add_lane(&mut self, lane: Lane) {
        let earliest = OffsetDateTime::UNIX_EPOCH;
        self.lanes[usize::from(lane)] =
            Some(LaneDelays { next_due_at: Some(earliest), buffered_due_at: None, read_until: earliest });
        self.is_loadable = true;
        // The lane may be past the current horizon, and then no read would apply that to it.
        self.horizon = None;
    }

    pub fn remove_lane(&mut self, lane: Lane) {
        self.lanes[usize::from(lane)] = None;
        self.update_loadable();
    }

    fn iterate_lanes(&self) -> impl Iterator<Item = (Lane, &LaneDelays)> {
        (0..).zip(&self.lanes).filter_map(|(lane, delays)| Some((lane, delays.as_ref()?)))
    }

    fn update_loadable(&mut self) {
        self.is_loadable = self.lanes.iter().flatten().any(|delays| delays.get_load_limit().is_some());
    }

    #[inline]
    pub fn is_loadable(&self) -> bool {
        self.is_loadable
    }

    /// The earliest time at which a row outside the window may be due.
    pub fn get_next_due_at(&self) -> Option<OffsetDateTime> {
        self.iterate_lanes().filter_map(|(_, delays)| delays.next_due_at).min()
    }

    /// Whether an event of `lane` that was stored at `stored_at` must wait for a row to be loaded.
    #[inline]
    pub fn blocks_event(&self, lane: Lane, stored_at: OffsetDateTime) -> bool {
        self.lanes[usize::from(lane)].as_ref().is_some_and(|delays| {
            delays.next_due_at.is_some_and(|due_at| due_at <= stored_at && due_at <= delays.read_until)
        })
    }

    /// The write buffer has a new row. [`record_read`](Self::record_read) follows.
    pub fn add_row(&mut self, lane: Lane, due_at: OffsetDateTime) {
        if let Some(delays) = &mut self.lanes[usize::from(lane)] {
            delays.next_due_at = get_earliest(delays.next_due_at, Some(due_at));
            delays.buffered_due_at = get_earliest(delays.buffered_due_at, Some(due_at));
        }
    }

    /// A batch has taken the write buffer. No fetch runs until that batch is stored.
    pub fn take_batch(&mut self) {
        for delays in self.lanes.iter_mut().flatten() {
            delays.buffered_due_at = None;
        }
        self.update_loadable();
    }

    /// Every event that was stored before `time` is at or below `position`.
    pub fn record_read(&mut self, tracker: &CheckpointTracker, time: OffsetDateTime, position: Position) {
        for (lane, owned) in tracker.iterate_active_lanes() {
            let Some(delays) = &mut self.lanes[usize::from(lane)] else { continue };
            for (time, position) in self.horizon.into_iter().chain([(time, position)]) {
                if owned.read_position >= position {
                    delays.read_until = delays.read_until.max(time);
                }
            }
        }
        self.update_loadable();
    }

    /// [`record_read`](Self::record_read), for a position that the lanes may not have reached yet.
    pub fn set_horizon(&mut self, tracker: &CheckpointTracker, time: OffsetDateTime, head: Position) {
        self.horizon = Some((time, head));
        self.record_read(tracker, time, head);
    }

    /// The time from which a new horizon lets more rows be loaded.
    pub fn get_next_horizon_at(&self) -> Option<OffsetDateTime> {
        let is_covered = |due_at| self.horizon.is_some_and(|(time, _)| due_at <= time);
        let get_uncovered =
            |delays: &LaneDelays| delays.next_due_at.filter(|&at| at > delays.read_until && !is_covered(at));
        self.lanes.iter().flatten().filter_map(get_uncovered).min()
    }

    /// The lanes to fetch, and the due time up to which all of them may be loaded.
    pub fn plan_fetch(&self) -> Option<(Vec<Lane>, OffsetDateTime)> {
        let limits = self.iterate_lanes().filter_map(|(lane, delays)| Some((lane, delays.get_load_limit()?)));
        let (lanes, limits): (Vec<_>, Vec<_>) = limits.unzip();
        Some((lanes, limits.into_iter().min()?))
    }

    /// At the store's time `now`, the next stored row of `lanes` outside the window was due at `next_due_at`.
    pub fn record_fetch(&mut self, lanes: &[Lane], next_due_at: Option<OffsetDateTime>, now: OffsetDateTime) {
        for &lane in lanes {
            let Some(delays) = &mut self.lanes[usize::from(lane)] else { continue };
            delays.next_due_at = get_earliest(next_due_at, delays.buffered_due_at);
            // If the store's clock was set back, no event may wait for a row that is no longer due.
            delays.read_until = delays.read_until.min(now);
        }
        self.horizon = self.horizon.filter(|&(time, _)| time <= now);
        self.update_loadable();
    }
}

/// Inserts the items of delayed `rows` into `incoming`, by due time. The items of one lane keep their order.
pub(super) fn merge_by_due_time(incoming: &mut VecDeque<LogItem>, rows: Vec<LogItem>, lane_count: usize) {
    // `stored_at` can fall as positions rise, and the order of the log must win.
    let mut latest_stored_at = vec![OffsetDateTime::UNIX_EPOCH; lane_count];
    let mut get_sort_key = |item: &LogItem| {
        let entry = &item.origin.entry;
        if item.status.as_ref().is_some_and(|status| status.state == FailureState::Delayed) {
            return (entry.event.deliver_at().unwrap_or(entry.stored_at), false);
        }
        let latest = &mut latest_stored_at[usize::from(item.origin.lane)];
        *latest = entry.stored_at.max(*latest);
        (*latest, true)
    };
    let mut keyed: Vec<_> = incoming.drain(..).chain(rows).map(|item| (get_sort_key(&item), item)).collect();
    keyed.sort_by_key(|&(sort_key, _)| sort_key);
    incoming.extend(keyed.into_iter().map(|(_, item)| item));
}

#[test]
fn lane_that_is_acquired_after_a_horizon_requests_another() {
    let due_at = OffsetDateTime::UNIX_EPOCH + time::Duration::HOUR;
    let (mut delays, now) = (DelayedRows::new(1), due_at + time::Duration::SECOND);
    delays.set_horizon(&CheckpointTracker::new(1), now, 7);
    delays.add_lane(0);
    delays.record_fetch(&[0], Some(due_at), now);
    assert_eq!(delays.get_next_horizon_at(), Some(due_at));
}
