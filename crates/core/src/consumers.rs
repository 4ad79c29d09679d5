//! The rules for registering and resetting a consumer and for claiming its lanes, shared by workers and hand-written loops.

use crate::{
    Bounds, Consumer, ConsumerKind, ConsumerUpdate, Error, FailureState, LaneClaim, LaneState, OffsetDateTime,
    Position, Registration, Store, StoreError, SubscriberId, TypeFilter, WorkerId,
    repositories::skip_entries_with_rows,
    retention::{LowerBound, has_pruned_events},
    skipping::{record_reset, record_start, record_type_change},
};
use std::str::FromStr;
use time::format_description::well_known::Rfc3339;

/// How many positions [`ResetPlan::has_inbox_records`] reads.
const INBOX_SAMPLE_SIZE: u64 = 10_000;

/// The consumer `id`, if it is registered.
pub async fn find_consumer(store: &dyn Store, id: &SubscriberId) -> Result<Option<Consumer>, StoreError> {
    Ok(store.list_consumers(Some(std::slice::from_ref(id))).await?.pop())
}

/// Creates the consumer, or adds `registration.types` to those that it has, and returns it as stored.
///
/// Fails with [`Error::Misconfigured`] if the id has another kind. If there is nothing to change, it only reads, once.
pub async fn register_consumer(store: &dyn Store, registration: &Registration) -> Result<Consumer, Error> {
    loop {
        let Some(stored) = find_consumer(store, &registration.id).await? else {
            store.create_consumer(registration).await?;
            // It never gets the pruned events. If another process created it further on, that one records its start.
            let start = registration.start.max(store.get_bounds().await?.pruned);
            if start > 0
                && find_consumer(store, &registration.id).await?.is_some_and(|created| created.position() <= start)
            {
                record_start(store, &registration.id, start).await?;
            }
            continue;
        };
        require_kind(&stored, registration.kind)?;
        if stored.types.covers(&registration.types) {
            return Ok(stored);
        }
        let types = stored.types.union(&registration.types);
        set_types_if(store, stored, types).await?;
    }
}

/// Replaces the types of the consumer. False if they are no longer those of `consumer`.
pub async fn set_types_if(store: &dyn Store, consumer: Consumer, types: TypeFilter) -> Result<bool, StoreError> {
    let update = ConsumerUpdate::SetTypes { expected: consumer.types.clone(), types };
    let is_updated = store.update_consumer(&consumer.id, &update).await?;
    if is_updated {
        record_type_change(store, &consumer.id, &consumer.types).await?;
    }
    Ok(is_updated)
}

/// The claim with which `worker` acquires `lane`. Another owner did not release it, which counts as a crash.
pub fn claim_lane(lane: &LaneState, worker: WorkerId) -> LaneClaim {
    let has_other_owner = lane.owner.is_some_and(|owner| owner != worker);
    let crashes = lane.crashes.saturating_add(has_other_owner.into());
    LaneClaim { lane: lane.lane, expected_token: lane.token, crashes }
}

/// The target of a reset.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ResetTo {
    /// The consumer gets every event that is still kept.
    Beginning,
    /// It gets the events above this position.
    Position(Position),
    /// It gets the events from the first one stored at or after this time.
    Time(OffsetDateTime),
    /// It skips everything published so far.
    Now,
}

/// Parses `beginning`, `now`, a position, or an RFC 3339 time.
impl FromStr for ResetTo {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let remedy = "write `beginning`, `now`, a position, or a time with its zone, such as 2030-01-31T09:00:00Z";
        match text {
            "beginning" => Ok(Self::Beginning),
            "now" => Ok(Self::Now),
            _ => (text.parse().map(Self::Position))
                .or_else(|_| OffsetDateTime::parse(text, &Rfc3339).map(Self::Time))
                .map_err(|_| Error::Misconfigured(remedy.to_owned())),
        }
    }
}

/// What a reset to some target would do now.
#[derive(Debug, Clone)]
pub struct ResetPlan {
    /// The consumer before the reset.
    pub consumer: Consumer,
    /// It continues after this position.
    pub position: Position,
    /// `position` is the last pruned one, so the target may be below it.
    is_clamped: bool,
    target: ResetTo,
}

