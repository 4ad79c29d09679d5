//! Tells the positions that a consumer handled from those that it only passed.
//!
//! A checkpoint does not say why a position is finished. So each change that passes events, or that changes which ones
//! the consumer takes, appends a period to a setting. The first period that has an event's position describes it.

use crate::{
    Consumer, Header, Position, Progress, Store, StoreError, SubscriberId, TypeFilter, consumers::find_consumer,
    hash_key, select_lane, settings::decode_setting,
};
use serde::{Deserialize, Serialize};
use std::{fmt, ops::Range};

/// Why a consumer passed an event without handling it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SkipReason {
    /// The consumer started at a later position.
    BeforeStart,
    /// A reset moved the consumer past it.
    Reset,
    /// The consumer did not take its type when it passed it.
    TypeAddedLater,
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BeforeStart => "it was published before the subscriber's start",
            Self::Reset => "a reset moved the subscriber past it",
            Self::TypeAddedLater => "its type was added to the subscriber later",
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Period {
    /// What each lane had finished at the end of the period. One element stands for every lane.
    finished: Vec<Vec<Range<Position>>>,
    /// The patterns of the types that were handled.
    handled_types: Vec<String>,
    /// Why the other types were not.
    reason: SkipReason,
}

impl Period {
    fn skip_through(position: Position, reason: SkipReason) -> Self {
        Self { finished: vec![Progress::through(position).ranges().to_vec()], handled_types: Vec::new(), reason }
    }

    /// The period that ends at the progress of `consumer`, during which it had `types`.
    fn read_with_types(consumer: &Consumer, types: &TypeFilter) -> Self {
        Self::from_lanes(consumer.lanes.iter().map(|lane| &lane.finished), types)
    }

    fn from_lanes<'a>(lanes: impl Iterator<Item = &'a Progress>, types: &TypeFilter) -> Self {
        let finished = lanes.map(|progress| progress.ranges().to_vec()).collect();
        Self { finished, handled_types: types.patterns().to_vec(), reason: SkipReason::TypeAddedLater }
    }

    /// Adds the positions of `other`. False, with no change, if the two differ in anything else.
    fn merge(&mut self, other: &Self) -> bool {
        let is_alike = (self.finished.len(), &self.handled_types, self.reason)
            == (other.finished.len(), &other.handled_types, other.reason);
        for (ranges, added) in self.finished.iter_mut().zip(&other.finished).filter(|_| is_alike) {
            *ranges = Progress::from_ranges(ranges.iter().chain(added).cloned()).ranges().to_vec();
        }
        is_alike
    }

    fn contains(&self, header: &Header) -> bool {
        let lane = select_lane(hash_key(header.key.as_deref(), header.event_id), self.finished.len());
        let ranges = self.finished.get(usize::from(lane));
        ranges.is_some_and(|ranges| ranges.iter().any(|range| range.contains(&header.position)))
    }

    /// Keeps the positions up to `through`, and returns whether there are any. Pruned ones stay, since a row can keep their events.
    fn truncate(&mut self, through: Position) -> bool {
        for ranges in &mut self.finished {
            ranges.retain_mut(|range| {
                range.end = range.end.min(through.saturating_add(1));
                range.start < range.end
            });
        }
        self.finished.iter().any(|ranges| !ranges.is_empty())
    }
}

/// What one consumer has skipped.
#[derive(Default)]
pub struct SkipHistory(Vec<Period>);

impl SkipHistory {
    /// The history of each of `consumers`, in their order.
    pub async fn load_all(store: &dyn Store, consumers: &[Consumer]) -> Result<Vec<Self>, StoreError> {
        let names = Vec::from_iter(consumers.iter().map(|consumer| format_setting_name(&consumer.id)));
        let settings = store.get_settings(&names).await?;
        names.iter().map(|name| decode_periods(name, settings.get(name).map(String::as_str)).map(Self)).collect()
    }

    /// Why the consumer skipped this event, which it has finished; `None` if it handled it.
    pub fn find_reason(&self, header: &Header) -> Option<SkipReason> {
        let period = self.0.iter().find(|period| period.contains(header))?;
        let was_handled = TypeFilter::new(&period.handled_types).is_ok_and(|types| types.matches(&header.event_type));
        (!was_handled).then_some(period.reason)
    }
}

fn format_setting_name(id: &SubscriberId) -> String {
    format!("skipped:{id}")
}

fn decode_periods(name: &str, json: Option<&str>) -> Result<Vec<Period>, StoreError> {
    json.map_or(Ok(Vec::new()), |json| decode_setting(name, json))
}

/// Appends `added`, and drops the positions above `through`.
async fn append_periods(
    store: &dyn Store,
    id: &SubscriberId,
    added: &[Period],
    through: Position,
) -> Result<(), StoreError> {
    update_periods(store, id, |periods| {
        periods.extend_from_slice(added);
        periods.retain_mut(|period| period.truncate(through));
    })
    .await
}

async fn update_periods(
    store: &dyn Store,
    id: &SubscriberId,
    update: impl Fn(&mut Vec<Period>),
) -> Result<(), StoreError> {
    let name = format_setting_name(id);
    loop {
        let stored = store.get_setting(&name).await?;
        let mut periods = decode_periods(&name, stored.as_deref())?;
        update(&mut periods);
        let json = (!periods.is_empty()).then(|| serde_json::json!(periods).to_string());
        if json == stored || store.put_setting_if(&name, stored.as_deref(), json.as_deref()).await? {
            return Ok(());
        }
    }
}

/// The consumer was created at `start`.
pub(crate) async fn record_start(store: &dyn Store, id: &SubscriberId, start: Position) -> Result<(), StoreError> {
    append_periods(store, id, &[Period::skip_through(start, SkipReason::BeforeStart)], Position::MAX).await
}

/// The consumer has just got other types than `old_types`.
pub(crate) async fn record_type_change(
    store: &dyn Store,
    id: &SubscriberId,
    old_types: &TypeFilter,
) -> Result<(), StoreError> {
    let Some(consumer) = find_consumer(store, id).await? else { return Ok(()) };
    append_periods(store, id, &[Period::read_with_types(&consumer, old_types)], Position::MAX).await
}

/// The consumer, which was as in `before`, was reset to `position`.
pub async fn record_reset(store: &dyn Store, before: &Consumer, position: Position) -> Result<(), StoreError> {
    let periods = [Period::read_with_types(before, &before.types), Period::skip_through(position, SkipReason::Reset)];
    let added = if position > before.position() { &periods[..] } else { &[] };
    append_periods(store, &before.id, added, position).await
}

/// A worker that has lost its leases had handled the events of `types` at these positions of each lane. A reset may have
/// moved the consumer past some before they were stored, and may not have recorded that yet, so this period comes first.
pub async fn record_handled(
    store: &dyn Store,
    id: &SubscriberId,
    types: &TypeFilter,
    handled: &[Progress],
) -> Result<(), StoreError> {
    let Some(consumer) = find_consumer(store, id).await? else { return Ok(()) };
    let mut added = Period::from_lanes(handled.iter(), types);
    if !added.truncate(consumer.position()) {
        return Ok(());
    }
    update_periods(store, id, |periods| {
        if !periods.first_mut().is_some_and(|first| first.merge(&added)) {
            periods.insert(0, added.clone());
        }
    })
    .await
}

/// The consumer was removed.
pub async fn delete_history(store: &dyn Store, id: &SubscriberId) -> Result<(), StoreError> {
    store.put_setting(&format_setting_name(id), None).await
}
