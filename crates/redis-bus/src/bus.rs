use crate::{
    dead_letters, error::classify_error, group::ConsumerGroup, lag, layout::Layout, partition::Partition, publish,
    settings::Settings, subscription::RedisSubscription,
};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use sendoff_core::{
    BusDeadLetter, BusError, BusIdentity, BusOrder, BusSubscriberStatus, Envelope, EventBus, Start, SubscriberId,
    Subscription, TypeFilter, Uuid,
};
use std::{fmt, sync::Arc};

/// An [`EventBus`] on Redis streams. For each partition, clones share a connection, and a subscription opens two more.
///
/// ```no_run
/// use sendoff_core::{Envelope, EventBus};
/// use sendoff_redis_bus::RedisBus;
///
/// # async fn example() -> Result<(), sendoff_core::BoxError> {
/// let bus = RedisBus::connect("redis://127.0.0.1:6379?stream=shop:events").await?;
/// bus.publish(&[Envelope::new("order.created", &7)?]).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisBus {
    pub(crate) settings: Arc<Settings>,
    pub(crate) partitions: Arc<[Partition]>,
    pub(crate) layout: Arc<Layout>,
}

impl RedisBus {
    /// Opens the bus at `redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]`, or at `rediss://` for TLS.
    ///
    /// It fails if the URL is wrong or the server refuses its credentials or its `partitions`. A server that is down
    /// is no error: the bus connects when it is back, and its calls return [`BusError::Unavailable`] until then.
    ///
    /// | Parameter | Default | Meaning |
    /// |---|---|---|
    /// | `stream` | `sendoff:events` | The stream's key, and the start of every other key |
    /// | `partitions` | `1` | The number of streams, up to 64. It is fixed for one `stream` |
    /// | `max_len` | `1000000` | Entries kept in each stream. With that many unacknowledged, the bus is [full](BusError::Full) |
    /// | `max_entry_bytes` | `67108864` | A larger event is [refused](BusError::Refused) |
    /// | `reclaim_after` | `10s` | How long after its last heartbeat a replica loses its messages |
    /// | `name` | `redis:HOST:PORT/DB/STREAM` | The bus's [name](EventBus::name). If set, it selects the relay |
    /// | `ca_file` | The system's roots | A PEM file with the certificates to trust |
    /// | `cluster` | `false` | The address is a node of a Redis Cluster |
    /// | `sentinel` | None | The address is a sentinel, and this is its name for the primary |
    /// | `sentinel_user`, `sentinel_password` | None | The sentinels' own credentials |
    /// | `nodes` | None | More nodes or sentinels to try, as `HOST:PORT,HOST:PORT` |
    pub async fn connect(url: &str) -> Result<Self, BusError> {
        let settings = Arc::new(Settings::parse(url)?);
        let partitions: Arc<[_]> =
            (0..settings.partition_count).map(|index| Partition::new(&settings, index)).collect();
        let layout = Arc::new(Layout::new(&settings, &partitions));
        match layout.verify().await {
            Ok(()) | Err(BusError::Unavailable(_)) => Ok(Self { settings, partitions, layout }),
            Err(error) => Err(error),
        }
    }

    /// A new replica's group in each partition.
    fn create_groups(&self, name: &SubscriberId, order: BusOrder) -> Vec<ConsumerGroup> {
        let replica_id = Uuid::new_v4();
        let create_group =
            |partition: &Partition| ConsumerGroup::new(&self.settings, &partition.keys, name, replica_id, order);
        self.partitions.iter().map(create_group).collect()
    }
}

impl fmt::Debug for RedisBus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBus").field("name", &self.name()).finish_non_exhaustive()
    }
}

#[async_trait]
impl EventBus for RedisBus {
    fn name(&self) -> String {
        self.settings.get_name().to_owned()
    }

    fn get_identity(&self) -> BusIdentity<'_> {
        BusIdentity::Remote(self)
    }

    fn is_in_process(&self) -> bool {
        false
    }

    async fn publish(&self, events: &[Envelope]) -> Result<(), BusError> {
        publish::publish_events(self, events).await
    }

    async fn subscribe(
        &self,
        name: &SubscriberId,
        types: &TypeFilter,
        start: Start,
        order: BusOrder,
    ) -> Result<Box<dyn Subscription>, BusError> {
        if order == BusOrder::Sequential && self.partitions.len() > 1 {
            return Err(BusError::Misconfigured(format!(
                "the subscriber {name} is sequential, but partitions have no order between them; use another order, \
                 or a stream without `partitions`"
            )));
        }
        self.layout.ensure_stored().await?;
        Ok(Box::new(RedisSubscription::join(self.create_groups(name, order), &self.layout, types, start).await?))
    }

    async fn list_subscribers(&self) -> Result<Vec<BusSubscriberStatus>, BusError> {
        self.layout.verify().await?;
        lag::measure_subscribers(&self.partitions).await.map_err(classify_error)
    }

    async fn unsubscribe(&self, name: &SubscriberId) -> Result<bool, BusError> {
        let groups = self.create_groups(name, BusOrder::Unordered);
        let existed = try_join_all(groups.iter().map(ConsumerGroup::unsubscribe)).await.map_err(classify_error)?;
        Ok(existed.contains(&true))
    }

    async fn list_dead_letters(&self, after: Option<&str>, limit: usize) -> Result<Vec<BusDeadLetter>, BusError> {
        dead_letters::list_dead_letters(&self.partitions, after, limit).await
    }

    async fn replay(&self, ids: &[String]) -> Result<u64, BusError> {
        dead_letters::replay_dead_letters(&self.partitions, ids).await.map_err(classify_error)
    }

    async fn resolve(&self, ids: &[String]) -> Result<u64, BusError> {
        dead_letters::resolve_dead_letters(&self.partitions, ids).await.map_err(classify_error)
    }
}
