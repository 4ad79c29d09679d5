//! When a drain published its entries, in bounded space: the lane's `consumer_state` holds it.

use crate::{LaneState, OffsetDateTime, Position, Progress, from_unix_micros, to_unix_micros};
use serde::{Deserialize, Serialize};

const MAX_SEGMENTS: usize = 48;

/// The positions above those of the previous segment, up to and including `through`. This is a stored format.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(from = "(i64, Position)", into = "(i64, Position)")]
struct Segment {
    /// In Unix microseconds. No entry of the segment was published later.
    published_by: i64,
    through: Position,
}

impl From<(i64, Position)> for Segment {
    fn from((published_by, through): (i64, Position)) -> Self {
        Self { published_by, through }
    }
}

impl From<Segment> for (i64, Position) {
    fn from(segment: Segment) -> Self {
        (segment.published_by, segment.through)
    }
}

/// Segments, by position.
#[derive(Default)]
pub(super) struct PublicationTimes(Vec<Segment>);

impl PublicationTimes {
    pub fn decode(lane: &LaneState) -> Self {
        Self::from_json(lane.consumer_state.as_deref().unwrap_or_default())
    }

    /// An unreadable state only makes clean-up wait for the next publication.
    fn from_json(json: &str) -> Self {
        let mut segments: Vec<Segment> = serde_json::from_str(json).unwrap_or_default();
        segments.sort_by_key(|segment| segment.through);
        Self(segments)
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(&self.0).unwrap_or_default()
    }

    /// An upper bound of when the entry at `position` was published, if it was.
    pub fn get_time(&self, position: Position) -> Option<OffsetDateTime> {
        self.find_segment(position).map(|segment| from_unix_micros(segment.published_by))
    }

    /// The highest position up to which no entry was published after `cutoff`.
    pub fn find_position_published_by(&self, cutoff: OffsetDateTime) -> Position {
        let old_segments = self.0.iter().take_while(|segment| segment.published_by <= to_unix_micros(cutoff));
        old_segments.last().map_or(0, |segment| segment.through)
    }

    pub fn record(&mut self, positions: &Progress, now: OffsetDateTime) {
        let now = to_unix_micros(now);
        for range in positions.ranges() {
            let (after, through) = (range.start - 1, range.end - 1);
            let preceding = self.find_segment(after).filter(|_| after > 0);
            let preceding = preceding.map(|segment| Segment { through: after, ..segment });
            let start = self.0.partition_point(|segment| segment.through < after);
            let end = self.0.partition_point(|segment| segment.through <= through);
            self.0.splice(start..end, preceding.into_iter().chain([Segment { published_by: now, through }]));
            while self.0.len() > MAX_SEGMENTS {
                self.merge_closest_segments(now);
            }
        }
    }

    fn find_segment(&self, position: Position) -> Option<Segment> {
        self.0.iter().copied().find(|segment| segment.through >= position)
    }

    /// Merges the two neighbours whose times differ least for their age. They keep the later time.
    fn merge_closest_segments(&mut self, now: i64) {
        let get_later_time = |index: usize| self.0[index].published_by.max(self.0[index + 1].published_by);
        let measure_error = |index: usize| {
            // Earlier merges can have put entries in the segment that are as old as the previous one.
            let times = self.0[index - 1..=index + 1].iter().map(|segment| segment.published_by);
            let earliest = times.min().unwrap_or(now) as f64;
            (get_later_time(index) as f64 - earliest) / (now as f64 - earliest).max(1.0)
        };
        let index = (1..self.0.len() - 1).min_by(|&a, &b| measure_error(a).total_cmp(&measure_error(b))).unwrap_or(0);
        self.0[index + 1].published_by = get_later_time(index);
        self.0.remove(index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn from_seconds(seconds: u64) -> OffsetDateTime {
        from_unix_micros(seconds.cast_signed() * 1_000_000)
    }

    #[test]
    fn error_is_proportional_to_age_when_entries_are_published_in_order() {
        const COUNT: u64 = 20_000;
        let mut times = PublicationTimes::default();
        for second in 1..=COUNT {
            times.record(&Progress::from_positions([second]), from_seconds(second));
        }
        let times = PublicationTimes::from_json(&times.encode());
        assert_eq!(times.0.len(), MAX_SEGMENTS);
        for position in 1..=COUNT {
            let latest = position + (COUNT - position) / 3;
            let time = times.get_time(position).unwrap();
            assert!((from_seconds(position)..=from_seconds(latest)).contains(&time), "{position} gave {time}");
        }
    }

    #[test]
    fn reads_the_state_that_version_0_1_stored() {
        let times = PublicationTimes::from_json("[[1000000,3],[2000000,3],[5000000,9]]");
        let expected = [Some(1), Some(5), Some(5), None].map(|seconds| seconds.map(from_seconds));
        assert_eq!([3, 4, 9, 10].map(|position| times.get_time(position)), expected);
        assert_eq!([0, 4, 5].map(|seconds| times.find_position_published_by(from_seconds(seconds))), [0, 3, 9]);
    }

    proptest! {
        #[test]
        fn time_is_never_early_in_any_order(positions in Just(Vec::from_iter(1..=150)).prop_shuffle()) {
            let mut times = PublicationTimes::default();
            for (second, &position) in (1..).zip(&positions) {
                times.record(&Progress::from_positions([position]), from_seconds(second));
            }
            let cutoff_position = times.find_position_published_by(from_seconds(100));
            for (second, &position) in (1..).zip(&positions) {
                prop_assert!(times.get_time(position) >= Some(from_seconds(second)));
                prop_assert!(position > cutoff_position || second <= 100);
            }
        }
    }
}
