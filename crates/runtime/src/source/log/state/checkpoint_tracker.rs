//! The lanes that this worker owns, and which positions each of them has finished.

use sendoff_core::{Entry, Lane, LaneCommit, LaneState, LastEvent, Position, Progress, WorkerId};
use std::time::Instant;

pub(super) struct CheckpointTracker {
    /// By lane number.
    lanes: Vec<Option<OwnedLane>>,
}

pub(super) struct OwnedLane {
    lease: LaneLease,
    /// What was finished when the lane was acquired.
    inherited: Progress,
    /// What was finished when the lane was acquired, or when the subscriber's types last changed.
    pub baseline: Progress,
    /// Every position up to this one is finished, is an item, or is in `abandoned`.
    pub read_position: Position,
    /// The lane is finished through this position as of the last commit.
    committed_position: Position,
    /// The highest position that has had an outcome or a row here.
    highest_position: Position,
    /// The next commit must include the lane.
    pub is_dirty: bool,
    processed_count: u64,
    last_entry: Option<Entry>,
    /// To store with the next commit.
    pub consumer_state: Option<String>,
    /// It starts no more jobs, and is released when its last one has ended.
    pub is_retiring: bool,
    /// The positions of items that are left for the next owner.
    pub abandoned: Vec<Position>,
}

struct LaneLease {
    token: i64,
    /// Every version up to the acquired one, and those that commits have returned since.
    seen_versions: Progress,
    /// When a commit returned the highest of them. `None` if acquiring the lane did.
    version_seen_at: Option<Instant>,
}

impl CheckpointTracker {
    pub fn new(lane_count: usize) -> Self {
        Self { lanes: (0..lane_count).map(|_| None).collect() }
    }

    #[inline]
    pub fn count_lanes(&self) -> usize {
        self.lanes.len()
    }

    pub fn add_lane(&mut self, state: &LaneState) -> &mut OwnedLane {
        let position = state.finished.position();
        let seen_versions = Progress::through(state.version);
        self.lanes[usize::from(state.lane)].insert(OwnedLane {
            lease: LaneLease { token: state.token, seen_versions, version_seen_at: None },
            inherited: state.finished.clone(),
            baseline: state.finished.clone(),
            read_position: position,
            committed_position: position,
            highest_position: 0,
            is_dirty: false,
            processed_count: state.processed,
            last_entry: None,
            consumer_state: None,
            is_retiring: false,
            abandoned: Vec::new(),
        })
    }

    pub fn remove_lane(&mut self, lane: Lane) {
        self.lanes[usize::from(lane)] = None;
    }

    #[inline]
    pub fn get_lane(&self, lane: Lane) -> Option<&OwnedLane> {
        self.lanes.get(usize::from(lane))?.as_ref()
    }

    /// The lane, if it is owned and not retiring.
    #[inline]
    pub fn get_active_lane(&self, lane: Lane) -> Option<&OwnedLane> {
        self.get_lane(lane).filter(|owned| !owned.is_retiring)
    }

    #[inline]
    pub fn get_lane_mut(&mut self, lane: Lane) -> &mut OwnedLane {
        self.lanes[usize::from(lane)].as_mut().expect("a lane is released only after its last item has left the window")
    }

    pub fn iterate_lanes(&self) -> impl Iterator<Item = (Lane, &OwnedLane)> {
        (0..).zip(&self.lanes).filter_map(|(lane, owned)| Some((lane, owned.as_ref()?)))
    }

    pub fn iterate_active_lanes(&self) -> impl Iterator<Item = (Lane, &OwnedLane)> {
        self.iterate_lanes().filter(|(_, owned)| !owned.is_retiring)
    }

    /// Moves the active lanes that had read up to a position in `after..through` to `through`. False if there was none.
    pub fn advance_reads(&mut self, after: Position, through: Position) -> bool {
        let mut has_advanced = false;
        for owned in self.lanes.iter_mut().flatten().filter(|owned| !owned.is_retiring) {
            if (after..through).contains(&owned.read_position) {
                owned.read_position = owned.inherited.finished_after(through);
                has_advanced = true;
            }
        }
        has_advanced
    }

