//! One replica's requests about its consumer group in one partition.

use crate::{
    connection::Connection, dead_letters::DeadLetterFields, keys::Keys, page::Page, scripts, settings::Settings,
    stream_kind::StreamKind,
};
use redis::{FromRedisValue, ParsingError, RedisResult, Script, ScriptInvocation, Value};
use sendoff_core::{BusOrder, Limit, Message, Start, SubscriberId, TypeFilter, Uuid};
use std::{collections::HashSet, sync::Arc};

/// The most entries in one command or script call.
pub(crate) const PAGE_SIZE: usize = 1000;

/// The status of the group just before a read.
pub(crate) struct GroupStatus {
    pub(crate) is_recreated: bool,
    /// Another consumer holds entries that an entry read now could overtake. For an unordered replica, only a consumer
    /// that may be dead counts.
    pub(crate) must_wait: bool,
    /// False if the partition is assigned to another replica, or one waits to claim its deferred entries.
    pub(crate) may_read: bool,
    /// Even the entries that this replica holds would overtake another consumer's.
    pub(crate) is_behind_other: bool,
    /// Entries that this call assigned to the replica.
    pub(crate) claimed_count: usize,
    /// Entries that the replica held before this call.
    pub(crate) pending_count: usize,
    pub(crate) next_stream: StreamKind,
    /// The group's last delivered id in each of [`StreamKind::ALL`].
    pub(crate) cursors: [String; 2],
}

impl FromRedisValue for GroupStatus {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let (is_recreated, must_wait, may_read, is_behind_other, claimed_count, pending_count, has_replays, cursors) =
            FromRedisValue::from_redis_value(value)?;
        let next_stream = if has_replays { StreamKind::Replays } else { StreamKind::Events };
        Ok(Self {
            is_recreated,
            must_wait,
            may_read,
            is_behind_other,
            claimed_count,
            pending_count,
            next_stream,
            cursors,
        })
    }
}

/// An unacknowledged entry of this replica.
pub(crate) struct PendingEntry {
    pub(crate) id: String,
    pub(crate) crash_count: u32,
}

pub(crate) struct ConsumerGroup {
    pub(crate) settings: Arc<Settings>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) name: SubscriberId,
    pub(crate) types_key: String,
    consumer: String,
    pub(crate) order: BusOrder,
    replays_key: String,
    states_key: String,
    deferred_key: String,
    /// Not shared with the publisher, so that a large publish cannot delay a heartbeat.
    connection: Connection,
}

impl ConsumerGroup {
    pub(crate) fn new(
        settings: &Arc<Settings>,
        keys: &Arc<Keys>,
        name: &SubscriberId,
        replica_id: Uuid,
        order: BusOrder,
    ) -> Self {
        Self {
            settings: Arc::clone(settings),
            keys: Arc::clone(keys),
            name: name.clone(),
            types_key: keys.format_key("types:") + name,
            // `reclaim_pending.lua` distinguishes a replica from a consumer in another language by this prefix.
            consumer: format!("sendoff:{replica_id}"),
            order,
            replays_key: keys.format_replays_key(name),
            states_key: keys.format_key("states:") + name,
            deferred_key: keys.format_key("deferred:") + name,
            connection: Connection::new(&settings.topology, &keys.stream),
        }
    }

    pub(crate) fn get_stream_key(&self, stream: StreamKind) -> &str {
        match stream {
            StreamKind::Replays => &self.replays_key,
            StreamKind::Events => &self.keys.stream,
        }
    }

    /// Whether each partition is assigned to one replica. A single stream goes to whichever replica finds it free.
    fn divides_partitions(&self) -> bool {
        self.order.is_ordered() && self.settings.partition_count > 1
    }

