//! Finds a replica's next messages in one partition.

use crate::{
    connection::Connection,
    dead_letters::DeadLetterFields,
    entry::Entry,
    error::is_missing_group,
    group::{ConsumerGroup, PAGE_SIZE, PendingEntry},
    in_flight::InFlightMessages,
    page::Page,
    stream_kind::StreamKind,
};
use redis::{RedisError, RedisResult};
use sendoff_core::{Limit, Message, TypeFilter, error_chain};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::task::AbortOnDropHandle;

/// No entry announces that a replica crashed or left, so an idle replica polls at this interval.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The poll interval while another consumer's entries keep this replica from reading.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Redis buffers a reply whole and blocks other clients while it builds it, whatever limit the caller sets.
const MAX_PAGE_BYTES: usize = 16 << 20;

enum PollOutcome {
    /// Empty if every entry was skipped, deferred or deleted.
    Messages(Vec<Message>),
    /// The group has read both streams up to these ids.
    CaughtUp([String; 2]),
    /// See [`must_wait`](crate::group::GroupStatus::must_wait).
    MustWait,
    /// The partition is another replica's, or the subscriber was removed.
    Unassigned,
}

/// Redis records which entries belong to this replica, and [`InFlightMessages`] which of them the caller has. The
/// difference is delivered first. That one rule covers reclaimed entries, dropped calls and lost replies.
pub(crate) struct Reader {
    group: Arc<ConsumerGroup>,
    in_flight: Arc<InFlightMessages>,
    types: TypeFilter,
    /// There may be undelivered pending entries even if the two counts agree.
    must_scan_pending: bool,
    /// The last poll timed out, possibly because the network is too slow for a full page. The next reads one entry.
    has_timed_out: bool,
    blocking_connection: Arc<Connection>,
    /// When to poll again, unless `blocking_read` ends first. `None` means now.
    next_poll_at: Option<Instant>,
    /// Outlives a dropped call, whose successor would otherwise queue behind its blocked read.
    blocking_read: Option<AbortOnDropHandle<RedisResult<()>>>,
}

impl Reader {
    pub(crate) fn new(group: &Arc<ConsumerGroup>, in_flight: &Arc<InFlightMessages>, types: &TypeFilter) -> Self {
        Self {
            group: Arc::clone(group),
            in_flight: Arc::clone(in_flight),
            types: types.clone(),
            must_scan_pending: false,
            has_timed_out: false,
            blocking_connection: Arc::new(Connection::new(&group.settings.topology, &group.keys.stream)),
            next_poll_at: None,
            blocking_read: None,
        }
    }

    /// Returns the messages that are available now, and schedules the next poll if there are none.
    pub(crate) async fn poll_messages(&mut self, limit: Limit, is_stalled: bool) -> RedisResult<Vec<Message>> {
        self.next_poll_at = None;
        // Its error is reported only to a caller that waits for it: by now it can be from an outage that is over.
        self.blocking_read.take_if(|blocking_read| blocking_read.is_finished());
        let max_count = if self.has_timed_out { 1 } else { PAGE_SIZE };
        let page_limit = Limit { count: limit.count.min(max_count), bytes: limit.bytes.min(MAX_PAGE_BYTES) };
        let result = self.poll_group(page_limit, is_stalled).await;
        self.has_timed_out = result.as_ref().is_err_and(RedisError::is_timeout);
        let delay = match result {
            // The next poll recreates the group.
            Err(error) if is_missing_group(&error) => return Ok(Vec::new()),
            Err(error) => return Err(error),
            Ok(PollOutcome::Messages(mut messages)) => {
                for message in &mut messages {
                    self.group.keys.qualify_id(&mut message.id);
                }
                return Ok(messages);
            }
            Ok(PollOutcome::CaughtUp(cursors)) => {
                self.start_blocking_read(&cursors);
                // The read ends first, unless its connection is unresponsive.
                2 * POLL_INTERVAL
            }
            Ok(PollOutcome::MustWait) => LOCK_POLL_INTERVAL,
            Ok(PollOutcome::Unassigned) => POLL_INTERVAL,
        };
        self.next_poll_at = Some(Instant::now() + delay);
        Ok(Vec::new())
    }

    pub(crate) fn is_poll_due(&self) -> bool {
        self.next_poll_at.is_none_or(|time| time <= Instant::now())
            || self.blocking_read.as_ref().is_some_and(AbortOnDropHandle::is_finished)
    }

    pub(crate) async fn wait_until_poll_due(&mut self) -> RedisResult<()> {
        let Some(deadline) = self.next_poll_at else { return Ok(()) };
        if self.blocking_read.is_some() {
            return timeout_at(deadline, self.join_blocking_read()).await.unwrap_or(Ok(()));
        }
        sleep_until(deadline).await;
        Ok(())
    }

    /// Waits up to [`POLL_INTERVAL`] for an entry after `cursors`, and discards it. `XREAD` claims nothing, so no entry
    /// is assigned to a replica that has left.
    fn start_blocking_read(&mut self, cursors: &[String; 2]) {
        self.blocking_read.get_or_insert_with(|| {
            let mut command = redis::pipe();
            command.cmd("XREAD").arg("COUNT").arg(1).arg("BLOCK").arg(POLL_INTERVAL.as_millis() as u64).arg("STREAMS");
            command.arg(&StreamKind::ALL.map(|stream| self.group.get_stream_key(stream))[..]).arg(&cursors[..]);
            let connection = Arc::clone(&self.blocking_connection);
            AbortOnDropHandle::new(tokio::spawn(async move { connection.query(&command).await }))
        });
    }