    /// Whether `stored`, requested at `requested_at`, shows every owned lane with its lease and all of its commits.
    pub fn matches_stored_lanes(&self, stored: &[LaneState], worker_id: WorkerId, requested_at: Instant) -> bool {
        stored.len() == self.lanes.len()
            && self.iterate_lanes().all(|(lane, OwnedLane { lease, .. })| {
                let stored = &stored[usize::from(lane)];
                let is_rewound = stored.version < lease.seen_versions.highest()
                    && lease.version_seen_at.is_none_or(|seen_at| seen_at < requested_at);
                stored.owner == Some(worker_id) && stored.token == lease.token && !is_rewound
            })
    }

    /// Records the `versions` that the store gave `lanes`. False if that shows an undone commit.
    ///
    /// A commit that was sent before another returned has a stale `min_version`, so the store accepts it after a
    /// restore that undid the other. It then raises the lane to a version that the undone commit returned too.
    pub fn record_versions(&mut self, lanes: &[LaneCommit], versions: &[u64], now: Instant) -> bool {
        for (commit, &version) in lanes.iter().zip(versions) {
            let Some(OwnedLane { lease, .. }) = &mut self.lanes[usize::from(commit.lane)] else { continue };
            if lease.seen_versions.contains(version) {
                return false;
            }
            if version > lease.seen_versions.highest() {
                lease.version_seen_at = Some(now);
            }
            lease.seen_versions.merge(&Progress::from_positions([version]));
        }
        true
    }
}

impl OwnedLane {
    /// Whether the lane takes `position` from a page that starts above `after`. A lane that was acquired during the
    /// read may be behind that page, and must not skip ahead.
    #[inline]
    pub fn needs_position(&self, after: Position, position: Position) -> bool {
        (after..position).contains(&self.read_position) && !self.inherited.contains(position)
    }

    /// `position` has an outcome or a row.
    #[inline]
    pub fn record_position(&mut self, position: Position) {
        self.highest_position = self.highest_position.max(position);
        self.is_dirty = true;
    }

    #[inline]
    pub fn record_handled(&mut self, entry: Entry) {
        self.record_position(entry.position);
        self.processed_count += 1;
        self.last_entry = Some(entry);
    }

    /// Everything that was read, except `unfinished` and the abandoned positions. Gaps above `highest_position` would
    /// only describe the events of other lanes, so it ends at the first of them.
    pub fn get_finished(&self, mut unfinished: Vec<Position>) -> Progress {
        unfinished.extend(&self.abandoned);
        let first_gap = unfinished.iter().copied().filter(|&position| position > self.highest_position).min();
        let end = first_gap.unwrap_or(self.read_position + 1);
        unfinished.retain(|&position| position < end);
        unfinished.sort_unstable();
        let starts = std::iter::once(1).chain(unfinished.iter().map(|position| position + 1));
        let ends = unfinished.iter().copied().chain([end]);
        Progress::from_ranges(starts.zip(ends).map(|(start, end)| start..end))
    }

    /// A commit that stores nothing but `finished`.
    pub fn build_commit(&self, lane: Lane, finished: Progress) -> LaneCommit {
        LaneCommit { lane, token: self.lease.token, min_version: self.get_version(), finished, ..LaneCommit::default() }
    }

    pub fn get_version(&self) -> u64 {
        self.lease.seen_versions.highest()
    }

    /// The commit of everything that has changed; `None` if nothing has.
    pub fn take_commit(&mut self, lane: Lane, finished: Progress) -> Option<LaneCommit> {
        if !std::mem::take(&mut self.is_dirty) && finished.position() <= self.committed_position {
            return None;
        }
        self.committed_position = finished.position();
        Some(LaneCommit {
            processed: self.processed_count,
            last_event: self.last_entry.take().as_ref().map(LastEvent::from),
            consumer_state: self.consumer_state.take(),
            ..self.build_commit(lane, finished)
        })
    }
}