impl ResetPlan {
    /// Fails if there is no consumer `id`, or `target` is past the end of the log.
    pub async fn load(store: &dyn Store, id: &SubscriberId, target: ResetTo) -> Result<Self, Error> {
        let consumer = find_consumer(store, id).await?.ok_or_else(|| Error::UnknownSubscriber(id.to_string()))?;
        let requested_position = match target {
            ResetTo::Beginning => 0,
            ResetTo::Position(position) => position,
            ResetTo::Time(time) => store.find_position_before(time).await?,
            ResetTo::Now => store.get_bounds().await?.head,
        };
        let Bounds { pruned, head } = store.get_bounds().await?;
        if requested_position > head {
            let problem = format!("position {requested_position} is past the end of the log, at {head}");
            return Err(Error::Misconfigured(problem));
        }
        Ok(Self {
            consumer,
            position: requested_position.max(pruned),
            is_clamped: requested_position <= pruned,
            target,
        })
    }

    /// The update, which a store refuses if the log was pruned past `position` after the plan was loaded.
    pub fn to_update(&self) -> ConsumerUpdate {
        ConsumerUpdate::Reset { position: self.position, deleted_states: select_deleted_states(self.consumer.kind) }
    }

    /// Applies the update. False if the plan is out of date.
    pub async fn apply(&self, store: &dyn Store) -> Result<bool, Error> {
        let is_applied = store.update_consumer(&self.consumer.id, &self.to_update()).await?;
        if is_applied && self.consumer.kind == ConsumerKind::Drain {
            skip_entries_with_rows(store, &self.consumer.id).await?;
        }
        if is_applied {
            record_reset(store, &self.consumer, self.position).await?;
        }
        Ok(is_applied)
    }

    /// Whether events of the consumer's types between the target and `position` were or may have been pruned.
    pub async fn has_missing_events(&self, store: &dyn Store) -> Result<bool, StoreError> {
        let lower_bound = match self.target {
            _ if !self.is_clamped => return Ok(false),
            ResetTo::Now => return Ok(false),
            ResetTo::Beginning => LowerBound::After(0),
            ResetTo::Position(position) => LowerBound::After(position),
            ResetTo::Time(time) => LowerBound::StoredSince(time),
        };
        has_pruned_events(store, &self.consumer.types, lower_bound, self.position).await
    }

    /// Whether the consumer's inbox has events above `position`.
    ///
    /// It checks the last event of each lane, whose record expires last, and the first events above `position`.
    pub async fn has_inbox_records(&self, store: &dyn Store) -> Result<bool, StoreError> {
        let Consumer { id, types, lanes, .. } = &self.consumer;
        let last_events = lanes.iter().filter_map(|lane| lane.last_event.as_ref());
        let repeated_events = last_events.filter(|event| event.position > self.position);
        let mut event_ids: Vec<_> = repeated_events.map(|event| event.event_id).collect();
        // An earlier reset has cleared the lanes' last events.
        let first_headers = store.find_headers(self.position, self.position + INBOX_SAMPLE_SIZE, types).await?;
        event_ids.extend(first_headers.iter().map(|header| header.event_id));
        Ok(!store.find_inbox_records(id, &event_ids).await?.is_empty())
    }
}

/// Moves the consumer `id` back or forward, and returns its new position.
pub async fn reset_consumer(store: &dyn Store, id: &SubscriberId, target: ResetTo) -> Result<Position, Error> {
    loop {
        let plan = ResetPlan::load(store, id, target).await?;
        if plan.apply(store).await? {
            return Ok(plan.position);
        }
    }
}

/// The states of the rows that a reset deletes above the new position.
fn select_deleted_states(kind: ConsumerKind) -> Vec<FailureState> {
    match kind {
        // Its rows are only what the loop recorded, and reading the events again does not recreate them.
        ConsumerKind::Checkpoint => Vec::new(),
        ConsumerKind::Drain => FailureState::ALL.into_iter().filter(|&state| state != FailureState::Dead).collect(),
        // A worker delivers those events again, and a remaining row would hold their keys.
        ConsumerKind::Subscriber | ConsumerKind::Command | ConsumerKind::Relay => FailureState::ALL.to_vec(),
    }
}

pub(crate) fn require_kind(stored: &Consumer, kind: ConsumerKind) -> Result<(), Error> {
    if stored.kind == kind {
        return Ok(());
    }
    let (id, stored_kind, kind) = (&stored.id, stored.kind.as_str(), kind.as_str());
    Err(Error::Misconfigured(format!(
        "{id:?} is registered as a {stored_kind}, and a {kind} of that name would take its events; choose another name"
    )))
}
