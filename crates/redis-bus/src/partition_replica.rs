//! A replica's membership of one partition, and the outcomes of its messages there.

use crate::{
    dead_letters::DeadLetterFields, error::classify_error, group::ConsumerGroup, in_flight::InFlightMessages,
    stream_kind::StreamKind,
};
use redis::RedisResult;
use sendoff_core::{BusError, Message};
use std::sync::Arc;
use tokio_util::task::AbortOnDropHandle;

/// Its methods take the ids of any partition, and ignore those of the others.
pub(crate) struct PartitionReplica {
    pub(crate) group: Arc<ConsumerGroup>,
    pub(crate) in_flight: Arc<InFlightMessages>,
    heartbeat_task: AbortOnDropHandle<()>,
}

impl PartitionReplica {
    /// `group` has been joined.
    pub(crate) fn start(group: ConsumerGroup) -> Self {
        let group = Arc::new(group);
        let heartbeat_task = AbortOnDropHandle::new(tokio::spawn(send_heartbeats(Arc::clone(&group))));
        Self { group, in_flight: Arc::default(), heartbeat_task }
    }

    pub(crate) async fn acknowledge(&self, ids: &[String]) -> RedisResult<()> {
        let ids: Vec<_> = ids.iter().filter_map(|id| self.group.keys.select_id(id)).collect();
        for stream in StreamKind::ALL {
            let entry_ids: Vec<_> = ids.iter().filter_map(|id| stream.parse_message_id(id)).collect();
            if !entry_ids.is_empty() {
                let mut state_ids = self.in_flight.filter_ids_with_state(&ids);
                state_ids.retain(|id| stream.parse_message_id(id).is_some());
                self.group.acknowledge(stream, &entry_ids, &state_ids).await?;
            }
        }
        self.in_flight.remove_messages(&ids);
        Ok(())
    }

    pub(crate) async fn dead_letter(&self, message: &Message, attempts: u32, error: &str) -> Result<(), BusError> {
        let Some(id) = self.group.keys.select_id(&message.id) else { return Ok(()) };
        for stream in StreamKind::ALL {
            if let Some(entry_id) = stream.parse_message_id(id) {
                let fields = DeadLetterFields::from_event(&message.event, attempts, error)?;
                self.group.dead_letter(stream, entry_id, fields).await.map_err(classify_error)?;
            }
        }
        self.in_flight.remove_messages(&[id]);
        Ok(())
    }

    pub(crate) async fn save_states(&self, states: &[(String, String)]) -> RedisResult<()> {
        let states: Vec<_> =
            states.iter().filter_map(|(id, state)| Some((self.group.keys.select_id(id)?, state.as_str()))).collect();
        // First, because Redis may save the states even if this call fails or is dropped.
        for (id, _) in &states {
            self.in_flight.mark_state_saved(id);
        }
        for stream in StreamKind::ALL {
            let states: Vec<_> =
                states.iter().filter_map(|&(id, state)| Some((stream.parse_message_id(id)?, state))).collect();
            self.group.save_states(stream, &states).await?;
        }
        Ok(())
    }

    pub(crate) async fn leave(&self) -> RedisResult<()> {
        // First, or a heartbeat that follows `leave` would mark the replica alive again.
        self.heartbeat_task.abort();
        self.group.leave().await
    }
}

async fn send_heartbeats(group: Arc<ConsumerGroup>) {
    loop {
        tokio::time::sleep(group.settings.reclaim_after / 5).await;
        if let Err(error) = group.send_heartbeat().await.map_err(classify_error) {
            // The subscription's own calls report the outage.
            tracing::debug!(subscriber = %group.name, %error, "a heartbeat failed");
        }
    }
}
