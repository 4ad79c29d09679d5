//! Lets a relay recognise its stream at any address, and detect data loss.
//!
//! Markers are entries of `STREAM:relays`, and a checkpoint is the only entry of `STREAM:relays:ID`, so that a relay
//! needs no permission beyond those for streams and scripts. The first partition has the markers. Every partition has
//! the checkpoint, because on a cluster each can lose data alone.

use crate::{
    RedisBus,
    entry::{Entry, is_entry_id},
    error::classify_error,
    partition::Partition,
    scripts::LIST_EVENT_IDS,
};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use redis::streams::StreamMaxlen;
use sendoff_core::{BusCheckpoint, BusError, RemoteBus, Uuid};

const MARKER_FIELD: &str = "marker";
const SEQUENCE_FIELD: &str = "sequence";
const POSITION_FIELD: &str = "position";
const RECENT_ENTRY_COUNT: usize = 32;

#[async_trait]
impl RemoteBus for RedisBus {
    fn is_named(&self) -> bool {
        self.settings.explicit_name.is_some()
    }

    fn get_location(&self) -> String {
        self.settings.location.clone()
    }

    fn matches_ignoring_address(&self, location: &str) -> bool {
        get_database_and_stream(location) == get_database_and_stream(&self.settings.location)
    }

    /// A marker is `ENTRY_ID/UUID`. Another server can assign the same entry id, but not with the same UUID.
    async fn create_marker(&self) -> Result<String, BusError> {
        self.layout.verify().await?;
        let Partition { keys, connection, publisher } = &self.partitions[0];
        let uuid = Uuid::new_v4().to_string();
        let mut command = redis::pipe();
        command.xadd(keys.format_markers_key(), "*", &[(MARKER_FIELD, &uuid)]);
        let (entry_id,): (String,) = publisher.write_with_memory_retry(|| connection.query_once(&command)).await?;
        Ok(format!("{entry_id}/{uuid}"))
    }

    async fn has_marker(&self, marker: &str) -> Result<bool, BusError> {
        let Some((entry_id, uuid)) = marker.split_once('/').filter(|(entry_id, _)| is_entry_id(entry_id)) else {
            return Ok(false);
        };
        let Partition { keys, connection, .. } = &self.partitions[0];
        let mut command = redis::pipe();
        command.xrange(keys.format_markers_key(), entry_id, entry_id);
        let (entries,): (Vec<Entry>,) = connection.query(&command).await.map_err(classify_error)?;
        if entries.is_empty() {
            // With the wrong number of partitions the marker is under another key, which is no loss of data.
            self.layout.verify().await?;
        }
        Ok(entries.iter().any(|entry| entry.get_text(MARKER_FIELD).is_ok_and(|value| value == Some(uuid))))
    }

    async fn list_recent_event_ids(&self) -> Result<Vec<Uuid>, BusError> {
        let mut event_ids = Vec::new();
        for Partition { keys, connection, .. } in &*self.partitions {
            let mut script = LIST_EVENT_IDS.key(&keys.stream);
            let values: Vec<Vec<u8>> =
                connection.run_script(script.arg(RECENT_ENTRY_COUNT)).await.map_err(classify_error)?;
            event_ids.extend(values.iter().filter_map(|value| Uuid::try_parse_ascii(value).ok()));
        }
        Ok(event_ids)
    }

    async fn write_checkpoint(&self, id: Uuid, checkpoint: BusCheckpoint) -> Result<(), BusError> {
        try_join_all(self.partitions.iter().map(|partition| write_checkpoint(partition, id, checkpoint))).await?;
        Ok(())
    }

    /// The bus has kept only what every partition has kept.
    async fn read_checkpoint(&self, id: Uuid) -> Result<Option<BusCheckpoint>, BusError> {
        let checkpoints = try_join_all(self.partitions.iter().map(|partition| read_checkpoint(partition, id))).await?;
        let Some(checkpoints) = checkpoints.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
        Ok(checkpoints.into_iter().reduce(|first, second| BusCheckpoint {
            sequence: first.sequence.min(second.sequence),
            position: first.position.min(second.position),
        }))
    }

    async fn count_lost_writes(&self) -> Result<u64, BusError> {
        let mut loss_count = 0;
        for Partition { keys, connection, publisher } in &*self.partitions {
            loss_count += publisher.receipts.count_losses(connection, &keys.stream).await.map_err(classify_error)?;
        }
        Ok(loss_count)
    }
}

async fn write_checkpoint(partition: &Partition, id: Uuid, checkpoint: BusCheckpoint) -> Result<(), BusError> {
    let fields = [(SEQUENCE_FIELD, checkpoint.sequence), (POSITION_FIELD, checkpoint.position)];
    let mut command = redis::pipe();
    command.xadd_maxlen(partition.keys.format_checkpoint_key(id), StreamMaxlen::Equals(1), "*", &fields);
    // Not repeated on a new connection, whose server may lack the entries that the checkpoint covers.
    partition.publisher.write_with_memory_retry(|| partition.connection.query_once(&command)).await
}

async fn read_checkpoint(partition: &Partition, id: Uuid) -> Result<Option<BusCheckpoint>, BusError> {
    let mut command = redis::pipe();
    command.xrange(partition.keys.format_checkpoint_key(id), "-", "+");
    let (entries,): (Vec<Entry>,) = partition.connection.query(&command).await.map_err(classify_error)?;
    let parse_field = |name| entries.last()?.get_text(name).ok()??.parse().ok();
    let fields = parse_field(SEQUENCE_FIELD).zip(parse_field(POSITION_FIELD));
    Ok(fields.map(|(sequence, position)| BusCheckpoint { sequence, position }))
}

/// The `DB/STREAM` of `redis:HOST:PORT/DB/STREAM`.
fn get_database_and_stream(location: &str) -> Option<&str> {
    Some(location.strip_prefix("redis:")?.split_once('/')?.1)
}
