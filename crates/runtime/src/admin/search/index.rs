//! An index from each key and request id to the blocks of the log that may have it.
//!
//! An index in the database would slow every publish, so workers write this one afterwards, into the store's settings. It
//! covers whole segments of the log. A segment has a setting for each bucket of hashes, so a search reads one for each.

use sendoff_core::{Bounds, Position, SettingWrite, Store, StoreError, Uuid, hash_key};
use serde::{Deserialize, Serialize};
use std::{
    fmt::Write,
    ops::Range,
    time::{Duration, Instant},
};

// These three and `Term::hash` are a part of the stored format.
pub(super) const BLOCK_SIZE: Position = 256;
pub(crate) const SEGMENT_SIZE: Position = 256 * BLOCK_SIZE;
const BUCKET_COUNT: u64 = 128;
/// A bucket is a list of items: four hexadecimal digits of a hash, and two of a block's number in the segment.
const ITEM_LENGTH: usize = 6;
const READ_SIZE: Position = 4096;
/// A step that waited for the store must not stop the indexing for minutes.
const MAX_SLEEP: Duration = Duration::from_secs(5);
const STATE_SETTING: &str = "search_index";

#[derive(Clone, Copy)]
pub(super) enum Term<'a> {
    Key(&'a str),
    RequestId(&'a str),
}

impl Term<'_> {
    /// Its bucket, and the hash in its items.
    fn hash(self) -> (u64, u16) {
        let hash = match self {
            Self::Key(key) => hash_key(Some(key), Uuid::nil()),
            Self::RequestId(id) => !hash_key(Some(id), Uuid::nil()),
        };
        ((hash >> 16) % BUCKET_COUNT, hash as u16)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct IndexState {
    /// The numbers of the segments that are written.
    segments: Range<u64>,
    /// The event at the end of those. If the log has another there, it was emptied or replaced under the index.
    last_event_id: Option<Uuid>,
}

impl IndexState {
    /// Also returns the stored text. A state that cannot be read, or that describes another log, is empty.
    async fn load(store: &dyn Store, bounds: Bounds) -> Result<(Self, Option<String>), StoreError> {
        let text = store.get_setting(STATE_SETTING).await?;
        let state: Self = text.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let end = state.segments.end.saturating_mul(SEGMENT_SIZE);
        let is_valid =
            end <= bounds.pruned || end <= bounds.head && find_event_id(store, end).await? == state.last_event_id;
        Ok((if is_valid { state } else { Self::default() }, text))
    }
}

async fn find_event_id(store: &dyn Store, position: Position) -> Result<Option<Uuid>, StoreError> {
    Ok(store.read_headers(position - 1, 1).await?.first().map(|header| header.event_id))
}

fn format_bucket_name(segment: u64, bucket: u64) -> String {
    format!("search:{segment}:{bucket}")
}

/// The position up to which the index covers the kept log, and the position before each block up to there that may have
/// `term`, in ascending order.
pub(super) async fn find_blocks(
    store: &dyn Store,
    bounds: Bounds,
    term: Term<'_>,
) -> Result<(Position, Vec<Position>), StoreError> {
    let (IndexState { segments, .. }, _) = IndexState::load(store, bounds).await?;
    let (bucket, hash) = term.hash();
    let names = Vec::from_iter(segments.clone().map(|segment| format_bucket_name(segment, bucket)));
    let (buckets, prefix) = (store.get_settings(&names).await?, format!("{hash:04x}"));
    let mut blocks = Vec::new();
    for (segment, name) in segments.clone().zip(&names) {
        let items = buckets.get(name).map_or("", String::as_str).as_bytes().as_chunks::<ITEM_LENGTH>().0;
        let parse_number = |item: &[u8; ITEM_LENGTH]| {
            Position::from_str_radix(str::from_utf8(item.strip_prefix(prefix.as_bytes())?).ok()?, 16).ok()
        };
        blocks.extend(items.iter().filter_map(parse_number).map(|number| segment * SEGMENT_SIZE + number * BLOCK_SIZE));
    }
    Ok((segments.end * SEGMENT_SIZE, blocks))
}

/// The position up to which the index covers the kept log.
pub(crate) async fn get_indexed_position(store: &dyn Store) -> Result<Position, StoreError> {
    let bounds = store.get_bounds().await?;
    let (state, _) = IndexState::load(store, bounds).await?;
    Ok(state.segments.end.max(bounds.pruned / SEGMENT_SIZE) * SEGMENT_SIZE)
}

/// Deletes the pruned segments and writes the missing ones. It stops early if another process does the same.
///
/// After each step it sleeps `get_idle_ratio()` times as long as that took.
pub(crate) async fn update_index(store: &dyn Store, get_idle_ratio: impl FnMut() -> u32) -> Result<(), StoreError> {
    let mut throttle = Throttle { get_idle_ratio, resumed_at: Instant::now() };
    loop {
        let bounds = store.get_bounds().await?;
        let (mut state, stored_text) = IndexState::load(store, bounds).await?;
        let (Range { start, end }, first_kept) = (state.segments, bounds.pruned / SEGMENT_SIZE);
        let next = end.max(first_kept);
        let is_written = if start < end.min(first_kept) {
            state.segments = start + 1..end;
            write_buckets(store, start, |_| None).await?
        } else if (next + 1) * SEGMENT_SIZE <= bounds.head {
            // Read first, so that a restore during the other reads leaves a state that is not valid.
            state.last_event_id = find_event_id(store, (next + 1) * SEGMENT_SIZE).await?;
            state.segments = if start < end { start } else { next }..next + 1;
            let buckets = build_buckets(store, next, &mut throttle).await?;
            write_buckets(store, next, |bucket| Some(buckets[bucket].clone()).filter(|items| !items.is_empty())).await?
        } else {
            return Ok(());
        };
        let text = serde_json::json!(state).to_string();
        if !is_written || !store.put_setting_if(STATE_SETTING, stored_text.as_deref(), Some(&text)).await? {
            return Ok(());
        }
    }
}

struct Throttle<F> {
    get_idle_ratio: F,
    resumed_at: Instant,
}

impl<F: FnMut() -> u32> Throttle<F> {
    async fn sleep_after_step(&mut self) {
        let duration = self.resumed_at.elapsed() * (self.get_idle_ratio)();
        if !duration.is_zero() {
            tokio::time::sleep(duration.min(MAX_SLEEP)).await;
        }
        self.resumed_at = Instant::now();
    }
}

async fn build_buckets(
    store: &dyn Store,
    segment: u64,
    throttle: &mut Throttle<impl FnMut() -> u32>,
) -> Result<Vec<String>, StoreError> {
    let (start, mut items) = (segment * SEGMENT_SIZE, Vec::new());
    for after in (start..start + SEGMENT_SIZE).step_by(READ_SIZE as usize) {
        for entry in store.list_search_terms(after, after + READ_SIZE).await? {
            let terms = [entry.key.as_deref().map(Term::Key), entry.request_id.as_deref().map(Term::RequestId)];
            items.extend(
                terms.into_iter().flatten().map(|term| (term.hash(), (entry.position - 1 - start) / BLOCK_SIZE)),
            );
        }
        throttle.sleep_after_step().await;
    }
    items.sort_unstable();
    items.dedup();
    let mut buckets = vec![String::new(); BUCKET_COUNT as usize];
    for ((bucket, hash), block) in items {
        let _ = write!(buckets[bucket as usize], "{hash:04x}{block:02x}");
    }
    Ok(buckets)
}

/// False if another process wrote one of them meanwhile.
async fn write_buckets(
    store: &dyn Store,
    segment: u64,
    get_value: impl Fn(usize) -> Option<String>,
) -> Result<bool, StoreError> {
    let names = Vec::from_iter((0..BUCKET_COUNT).map(|bucket| format_bucket_name(segment, bucket)));
    let mut stored = store.get_settings(&names).await?;
    let build_write = |(bucket, name)| SettingWrite { expected: stored.remove(&name), value: get_value(bucket), name };
    let writes =
        Vec::from_iter(names.into_iter().enumerate().map(build_write).filter(|write| write.expected != write.value));
    Ok(store.put_settings_if(&writes).await?.into_iter().all(|is_written| is_written))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A fixture with an index would need a whole segment of events.
    #[test]
    fn stored_format_is_that_of_format_2() {
        assert_eq!((BLOCK_SIZE, SEGMENT_SIZE, ITEM_LENGTH), (256, 65_536, 6));
        assert_eq!([Term::Key("order-42").hash(), Term::RequestId("request-1").hash()], [(26, 52796), (95, 15712)]);
        assert_eq!((STATE_SETTING, &*format_bucket_name(3, 7)), ("search_index", "search:3:7"));
        let state: IndexState =
            serde_json::from_str(r#"{"last_event_id":null,"segments":{"end":2,"start":1}}"#).unwrap();
        assert_eq!(state.segments, 1..2);
    }
}
