use sendoff_core::{InvalidInput, TypeFilter};
use std::assert_matches;

fn filter(patterns: &[&str]) -> TypeFilter {
    TypeFilter::new(patterns).unwrap()
}

#[test]
fn prefix_matches_whole_parts_at_any_depth() {
    let names = ["order.created", "order.line.added", "order", "orders.created", "Order.created", "re.order.created"];
    assert_eq!(names.map(|name| filter(&["order.*"]).matches(name)), [true, true, false, false, false, false]);
    assert_eq!(names.map(|name| filter(&["order"]).matches(name)), [false, false, true, false, false, false]);
    assert!(names.iter().all(|name| TypeFilter::all().matches(name)));
}

#[test]
fn equal_sets_are_equal_filters() {
    assert_eq!(filter(&["b", "a.x", "a.*", "a.y.*", "b"]).patterns(), ["a.*", "b"]);
    assert_eq!(filter(&["a", "*"]), TypeFilter::all());
    assert!(filter(&["a", "*"]).is_all() && !filter(&["a.*"]).is_all());
}

#[test]
fn union_covers_both_sides_and_no_more() {
    let (left, right) = (filter(&["a.x", "b.*"]), filter(&["a.*", "b.y", "c"]));
    let union = left.union(&right);
    assert_eq!(union.to_string(), "a.*, b.*, c");
    assert!(union.covers(&left) && union.covers(&right));
    assert!(!left.covers(&right) && !right.covers(&left) && !union.covers(&TypeFilter::all()));
}

#[test]
fn star_is_only_a_whole_last_part() {
    for patterns in [&[][..], &[""], &["order*"], &["*.created"], &["a.*.b"], &[".*"], &["a.**"], &["a", "b\0"]] {
        assert_matches!(TypeFilter::new(patterns), Err(InvalidInput::Malformed { .. }), "{patterns:?}");
    }
}
