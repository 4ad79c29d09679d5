//! Reads a page of the log. It arrives in chunks, each with an array for each column, because the server sends those
//! faster than rows.

use crate::{
    database::{Database, Priority, Query},
    values::{Columns, Timestamp, create_corrupt_error, to_bigint, to_row_count},
};
use sendoff_core::{
    Anchor, Entry, Envelope, EnvelopeParts, LaneFilter, Notification, Page, Scan, ScannedPage, StoreError,
};
use sqlx::{Row, postgres::PgRow};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use uuid::Uuid;

const READ_PAGE: &str = "select * from sendoff.read_page($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)";
const SEAL_AND_READ_PAGE: &str = "call sendoff.seal_and_read_page($1, $2, $3, $4, $5, $6, $7, $8, $9, null, null)";
/// A procedure returns one row, so this is one chunk.
const MAX_POLLED_POSITIONS: usize = 1024;

/// The server's allocator returns larger blocks to the kernel, and takes page faults for them in each chunk.
const CHUNK_BYTES: usize = 48 << 10;
/// What an entry takes beside its text.
const ENTRY_BYTES: usize = 100;

/// The positions in a chunk: as many as took [`CHUNK_BYTES`] in the last page.
pub(crate) struct ChunkSize(AtomicUsize);

impl Default for ChunkSize {
    fn default() -> Self {
        Self(AtomicUsize::new(128))
    }
}

impl ChunkSize {
    fn record_page(&self, scan: &Scan<'_>, scanned: &ScannedPage) {
        let position_count = scanned.through.saturating_sub(scan.after.max(scanned.page.pruned)) as usize;
        if position_count > 0 {
            let bytes: usize = scanned.page.entries.iter().map(|entry| entry.event.size() + ENTRY_BYTES).sum();
            self.0.store((position_count.saturating_mul(CHUNK_BYTES) / bytes.max(1)).clamp(4, 4096), Relaxed);
        }
    }
}

/// Which positions a read may return.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Visibility {
    Durable,
    /// Also those of asynchronous seals, which a crash can undo.
    Sealed,
}

impl Database {
    /// Also returns whether `visibility` hid the positions of the last seal.
    pub async fn read_page(&self, scan: &Scan<'_>, visibility: Visibility) -> Result<(ScannedPage, bool), StoreError> {
        let query = bind_scan(self.build_query(READ_PAGE), scan, scan.limit.count)
            .bind(to_row_count(self.chunk_size.0.load(Relaxed)))
            .bind(visibility == Visibility::Durable);
        let (scanned, head) = self.fetch_page(query, scan).await?;
        self.chunk_size.record_page(scan, &scanned);
        let has_hidden_positions = head > scanned.page.anchor.position;
        Ok((scanned, has_hidden_positions))
    }

    /// Seals with an asynchronous commit and then reads, in one round trip. It cannot run in a transaction.
    pub async fn seal_and_read_page(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        let query = bind_scan(self.build_query(SEAL_AND_READ_PAGE), scan, scan.limit.count.min(MAX_POLLED_POSITIONS));
        let (scanned, head) = self.explain_seal_error(self.fetch_page(query, scan).await).await?;
        if head > scan.anchor.position {
            self.notify_locally(Notification::Head(head));
        }
        Ok(scanned)
    }

    /// Also returns the head of the log.
    async fn fetch_page(&self, query: Query, scan: &Scan<'_>) -> Result<(ScannedPage, u64), StoreError> {
        let (mut entries, mut log_state) = (Vec::new(), None);
        let add_chunk = |row: PgRow| {
            log_state = Columns::new(&row).get::<Option<[i64; 6]>>()?;
            decode_chunk(&row, &mut entries)
        };
        self.for_each_row(Priority::Bulk, query, add_chunk).await?;
        let [pruned, head, anchor_position, history_id, through, now] = log_state.ok_or(StoreError::HistoryChanged)?;
        let anchor = Anchor { position: anchor_position.unsigned_abs(), history_id };
        let page = Page { entries, anchor, pruned: pruned.unsigned_abs(), now: Timestamp(now).into() };
        Ok((ScannedPage { page, through: through.unsigned_abs().max(scan.after) }, head.unsigned_abs()))
    }
}

/// Binds `$1` to `$9`.
fn bind_scan(query: Query, scan: &Scan<'_>, position_count: usize) -> Query {
    let (types, lanes) = (&scan.filter.types, &scan.filter.lanes);
    let names = types.patterns().iter().filter(|pattern| !pattern.ends_with('*'));
    let prefixes = types.patterns().iter().filter_map(|pattern| pattern.strip_suffix('*'));
    query
        .bind(to_bigint(scan.after))
        .bind(to_row_count(position_count.max(1)))
        .bind(to_bigint(scan.limit.bytes))
        .bind(to_bigint(scan.anchor.position))
        .bind(scan.anchor.history_id)
        .bind((!types.is_all()).then(|| Vec::from_iter(names)))
        .bind(Vec::from_iter(prefixes))
        .bind((!lanes.is_all()).then(|| to_bigint(lanes.count_lanes())))
        .bind(flag_signed_remainders(lanes))
}

