//! Follows a change of a subscriber's stored types, as when a deploy adds one.
//!
//! The store refuses commits until the worker presents the new types. It may present them if none of the events that
//! it has skipped since its last commit has such a type.

use super::context::{Session, StepError};
use sendoff_core::{Consumer, Header, Lane, Position, consumers::find_consumer, hash_key, select_lane};

/// How many positions are checked in one call.
const POSITIONS_PER_CALL: Position = 10_000;

/// Reads the types itself, because a snapshot may be older than the last change that was adopted.
pub(super) async fn adopt_stored_types(session: &Session) -> Result<(), StepError> {
    let Session { log, pipeline, .. } = session;
    let consumer = find_consumer(&*log.store, &pipeline.context.id).await?.ok_or(StepError::Invalidated)?;
    let old_types = pipeline.with_dispatcher(|dispatcher| dispatcher.source.get_verified_types().clone());
    if consumer.types == old_types {
        return Ok(());
    }
    // The window may hold events of a type that was removed.
    if !consumer.types.covers(&old_types) {
        return Err(StepError::TypesChanged);
    }
    let (read_position, lanes) = pipeline.with_dispatcher(|dispatcher| {
        (dispatcher.source.widen_types(&consumer.types), dispatcher.source.list_owned_lanes())
    });
    let owned_states = consumer.lanes.iter().filter(|state| lanes.contains(&state.lane));
    let mut after = owned_states.map(|state| state.finished.position()).min().unwrap_or(read_position);
    while after < read_position {
        let through = read_position.min(after + POSITIONS_PER_CALL);
        let headers = log.store.find_headers(after, through, &consumer.types).await?;
        let mut skipped = headers.iter().filter(|header| !old_types.matches(&header.event_type));
        if skipped.any(|header| is_unfinished(&consumer, &lanes, header)) {
            return Err(StepError::TypesChanged);
        }
        after = through;
    }
    pipeline.with_dispatcher(|dispatcher| dispatcher.source.confirm_types(&consumer.lanes));
    Ok(())
}

/// Whether the event is in one of `lanes`, and the store does not have it as finished.
fn is_unfinished(consumer: &Consumer, lanes: &[Lane], header: &Header) -> bool {
    let lane = select_lane(hash_key(header.key.as_deref(), header.event_id), consumer.lanes.len());
    lanes.contains(&lane) && !consumer.lanes[usize::from(lane)].finished.contains(header.position)
}
