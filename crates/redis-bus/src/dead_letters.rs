//! The dead-letter stream: `subscriber`, `attempts` and `error`, then the event's own fields.

use crate::{
    entry::{self, Entry, is_entry_id, parse_entry_id},
    error::classify_error,
    keys::{Keys, split_id},
    partition::Partition,
    scripts::REPLAY,
};
use redis::RedisResult;
use sendoff_core::{BusDeadLetter, BusError, Envelope};

/// Starts the name of each field of a malformed entry, so that none collides with a dead letter's own fields.
const RAW_FIELD_PREFIX: &[u8] = b"raw:";
/// Lua cannot pass a command much over 7,000 arguments.
const MAX_RAW_FIELDS: usize = 3000;
/// Dead letters in one request.
const PAGE_SIZE: usize = 100;

/// The names and values of a new dead letter, alternating.
pub(crate) struct DeadLetterFields(pub(crate) Vec<Vec<u8>>);

impl DeadLetterFields {
    fn new(attempts: u32, error: &str) -> Self {
        Self(["attempts", &attempts.to_string(), "error", error].map(Vec::from).into())
    }

    pub(crate) fn from_event(event: &Envelope, attempts: u32, error: &str) -> Result<Self, BusError> {
        let mut fields = Self::new(attempts, error);
        entry::encode(event, |name, value| fields.0.extend([name.into(), value.into()]))
            .map_err(|source| BusError::Refused { index: 0, source })?;
        Ok(fields)
    }

    pub(crate) fn from_malformed_entry(entry: &Entry, error: &str) -> Self {
        let mut fields = Self::new(0, &format!("entry {} is not an event: {error}", entry.id));
        for (name, value) in entry.fields.iter().take(MAX_RAW_FIELDS) {
            fields.0.extend([[RAW_FIELD_PREFIX, name].concat(), value.clone()]);
        }
        fields
    }
}

/// Merges the partitions by entry id, and then by index.
pub(crate) async fn list_dead_letters(
    partitions: &[Partition],
    after: Option<&str>,
    limit: usize,
) -> Result<Vec<BusDeadLetter>, BusError> {
    let Some((after_id, after_index)) = split_id(after.unwrap_or("0-0")).filter(|(id, _)| is_entry_id(id)) else {
        return Err(BusError::Misconfigured("the id of a Redis dead letter looks like 1700000000000-0".to_owned()));
    };
    let mut dead_letters = Vec::new();
    for partition in partitions {
        let start = if partition.keys.index > after_index { after_id.to_owned() } else { format!("({after_id}") };
        dead_letters.extend(list_partition(partition, start, limit).await.map_err(classify_error)?);
        dead_letters.sort_by_cached_key(|letter| split_id(&letter.id).map(|(id, index)| (parse_entry_id(id), index)));
        dead_letters.truncate(limit);
    }
    Ok(dead_letters)
}

/// `start` is the start of an `XRANGE`.
async fn list_partition(partition: &Partition, mut start: String, limit: usize) -> RedisResult<Vec<BusDeadLetter>> {
    let key = partition.keys.format_dead_letters_key();
    let mut dead_letters = Vec::new();
    while dead_letters.len() < limit {
        let mut read = redis::pipe();
        read.xrange_count(&key, &start, "+", PAGE_SIZE.min(limit - dead_letters.len()));
        let (page,): (Vec<Entry>,) = partition.connection.query(&read).await?;
        dead_letters.extend(page.iter().map(|entry| parse_dead_letter(entry, &key)));
        let Some(last) = page.get(PAGE_SIZE - 1) else { break };
        start = format!("({}", last.id);
    }
    for dead_letter in &mut dead_letters {
        partition.keys.qualify_id(&mut dead_letter.id);
    }
    Ok(dead_letters)
}

fn parse_dead_letter(entry: &Entry, stream: &str) -> BusDeadLetter {
    let get_text = |name| entry.get_text(name).ok().flatten().unwrap_or_default();
    let to_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let raw = entry
        .fields
        .iter()
        .filter_map(|(name, value)| Some((to_text(name.strip_prefix(RAW_FIELD_PREFIX)?), to_text(value))));
    BusDeadLetter {
        id: entry.id.clone(),
        subscriber: get_text("subscriber").to_owned(),
        attempts: get_text("attempts").parse().unwrap_or_default(),
        error: get_text("error").to_owned(),
        failed_at: entry.get_timestamp(),
        event: entry.decode(stream).ok(),
        fields: raw.collect(),
    }
}

pub(crate) async fn replay_dead_letters(partitions: &[Partition], ids: &[String]) -> RedisResult<u64> {
    let mut replayed_count = 0;
    for Partition { keys, connection, .. } in partitions {
        for page in select_entry_ids(keys, ids).chunks(PAGE_SIZE) {
            let mut script = REPLAY.key(keys.format_dead_letters_key());
            replayed_count += connection.run_script::<u64>(script.arg(keys.format_replays_key("")).arg(page)).await?;
        }
    }
    Ok(replayed_count)
}

pub(crate) async fn resolve_dead_letters(partitions: &[Partition], ids: &[String]) -> RedisResult<u64> {
    let mut deleted_count = 0;
    for Partition { keys, connection, .. } in partitions {
        for page in select_entry_ids(keys, ids).chunks(PAGE_SIZE) {
            let (count,): (u64,) = connection.query(redis::pipe().xdel(keys.format_dead_letters_key(), page)).await?;
            deleted_count += count;
        }
    }
    Ok(deleted_count)
}

fn select_entry_ids<'a>(keys: &Keys, ids: &'a [String]) -> Vec<&'a str> {
    ids.iter().filter_map(|id| keys.select_id(id)).filter(|id| is_entry_id(id)).collect()
}
