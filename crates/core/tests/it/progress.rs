use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use sendoff_core::{Position, Progress};
use std::{collections::BTreeSet, ops::Range};

const END: Position = 60;

/// Some are empty or backwards, and some start at 0, which is no position.
fn ranges() -> impl Strategy<Value = Vec<Range<Position>>> {
    vec((0..END, 0..10_u64).prop_map(|(start, length)| start..(start + length).saturating_sub(2)), 0..12)
}

fn model(ranges: &[Range<Position>]) -> BTreeSet<Position> {
    ranges.iter().cloned().flatten().filter(|&position| position > 0).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn progress_answers_as_a_set_does(ranges in ranges()) {
        let (set, progress) = (model(&ranges), Progress::from_ranges(ranges));
        let run_after = |position| (position + 1..).take_while(|next| set.contains(next)).last().unwrap_or(position);
        prop_assert_eq!(progress.count(), set.len() as u64);
        prop_assert_eq!(progress.highest(), set.last().copied().unwrap_or(0));
        prop_assert_eq!(progress.position(), run_after(0));
        for position in 0..END + 10 {
            prop_assert_eq!(progress.contains(position), set.contains(&position));
            prop_assert_eq!(progress.finished_after(position), run_after(position));
        }
    }

    #[test]
    fn equal_sets_have_equal_ranges(ranges in ranges()) {
        let (set, progress) = (model(&ranges), Progress::from_ranges(ranges));
        prop_assert!(progress.ranges().is_sorted_by(|a, b| a.end < b.start));
        prop_assert_eq!(Progress::from_positions(set.into_iter().rev()), progress);
    }

    #[test]
    fn subtracting_is_a_set_difference(left in ranges(), right in ranges()) {
        let difference = Progress::from_positions(&model(&left) - &model(&right));
        prop_assert_eq!(Progress::from_ranges(left).subtract(&Progress::from_ranges(right)), difference);
    }

    #[test]
    fn merging_is_a_union_in_either_order(left in ranges(), right in ranges()) {
        let union = Progress::from_positions(&model(&left) | &model(&right));
        for (into, from) in [(&left, &right), (&right, &left)] {
            let mut merged = Progress::from_ranges(into.clone());
            merged.merge(&Progress::from_ranges(from.clone()));
            prop_assert_eq!(&merged, &union);
        }
    }
}

#[test]
fn through_holds_every_position_up_to_its_own() {
    assert_eq!(Progress::through(0), Progress::default());
    assert_eq!(Progress::through(3), Progress::from_positions([1, 2, 3]));
}

#[test]
fn largest_number_does_not_overflow() {
    assert_eq!(Progress::through(Position::MAX).finished_after(Position::MAX), Position::MAX);
    assert_eq!(Progress::from_positions([1, Position::MAX]).position(), 1);
}
