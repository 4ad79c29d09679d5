//! Keeps a subscriber's window filled from the log.

use super::{context::Session, read_ahead::ReadAhead, reader_registry::ReaderRegistration, state::Budget};
use crate::cluster::assign_lanes;
use sendoff_core::{Consumer, EntryFilter, LaneFilter, Position, StoreError};
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};

/// How often a full window is checked for congestion.
pub(super) const CONGESTION_POLL_INTERVAL: Duration = Duration::from_millis(50);
const REREAD_DELAY: Duration = Duration::from_millis(250);

/// Registers the lanes that the session is about to acquire, so that subscribers that start together share every page.
pub(super) fn register_reader(session: &Session, consumer: &Consumer) -> ReaderRegistration {
    let registration = session.cache.readers.register_reader();
    let share = assign_lanes(consumer, session.pipeline.context.worker_id);
    if !share.is_empty() {
        let filter = EntryFilter { types: consumer.types.clone(), lanes: LaneFilter::new(consumer.lanes.len(), share) };
        registration.set_position(consumer.position(), filter);
    }
    registration
}

pub(super) async fn read_log(session: Session, registration: ReaderRegistration) {
    let (mut has_had_lanes, mut read_ahead) = (false, ReadAhead::default());
    let pipeline = &session.pipeline;
    let mut heads = session.log.head.subscribe();
    while !pipeline.is_invalid() {
        let head = *heads.borrow_and_update();
        let (cursor, has_capacity, demand) = pipeline.with_dispatcher(|dispatcher| {
            let cursor = dispatcher.source.find_cursor(head);
            if cursor.is_some() {
                dispatcher.spill_if_congested(Budget::Log, Instant::now());
            }
            let source = &mut dispatcher.source;
            let has_capacity = cursor.is_some_and(|cursor| source.can_read_page(cursor, head));
            source.tasks.is_reader_waiting = cursor.is_some() && !has_capacity;
            (cursor, has_capacity, source.get_read_position().map(|position| (position, source.build_filter())))
        });
        has_had_lanes |= demand.is_some();
        match &demand {
            Some((position, filter)) => registration.set_position(*position, filter.clone()),
            None if has_had_lanes => registration.clear_position(),
            None => {}
        }
        match demand.filter(|_| cursor.is_some()) {
            None => tokio::select! {
                _ = heads.changed() => {}
                () = pipeline.reader_wakeup.notified() => {}
            },
            Some((after, filter)) if has_capacity => read_page(&session, after, &filter, head, &mut read_ahead).await,
            Some(_) => drop(timeout(CONGESTION_POLL_INTERVAL, pipeline.reader_wakeup.notified()).await),
        }
    }
}

async fn read_page(
    session: &Session,
    after: Position,
    filter: &EntryFilter,
    head: Position,
    read_ahead: &mut ReadAhead,
) {
    let Session { log, pipeline, cache, .. } = session;
    let read = cache.find_or_add_read(after, filter);
    read_ahead.start_next_read(session, &read, filter, head);
    match cache.fetch_page(&*log.store, &read).await {
        Ok(scanned) => {
            read_ahead.record_page(scanned.through.saturating_sub(read.after));
            pipeline.with_dispatcher(|dispatcher| {
                dispatcher.source.admit_page(after, scanned, &read.filter, read.started_at, &mut dispatcher.window);
            });
            if scanned.through <= after && scanned.page.pruned <= after {
                sleep(REREAD_DELAY).await;
            }
            pipeline.executor_wakeup.notify_one();
            // Cached pages come without waiting, and a long run of them must not block the thread.
            tokio::task::coop::consume_budget().await;
        }
        Err(StoreError::HistoryChanged) => pipeline.invalidate(),
        Err(error) => {
            log.store_outage.record_error(&error);
            sleep(REREAD_DELAY).await;
        }
    }
}
