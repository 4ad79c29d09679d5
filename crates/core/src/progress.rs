use crate::Position;
use std::ops::Range;

/// The set of positions that a consumer has finished: a position, plus the ranges finished beyond it.
///
/// It only grows, so merging two of them in either order gives the same result.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Progress(Vec<Range<Position>>);

impl Progress {
    /// Everything up to and including `position`.
    pub fn through(position: Position) -> Self {
        Self::from_ranges(std::iter::once(1..position.saturating_add(1)))
    }

    /// The positions in any of `ranges`, which may be empty, overlap or be out of order.
    pub fn from_ranges(ranges: impl IntoIterator<Item = Range<Position>>) -> Self {
        let mut ranges: Vec<_> =
            ranges.into_iter().map(|range| range.start.max(1)..range.end).filter(|range| !range.is_empty()).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(ranges)
    }

    /// Exactly these positions.
    pub fn from_positions(positions: impl IntoIterator<Item = Position>) -> Self {
        Self::from_ranges(positions.into_iter().map(|position| position..position.saturating_add(1)))
    }

    /// The finished positions as half-open ranges: ascending, and never touching.
    pub fn ranges(&self) -> &[Range<Position>] {
        &self.0
    }

    /// Everything up to and including this position is finished.
    pub fn position(&self) -> Position {
        self.finished_after(0)
    }

    /// The end of the unbroken run of finished positions that follows `position`; `position` itself if there is none.
    pub fn finished_after(&self, position: Position) -> Position {
        self.range_of(position.saturating_add(1)).map_or(position, |range| range.end - 1)
    }

    /// The highest finished position, or 0.
    pub fn highest(&self) -> Position {
        self.0.last().map_or(0, |range| range.end - 1)
    }

    /// How many positions are finished.
    pub fn count(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// Whether `position` is finished.
    #[inline]
    pub fn contains(&self, position: Position) -> bool {
        self.range_of(position).is_some()
    }

    #[inline]
    fn range_of(&self, position: Position) -> Option<&Range<Position>> {
        self.0.get(self.0.partition_point(|range| range.end <= position)).filter(|range| range.start <= position)
    }

    /// The positions that `other` lacks.
    #[must_use]
    pub fn subtract(&self, other: &Self) -> Self {
        let mut remaining = Vec::new();
        for range in &self.0 {
            let mut start = range.start;
            let overlapping = other.0[other.0.partition_point(|removed| removed.end <= range.start)..].iter();
            for removed in overlapping.take_while(|removed| removed.start < range.end) {
                remaining.push(start..removed.start);
                start = removed.end;
            }
            remaining.push(start..range.end);
        }
        Self::from_ranges(remaining)
    }

    /// Adds the positions of `other`.
    pub fn merge(&mut self, other: &Self) {
        *self = Self::from_ranges(self.0.iter().chain(&other.0).cloned());
    }
}