/// Whether `lanes` may match a hash whose signed remainder is each of `1 - lane_count..lane_count`.
///
/// The column `key_hash` is a `bigint`, so half of the hashes are negative there, and so are their remainders.
fn flag_signed_remainders(lanes: &LaneFilter) -> Vec<bool> {
    let lane_count = to_bigint(lanes.count_lanes());
    let may_match = |remainder: i64| {
        (remainder >= 0 && lanes.matches(remainder.cast_unsigned()))
            || (remainder <= 0 && lanes.matches((remainder - lane_count).cast_unsigned()))
    };
    (1 - lane_count..lane_count).map(may_match).collect()
}

/// The columns are in the order of `sendoff.read_page`.
fn decode_chunk(row: &PgRow, entries: &mut Vec<Entry>) -> Result<(), StoreError> {
    let value = row.try_get_raw(1).map_err(create_corrupt_error)?;
    let mut arrays = ArrayReader::new(value.as_bytes().ok())?;
    if arrays.remaining_count == 0 {
        return Ok(());
    }
    let columns: Vec<_> =
        (0..arrays.remaining_count).map(|_| ArrayReader::new(arrays.read()?)).collect::<Result<_, _>>()?;
    let mut columns: [_; 15] = columns.try_into().map_err(|_| create_array_error())?;
    entries.reserve(columns[0].remaining_count);
    while columns[0].remaining_count > 0 {
        entries.push(decode_entry(&mut columns)?);
    }
    Ok(())
}

fn decode_entry(columns: &mut [ArrayReader<'_>; 15]) -> Result<Entry, StoreError> {
    let [position, id, stored_at, event_id, event_type, source, published_at, schema_version, rest @ ..] = columns;
    let [key, aggregate_type, aggregate_id, tenant_id, deliver_at, metadata, payload] = rest;
    Ok(Entry {
        position: u64::from_be_bytes(require_value(position.read_fixed())?),
        id: i64::from_be_bytes(require_value(id.read_fixed())?),
        stored_at: Timestamp(require_value(stored_at.read_unix_micros())?).into(),
        event: Envelope::from_parts(EnvelopeParts {
            event_id: Uuid::from_bytes(require_value(event_id.read_fixed())?),
            event_type: require_value(event_type.read_text())?,
            source: require_value(source.read_text())?,
            timestamp: require_value(published_at.read_unix_micros())?,
            schema_version: u32::from_be_bytes(require_value(schema_version.read_fixed())?),
            key: key.read_text()?,
            aggregate_type: aggregate_type.read_text()?,
            aggregate_id: aggregate_id.read_text()?,
            tenant_id: tenant_id.read_text()?,
            deliver_at: deliver_at.read_unix_micros()?,
            metadata: metadata.read_text()?,
            payload: require_value(payload.read_text())?,
        }),
    })
}

#[inline]
fn require_value<T>(value: Result<Option<T>, StoreError>) -> Result<T, StoreError> {
    value?.ok_or_else(create_array_error)
}

#[cold]
fn create_array_error() -> StoreError {
    create_corrupt_error("`read_page` returned a malformed array")
}

/// The elements of a one-dimensional array in the binary format. The driver's decoder would allocate for each text.
struct ArrayReader<'a> {
    bytes: &'a [u8],
    remaining_count: usize,
}

impl<'a> ArrayReader<'a> {
    /// A null array is empty.
    fn new(array: Option<&'a [u8]>) -> Result<Self, StoreError> {
        let Some(array) = array else { return Ok(Self { bytes: &[], remaining_count: 0 }) };
        // The dimension count, flags, element type, length and lower bound.
        let (header, bytes) = array.split_first_chunk::<20>().ok_or_else(create_array_error)?;
        Ok(Self { bytes, remaining_count: u32::from_be_bytes(header.as_chunks().0[3]) as usize })
    }

    /// The next element; `None` if it is null.
    #[inline]
    fn read(&mut self) -> Result<Option<&'a [u8]>, StoreError> {
        let (length, bytes) = self.bytes.split_first_chunk().ok_or_else(create_array_error)?;
        self.bytes = bytes;
        self.remaining_count = self.remaining_count.saturating_sub(1);
        let Ok(length) = usize::try_from(i32::from_be_bytes(*length)) else { return Ok(None) };
        self.bytes.split_off(..length).ok_or_else(create_array_error).map(Some)
    }

    #[inline]
    fn read_fixed<const N: usize>(&mut self) -> Result<Option<[u8; N]>, StoreError> {
        self.read()?.map(|bytes| bytes.try_into().map_err(|_| create_array_error())).transpose()
    }

    #[inline]
    fn read_text(&mut self) -> Result<Option<&'a str>, StoreError> {
        self.read()?.map(|bytes| str::from_utf8(bytes).map_err(create_corrupt_error)).transpose()
    }

    #[inline]
    fn read_unix_micros(&mut self) -> Result<Option<i64>, StoreError> {
        Ok(self.read_fixed()?.map(|bytes| Timestamp::from_postgres_micros(i64::from_be_bytes(bytes)).0))
    }
}

#[test]
fn signed_remainder_of_a_matching_hash_is_flagged() {
    for (lane_count, lane) in (2..=17).flat_map(|lane_count| (0..lane_count).map(move |lane| (lane_count, lane))) {
        let lanes = LaneFilter::new(usize::from(lane_count), [lane]);
        let flags = flag_signed_remainders(&lanes);
        for hash in (-40..40).chain([i64::MIN, i64::MAX]) {
            let remainder = hash % i64::from(lane_count);
            let is_flagged = flags[(remainder + i64::from(lane_count) - 1) as usize];
            assert!(is_flagged == lanes.matches(hash.cast_unsigned()) || (is_flagged && remainder == 0));
        }
    }
}