    async fn join_blocking_read(&mut self) -> RedisResult<()> {
        let Some(blocking_read) = &mut self.blocking_read else { return Ok(()) };
        let outcome = blocking_read.await;
        (self.blocking_read, self.next_poll_at) = (None, None);
        outcome.map_err(std::io::Error::other)?
    }

    async fn poll_group(&mut self, limit: Limit, is_stalled: bool) -> RedisResult<PollOutcome> {
        // Counted before Redis counts: an acknowledgement in between must not look like a lost message.
        let in_flight_count = self.in_flight.count_messages();
        let must_scan_pending = std::mem::replace(&mut self.must_scan_pending, true);
        let Some(status) = self.group.reclaim_pending(&self.types, limit, is_stalled).await? else {
            return Ok(PollOutcome::Unassigned);
        };
        if status.is_recreated {
            tracing::warn!(
                subscriber = %self.group.name,
                stream = self.group.get_stream_key(StreamKind::Events),
                "the consumer group was missing and has been recreated; events may have been lost: reset the relay",
            );
        }
        if status.is_behind_other {
            return Ok(PollOutcome::MustWait);
        }
        if must_scan_pending || status.claimed_count > 0 || status.pending_count > in_flight_count {
            for stream in StreamKind::ALL {
                let pending = self.list_undelivered(stream, limit.count).await?;
                if !pending.is_empty() {
                    let page = self.group.read_pending(stream, &pending, limit).await?;
                    return self.process_page(stream, page, &pending).await.map(PollOutcome::Messages);
                }
            }
        }
        if status.must_wait || !status.may_read {
            self.must_scan_pending = false;
            return Ok(if status.may_read { PollOutcome::MustWait } else { PollOutcome::Unassigned });
        }
        if status.claimed_count > 0 {
            // Redis 7 drops a deleted entry instead of assigning it, and more entries may be left to claim.
            return Ok(PollOutcome::Messages(Vec::new()));
        }
        let page = self.group.read_new(status.next_stream, limit).await?;
        let outcome = match page.entries.is_empty() {
            true => PollOutcome::CaughtUp(status.cursors),
            false => PollOutcome::Messages(self.process_page(status.next_stream, page, &[]).await?),
        };
        self.must_scan_pending = false;
        Ok(outcome)
    }

    /// The oldest `max_count` of this replica's pending entries that are not in flight.
    async fn list_undelivered(&self, stream: StreamKind, max_count: usize) -> RedisResult<Vec<PendingEntry>> {
        // Copied before the scan, for the same reason as `in_flight_count`.
        let in_flight_ids = self.in_flight.copy_ids();
        let (mut undelivered, mut after_id) = (Vec::new(), "0-0".to_owned());
        loop {
            let mut pending = self.group.list_pending(stream, &after_id).await?;
            let next_after_id = pending.get(PAGE_SIZE - 1).map(|entry| entry.id.clone());
            pending.retain(|entry| !in_flight_ids.contains(&stream.format_message_id(&entry.id)));
            pending.truncate(max_count - undelivered.len());
            undelivered.append(&mut pending);
            match next_after_id {
                Some(id) if undelivered.len() < max_count => after_id = id,
                _ => return Ok(undelivered),
            }
        }
    }

    /// Returns the messages for the caller, and acknowledges, defers or dead-letters the other entries. `pending` has
    /// the same indexes as `page.entries`, and is empty for a first delivery.
    async fn process_page(
        &self,
        stream: StreamKind,
        page: Page,
        pending: &[PendingEntry],
    ) -> RedisResult<Vec<Message>> {
        // If a stored pattern is invalid, deferring an entry is safe where skipping it is not.
        let subscriber_types = TypeFilter::new(&page.registered_types).unwrap_or_else(|_| TypeFilter::all());
        let subscriber_types = subscriber_types.union(&self.types);
        let (mut messages, mut skipped_ids) = (Vec::new(), Vec::new());
        for (index, entry) in page.entries.iter().enumerate() {
            let event_type = entry.get_text("event_type").ok().flatten();
            if entry.fields.is_empty() || event_type.is_some_and(|event_type| !subscriber_types.matches(event_type)) {
                skipped_ids.push(entry.id.as_str());
                continue;
            }
            match entry.decode(self.group.get_stream_key(stream)) {
                Ok(event) => messages.push(Message {
                    id: stream.format_message_id(&entry.id),
                    crashes: pending.get(index).map_or(0, |pending| pending.crash_count),
                    state: page.states.get(index).cloned().flatten(),
                    event,
                }),
                Err(error) => self.dead_letter_malformed(stream, entry, &error_chain(&*error)).await?,
            }
        }
        self.group.acknowledge(stream, &skipped_ids, &[]).await?;
        let count = page.entries.iter().filter(|entry| entry.fields.is_empty()).count();
        if count > 0 {
            tracing::warn!(subscriber = %self.group.name, count, "entries were deleted before they were handled");
        }
        if page.has_deferred_keys || messages.iter().any(|message| !self.types.matches(message.event.event_type())) {
            messages = self.group.defer_messages(stream, messages, &self.types).await?;
        }
        // No `await` may follow before the caller has the messages, or a dropped call would lose them.
        self.in_flight.insert_messages(&messages);
        Ok(messages)
    }

    async fn dead_letter_malformed(&self, stream: StreamKind, entry: &Entry, error: &str) -> RedisResult<()> {
        self.group.dead_letter(stream, &entry.id, DeadLetterFields::from_malformed_entry(entry, error)).await?;
        tracing::warn!(subscriber = %self.group.name, entry = entry.id, error, "dead-lettered a malformed entry");
        Ok(())
    }
}
