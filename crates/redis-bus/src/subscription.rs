use crate::{
    error::classify_error, group::ConsumerGroup, layout::Layout, partition_replica::PartitionReplica,
    receiver::Receiver,
};
use async_trait::async_trait;
use futures_util::future::{join_all, try_join_all};
use redis::RedisResult;
use sendoff_core::{BusError, Limit, Message, Start, Subscription, TypeFilter};
use std::{sync::Arc, time::Duration};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

pub(crate) struct RedisSubscription {
    partitions: Vec<PartitionReplica>,
    receiver: Mutex<Receiver>,
    closed: CancellationToken,
}

impl RedisSubscription {
    /// Takes the group of each partition.
    pub(crate) async fn join(
        groups: Vec<ConsumerGroup>,
        layout: &Arc<Layout>,
        types: &TypeFilter,
        start: Start,
    ) -> Result<Self, BusError> {
        let registered_types =
            try_join_all(groups.iter().map(|group| group.join(types, start))).await.map_err(classify_error)?;
        for (group, mut unhandled_types) in groups.iter().zip(registered_types) {
            unhandled_types.retain(|pattern| !types.matches(pattern));
            if !unhandled_types.is_empty() {
                tracing::warn!(
                    subscriber = %group.name,
                    types = ?unhandled_types,
                    key = group.types_key,
                    "events of these types, and later events of their keys, wait for a replica that handles them; if none will, SREM them from this key",
                );
            }
        }
        let partitions: Vec<_> = groups.into_iter().map(PartitionReplica::start).collect();
        let receiver = Mutex::new(Receiver::new(&partitions, layout, types));
        Ok(Self { partitions, receiver, closed: CancellationToken::new() })
    }

    /// Calls `write` for every partition at once. A failure in one cancels no other.
    async fn write_to_partitions<'a, F>(&'a self, write: impl Fn(&'a PartitionReplica) -> F) -> Result<(), BusError>
    where
        F: Future<Output = RedisResult<()>>,
    {
        join_all(self.partitions.iter().map(write))
            .await
            .into_iter()
            .collect::<RedisResult<()>>()
            .map_err(classify_error)
    }
}

#[async_trait]
impl Subscription for RedisSubscription {
    async fn receive(&self, limit: Limit, wait: Duration) -> Result<Vec<Message>, BusError> {
        if limit.count == 0 {
            return Ok(Vec::new());
        }
        let receive = async { self.receiver.lock().await.receive(limit, wait).await };
        tokio::select! {
            biased;
            () = self.closed.cancelled() => Ok(Vec::new()),
            messages = receive => messages,
        }
    }

    async fn acknowledge(&self, ids: &[String]) -> Result<(), BusError> {
        self.write_to_partitions(|partition| partition.acknowledge(ids)).await
    }

    async fn dead_letter(&self, message: &Message, attempts: u32, error: &str) -> Result<(), BusError> {
        for partition in &self.partitions {
            partition.dead_letter(message, attempts, error).await?;
        }
        Ok(())
    }

    async fn save_states(&self, states: &[(String, String)]) -> Result<(), BusError> {
        self.write_to_partitions(|partition| partition.save_states(states)).await
    }

    async fn is_idle(&self) -> Result<bool, BusError> {
        let checks = self.partitions.iter().map(|partition| partition.group.is_idle());
        Ok(!try_join_all(checks).await.map_err(classify_error)?.contains(&false))
    }

    async fn close(&self) -> Result<(), BusError> {
        self.closed.cancel();
        // Once the receiver is unlocked, its last request precedes `leave`, which releases that request's entries too.
        // The timeout is short: a caller may keep a call to `receive` without polling it.
        let _receiver = tokio::time::timeout(Duration::from_millis(100), self.receiver.lock()).await;
        self.write_to_partitions(PartitionReplica::leave).await
    }
}