    /// Supplies the keys and arguments that `group.lua` names.
    fn prepare_script(&self, script: &'static Script) -> ScriptInvocation<'static> {
        let keys = &self.keys;
        let mut call = script.key(&keys.stream);
        call.key(&self.replays_key).key(&self.types_key).key(keys.format_key("removed:") + &self.name);
        call.key(keys.format_dead_letters_key()).key(&self.states_key).key(&self.deferred_key);
        call.arg(self.name.as_str()).arg(&self.consumer).arg(keys.format_heartbeat_prefix());
        call.arg(self.settings.reclaim_after.as_millis() as u64);
        call
    }

    /// Also supplies the arguments that `batch.lua` names.
    fn prepare_batch_script(&self, script: &'static Script, limit: Limit) -> ScriptInvocation<'static> {
        let mut call = self.prepare_script(script);
        call.arg(limit.count).arg(limit.bytes);
        call
    }

    /// Returns the patterns that any replica has registered.
    pub(crate) async fn join(&self, types: &TypeFilter, start: Start) -> RedisResult<Vec<String>> {
        let start_id = match start {
            Start::Beginning => "0",
            Start::Now => "$",
        };
        self.connection.run_script(self.prepare_script(&scripts::JOIN).arg(start_id).arg(types.patterns())).await
    }

    pub(crate) async fn send_heartbeat(&self) -> RedisResult<()> {
        self.connection.run_script(&self.prepare_script(&scripts::HEARTBEAT)).await
    }

    /// Returns `None` if the subscriber was removed.
    pub(crate) async fn reclaim_pending(
        &self,
        types: &TypeFilter,
        limit: Limit,
        is_stalled: bool,
    ) -> RedisResult<Option<GroupStatus>> {
        let mut call = self.prepare_batch_script(&scripts::RECLAIM_PENDING, limit);
        call.arg(self.order.is_ordered()).arg(self.keys.index).arg(self.divides_partitions()).arg(is_stalled);
        self.connection.run_script(call.arg(types.patterns())).await
    }

    /// Reads entries that no replica has received, without waiting.
    pub(crate) async fn read_new(&self, stream: StreamKind, limit: Limit) -> RedisResult<Page> {
        let mut call = self.prepare_batch_script(&scripts::READ_NEW, limit);
        // After a lost reply, a second call would return later entries ahead of the lost ones.
        self.connection.run_script_once(call.arg(self.order.is_ordered()).arg(self.get_stream_key(stream))).await
    }

    /// Up to [`PAGE_SIZE`] of this replica's pending entries after `after_id`.
    pub(crate) async fn list_pending(&self, stream: StreamKind, after_id: &str) -> RedisResult<Vec<PendingEntry>> {
        let (key, start) = (self.get_stream_key(stream), format!("({after_id}"));
        let mut command = redis::pipe();
        command.xpending_consumer_count(key, &*self.name, start, "+", PAGE_SIZE, &self.consumer);
        let (rows,): (Vec<(String, String, u64, u32)>,) = self.connection.query(&command).await?;
        let entries = rows
            .into_iter()
            .map(|(id, _, _, delivery_count)| PendingEntry { id, crash_count: delivery_count.saturating_sub(1) });
        Ok(entries.collect())
    }

    /// Reads the prefix of `pending` that `limit` allows.
    pub(crate) async fn read_pending(
        &self,
        stream: StreamKind,
        pending: &[PendingEntry],
        limit: Limit,
    ) -> RedisResult<Page> {
        let ids: Vec<_> = pending.iter().map(|entry| &entry.id).collect();
        let mut call = self.prepare_batch_script(&scripts::READ_PENDING, limit);
        self.connection.run_script(call.arg(self.get_stream_key(stream)).arg(ids)).await
    }

    /// Acknowledges `entry_ids`, then deletes the states of the message ids in `state_ids`. If the connection breaks in
    /// between, `reclaim_pending.lua` deletes those states.
    pub(crate) async fn acknowledge(
        &self,
        stream: StreamKind,
        entry_ids: &[&str],
        state_ids: &[&str],
    ) -> RedisResult<()> {
        if entry_ids.is_empty() {
            return Ok(());
        }
        let mut commands = redis::pipe();
        for chunk in entry_ids.chunks(PAGE_SIZE) {
            commands.xack(self.get_stream_key(stream), self.name.as_str(), chunk);
            if stream == StreamKind::Replays {
                commands.xdel(&self.replays_key, chunk);
            }
        }
        for chunk in state_ids.chunks(PAGE_SIZE) {
            commands.hdel(&self.states_key, chunk);
        }
        self.connection.query(&commands).await
    }

    /// Takes pairs of entry id and state.
    pub(crate) async fn save_states(&self, stream: StreamKind, states: &[(&str, &str)]) -> RedisResult<()> {
        for chunk in states.chunks(PAGE_SIZE) {
            let mut call = self.prepare_script(&scripts::SAVE_STATES);
            self.connection.run_script::<()>(call.arg(self.get_stream_key(stream)).arg(chunk)).await?;
        }
        Ok(())
    }

    /// Reserves the messages that `types` excludes for a replica with wider types, and with them every later message of
    /// their keys. Returns the others. `messages` is at most a page.
    pub(crate) async fn defer_messages(
        &self,
        stream: StreamKind,
        mut messages: Vec<Message>,
        types: &TypeFilter,
    ) -> RedisResult<Vec<Message>> {
        let mut call = self.prepare_script(&scripts::DEFER_ENTRIES);
        call.arg(self.get_stream_key(stream));
        for Message { id, event, .. } in &messages {
            let unhandled_type = Some(event.event_type()).filter(|event_type| !types.matches(event_type));
            // A dead letter has left its key's order.
            let order_key = self.order.get_order_key(event).filter(|_| stream == StreamKind::Events);
            call.arg(stream.parse_message_id(id)).arg(unhandled_type.unwrap_or("")).arg(order_key.unwrap_or(""));
        }
        let held_ids: HashSet<String> = self.connection.run_script(&call).await?;
        messages.retain(|message| stream.parse_message_id(&message.id).is_some_and(|id| held_ids.contains(id)));
        Ok(messages)
    }

    pub(crate) async fn dead_letter(&self, stream: StreamKind, id: &str, fields: DeadLetterFields) -> RedisResult<()> {
        let mut call = self.prepare_script(&scripts::DEAD_LETTER);
        self.connection.run_script(call.arg(self.get_stream_key(stream)).arg(id).arg(fields.0)).await
    }

    pub(crate) async fn is_idle(&self) -> RedisResult<bool> {
        self.connection.run_script(&self.prepare_script(&scripts::IS_IDLE)).await
    }

    pub(crate) async fn leave(&self) -> RedisResult<()> {
        while !self.connection.run_script::<bool>(self.prepare_script(&scripts::LEAVE).arg(PAGE_SIZE)).await? {}
        Ok(())
    }

    pub(crate) async fn unsubscribe(&self) -> RedisResult<bool> {
        self.connection.run_script(&self.prepare_script(&scripts::UNSUBSCRIBE)).await
    }
}
