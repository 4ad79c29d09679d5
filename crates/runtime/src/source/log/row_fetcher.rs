//! Loads a subscriber's rows into its window: due ones, the next ones of key queues, and delayed ones.

use super::{
    context::Session,
    reader::CONGESTION_POLL_INTERVAL,
    state::{Budget, LogSource},
};
use sendoff_core::{
    Consumer, DueQuery, Lane, Limit, OffsetDateTime, StoreError,
    cancellation::{DeliverableRows, list_deliverable_rows},
};
use std::time::{Duration, Instant};

const ROW_LIMIT: Limit = Limit { count: 1000, bytes: 4 << 20 };
/// How often a due row is checked while an open transaction is cancelling it. A new event of its lane prompts a check too.
const CANCELLATION_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct RowFetcher {
    /// When the next row that is not delayed is due.
    next_due_at: Option<Instant>,
    /// The store shows a delayed row as due, which the estimate of its clock may not.
    is_horizon_needed: bool,
    /// A row that is being cancelled always needs a new horizon, so none is requested before this.
    next_horizon_at: Option<Instant>,
}

impl RowFetcher {
    /// An operator's replay, or a jump of the store's clock, makes rows due without a write by this worker.
    pub fn record_snapshot(&mut self, consumer: &Consumer) {
        if consumer.next_due.is_some_and(|delay| delay.is_zero()) {
            self.next_due_at = Some(Instant::now());
        }
        self.is_horizon_needed |= consumer.next_delayed.is_some_and(|delay| delay.is_zero());
    }

    /// Makes one round of the fetches that are needed, and returns the time until the next one may be.
    pub async fn fetch_rows(&mut self, session: &Session) -> Result<Option<Duration>, StoreError> {
        let pipeline = &session.pipeline;
        let now = Instant::now();
        let horizon_delay = pipeline.with_dispatcher(|dispatcher| {
            dispatcher.source.tasks.has_due_rows |= self.next_due_at.take_if(|due_at| *due_at <= now).is_some();
            self.get_horizon_delay(&dispatcher.source, now)
        });
        let is_horizon_needed = std::mem::take(&mut self.is_horizon_needed);
        if horizon_delay.is_some_and(|delay| delay.is_zero() || is_horizon_needed) {
            renew_horizon(session).await?;
        }
        let (has_pending_rows, has_rows_to_fetch) = pipeline.with_dispatcher(|dispatcher| {
            for budget in Budget::ROWS {
                if dispatcher.source.has_pending_rows(budget) {
                    dispatcher.spill_if_congested(budget, now);
                }
            }
            let source = &dispatcher.source;
            (Budget::ROWS.into_iter().any(|budget| source.has_pending_rows(budget)), source.has_rows_to_fetch())
        });
        if has_rows_to_fetch {
            self.fetch_due_rows(session).await?;
            fetch_queued_rows(session).await?;
            self.fetch_delayed_rows(session).await?;
            return Ok(Some(Duration::ZERO));
        }
        let horizon_delay = pipeline.with_dispatcher(|dispatcher| self.get_horizon_delay(&dispatcher.source, now));
        let due_delay = self.next_due_at.map(|due_at| due_at.saturating_duration_since(now));
        Ok([due_delay, horizon_delay, has_pending_rows.then_some(CONGESTION_POLL_INTERVAL)].into_iter().flatten().min())
    }

    fn get_horizon_delay(&self, source: &LogSource, now: Instant) -> Option<Duration> {
        let min_delay = self.next_horizon_at.map_or_default(|at| at.saturating_duration_since(now));
        Some(source.get_horizon_delay(now)?.max(min_delay))
    }

    async fn fetch_delayed_rows(&mut self, session: &Session) -> Result<(), StoreError> {
        let pipeline = &session.pipeline;
        let Some((lanes, due_by)) = pipeline.with_dispatcher(|dispatcher| dispatcher.source.plan_delayed_fetch())
        else {
            return Ok(());
        };
        let requested_at = Instant::now();
        let DeliverableRows { due, has_open_cancellation } = list_due(session, &lanes, Some(due_by)).await?;
        self.next_horizon_at = has_open_cancellation.then(|| Instant::now() + CANCELLATION_POLL_INTERVAL);
        pipeline.with_dispatcher(|dispatcher| {
            dispatcher.source.load_delayed_rows(&lanes, due, requested_at, &mut dispatcher.window);
        });
        pipeline.executor_wakeup.notify_one();
        Ok(())
    }

    async fn fetch_due_rows(&mut self, session: &Session) -> Result<(), StoreError> {
        let pipeline = &session.pipeline;
        let lanes = pipeline.with_dispatcher(|dispatcher| {
            let source = &mut dispatcher.source;
            let lanes = source.list_active_lanes();
            source.tasks.has_due_rows &= !lanes.is_empty();
            source.can_fetch_rows(Budget::Due).then_some(lanes)
        });
        let Some(lanes) = lanes else { return Ok(()) };
        let requested_at = Instant::now();
        let due = list_due(session, &lanes, None).await?.due;
        let next_delay = due.next_due_at.and_then(|due_at| Duration::try_from(due_at - due.now).ok());
        self.next_due_at = next_delay.and_then(|delay| Instant::now().checked_add(delay));
        pipeline
            .with_dispatcher(|dispatcher| dispatcher.source.load_due_rows(due, requested_at, &mut dispatcher.window));
        pipeline.executor_wakeup.notify_one();
        Ok(())
    }
}

async fn fetch_queued_rows(Session { log, pipeline, .. }: &Session) -> Result<(), StoreError> {
    let Some(fetch) = pipeline.with_dispatcher(|dispatcher| dispatcher.source.plan_queue_fetch(ROW_LIMIT.count)) else {
        return Ok(());
    };
    let rows = log.store.list_queued(&pipeline.context.id, &fetch.cursors, fetch.rows_per_queue, ROW_LIMIT).await;
    let rows = rows
        .inspect_err(|_| pipeline.with_dispatcher(|dispatcher| dispatcher.source.cancel_queue_fetch(&fetch.cursors)))?;
    pipeline.with_dispatcher(|dispatcher| {
        dispatcher.source.load_queued_rows(&fetch.cursors, rows, &mut dispatcher.window, Instant::now());
    });
    pipeline.executor_wakeup.notify_one();
    Ok(())
}

/// Lists the delayed rows that are due by `delayed_due_by`, or the other due rows if that is `None`.
async fn list_due(
    session: &Session,
    lanes: &[Lane],
    delayed_due_by: Option<OffsetDateTime>,
) -> Result<DeliverableRows, StoreError> {
    let excluded = session.pipeline.with_dispatcher(|dispatcher| dispatcher.source.list_loaded_ids());
    let query = DueQuery {
        subscriber: &session.pipeline.context.id,
        lanes,
        is_delayed: delayed_due_by.is_some(),
        excluded: &excluded,
        due_by: delayed_due_by,
        limit: ROW_LIMIT,
    };
    list_deliverable_rows(&*session.log.store, &query).await
}

/// Finds the position up to which the log must be read before the delayed rows that are due now can run.
async fn renew_horizon(Session { log, pipeline, .. }: &Session) -> Result<(), StoreError> {
    let requested_at = Instant::now();
    let time = log.store.get_time().await?;
    let head = log.store.get_bounds().await?.head;
    log.head.raise_position(head);
    pipeline.with_dispatcher(|dispatcher| dispatcher.source.set_horizon(time, requested_at, head));
    Ok(())
}
