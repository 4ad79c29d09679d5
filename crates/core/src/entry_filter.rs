use crate::{Envelope, Lane, TypeFilter, hash_key, select_lane};

/// The entries that a [`Scan`](crate::Scan) must return: those that have one of `types` and are in one of `lanes`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the type's description names both fields")]
pub struct EntryFilter {
    pub types: TypeFilter,
    pub lanes: LaneFilter,
}

impl EntryFilter {
    /// Every entry.
    pub fn all() -> Self {
        Self { types: TypeFilter::all(), lanes: LaneFilter::all() }
    }

    /// Whether a scan must return `event`.
    #[inline]
    pub fn matches(&self, event: &Envelope) -> bool {
        self.types.matches(event.event_type())
            && (self.lanes.is_all() || self.lanes.matches(hash_key(event.key(), event.event_id())))
    }

    /// True only if it matches every entry that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.types.covers(&other.types) && self.lanes.covers(&other.lanes)
    }
}

/// A set of [key hashes](hash_key): those that [select](select_lane) some of a consumer's lanes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LaneFilter(Vec<bool>);

impl LaneFilter {
    /// Every hash.
    pub fn all() -> Self {
        Self(vec![true])
    }

    /// The hashes of `lanes`, for a consumer that has `lane_count` lanes.
    pub fn new(lane_count: usize, lanes: impl IntoIterator<Item = Lane>) -> Self {
        let mut is_selected = vec![false; lane_count.max(1)];
        for lane in lanes {
            if let Some(is_selected) = is_selected.get_mut(usize::from(lane)) {
                *is_selected = true;
            }
        }
        Self::from_flags(is_selected)
    }

    fn from_flags(is_selected: Vec<bool>) -> Self {
        if is_selected.contains(&false) { Self(is_selected) } else { Self::all() }
    }

    /// The divisor: only the remainder of a hash, as an unsigned number, decides whether it matches.
    pub fn count_lanes(&self) -> usize {
        self.0.len()
    }

    /// Whether the set holds every hash.
    #[inline]
    pub fn is_all(&self) -> bool {
        self.0 == [true]
    }

    /// Whether the set holds `key_hash`.
    #[inline]
    pub fn matches(&self, key_hash: u64) -> bool {
        self.0[usize::from(select_lane(key_hash, self.0.len()))]
    }

    /// True only if the set holds every hash of `other`.
    pub fn covers(&self, other: &Self) -> bool {
        self.zip_lanes(other).is_some_and(|mut lanes| lanes.all(|(is_own, is_other)| is_own || !is_other))
    }

    /// The hashes in either set, or every hash if neither lane count divides the other.
    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        let Some(lanes) = self.zip_lanes(other) else { return Self::all() };
        Self::from_flags(lanes.map(|(is_own, is_other)| is_own || is_other).collect())
    }

    /// Whether each set holds each lane of the higher lane count. `None` unless the lower count divides it.
    fn zip_lanes(&self, other: &Self) -> Option<impl Iterator<Item = (bool, bool)>> {
        let lane_count = self.0.len().max(other.0.len());
        let is_divisible = lane_count.is_multiple_of(self.0.len()) && lane_count.is_multiple_of(other.0.len());
        is_divisible.then(|| (0..lane_count as u64).map(|hash| (self.matches(hash), other.matches(hash))))
    }
}

#[test]
fn union_and_covers_agree_with_matches() {
    let filters = [(1, &[0][..]), (2, &[1]), (3, &[0, 2]), (4, &[1]), (4, &[1, 3]), (4, &[]), (12, &[5, 6])]
        .map(|(lane_count, lanes)| LaneFilter::new(lane_count, lanes.iter().copied()));
    for (first, second) in filters.iter().flat_map(|first| filters.iter().map(move |second| (first, second))) {
        let union = first.union(second);
        assert!(union.covers(first) && union.covers(second), "{first:?} and {second:?} gave {union:?}");
        for hash in (0..24).filter(|&hash| second.matches(hash)) {
            assert!(union.matches(hash) && (first.matches(hash) || !first.covers(second)));
        }
    }
    assert_eq!(filters[1].union(&filters[3]), filters[4]);
}
