//! Converts Rust values to query parameters, and columns to Rust values.

use crate::error;
use sendoff_core::{Progress, StoreError, SubscriberId, from_unix_micros, to_unix_micros};
use sqlx::{
    Decode, Encode, Postgres, Row, Type,
    encode::IsNull,
    error::BoxDynError,
    postgres::{
        PgArgumentBuffer, PgHasArrayType, PgRow, PgTypeInfo, PgValueRef,
        types::{Oid, PgInterval},
    },
};
use std::{borrow::Cow, time::Duration};
use time::OffsetDateTime;

/// A `timestamptz` in Unix microseconds.
// sqlx's `time` feature would change what an application's own `query!` macros infer.
#[derive(Debug, Clone, Copy)]
pub struct Timestamp(pub(crate) i64);

/// PostgreSQL counts from the year 2000.
const EPOCH_MICROS: i64 = 946_684_800_000_000;
/// The first time that PostgreSQL can hold, in 4714 BC.
const MIN_MICROS: i64 = -211_813_488_000_000_000;

impl From<OffsetDateTime> for Timestamp {
    fn from(time: OffsetDateTime) -> Self {
        Self(to_unix_micros(time))
    }
}

impl From<Timestamp> for OffsetDateTime {
    fn from(time: Timestamp) -> Self {
        from_unix_micros(time.0)
    }
}

impl Timestamp {
    /// The microseconds since the year 2000, which is the binary format.
    pub fn to_postgres_micros(self) -> i64 {
        self.0.saturating_sub(EPOCH_MICROS).max(MIN_MICROS)
    }

    #[inline]
    pub(crate) fn from_postgres_micros(micros: i64) -> Self {
        Self(micros.saturating_add(EPOCH_MICROS))
    }

    pub(crate) fn saturating_duration_since(self, now: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(now.0).try_into().unwrap_or(0))
    }
}

impl Type<Postgres> for Timestamp {
    fn type_info() -> PgTypeInfo {
        PgTypeInfo::with_oid(Oid(1184))
    }
}

impl PgHasArrayType for Timestamp {
    fn array_type_info() -> PgTypeInfo {
        PgTypeInfo::with_oid(Oid(1185))
    }
}

impl Encode<'_, Postgres> for Timestamp {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        Encode::<Postgres>::encode(self.to_postgres_micros(), buffer)
    }
}

impl Decode<'_, Postgres> for Timestamp {
    fn decode(value: PgValueRef<'_>) -> Result<Self, BoxDynError> {
        <i64 as Decode<Postgres>>::decode(value).map(Self::from_postgres_micros)
    }
}

/// At most a thousand years, so that adding it to a time cannot overflow.
pub(crate) fn to_interval(duration: Duration) -> PgInterval {
    let duration = duration.min(Duration::from_secs(1000 * 365 * 86_400));
    PgInterval { months: 0, days: 0, microseconds: to_bigint(duration.as_micros()) }
}

/// Callers say "no limit" with the largest value of their type.
pub(crate) fn to_bigint(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// A number of rows, small enough for the server to add to without overflow.
pub(crate) fn to_row_count(rows: usize) -> i64 {
    to_bigint(rows).min(i32::MAX.into())
}

/// Free text, without the NUL characters that PostgreSQL cannot store.
pub(crate) fn replace_nul(text: &str) -> Cow<'_, str> {
    if text.contains('\0') { text.replace('\0', "\u{fffd}").into() } else { text.into() }
}

/// One field of each item, to bind as an array.
pub(crate) fn map_to_vec<'a, I: 'a, T>(items: impl IntoIterator<Item = &'a I>, field: impl Fn(&'a I) -> T) -> Vec<T> {
    items.into_iter().map(field).collect()
}

/// [`map_to_vec`] for `unnest` in a select list. It is empty if every value is null, since `unnest` pads with nulls faster
/// than it reads them.
pub(crate) fn map_to_nullable<'a, I, T>(items: &'a [I], field: impl Fn(&'a I) -> Option<T>) -> Vec<Option<T>> {
    if items.iter().all(|item| field(item).is_none()) { Vec::new() } else { map_to_vec(items, field) }
}

/// Selects a row for each index of the array parameters from `first_parameter` on, one array for each of `columns`.
///
/// In the select list `unnest` streams; after `from` it would first copy each array.
pub(crate) fn select_arrays(first_parameter: usize, columns: &str) -> String {
    let items =
        (first_parameter..).zip(columns.split(", ")).map(|(number, name)| format!("unnest(${number}) as {name}"));
    format!("select {}", Vec::from_iter(items).join(", "))
}

/// The text of an `int8multirange`, a type that the driver lacks.
pub(crate) fn format_multirange(progress: &Progress) -> String {
    let ranges =
        map_to_vec(progress.ranges(), |range| format!("[{},{})", to_bigint(range.start), to_bigint(range.end)));
    format!("{{{}}}", ranges.join(","))
}

pub(crate) fn create_corrupt_error(cause: impl Into<BoxDynError>) -> StoreError {
    StoreError::Corrupt(cause.into())
}

/// Reads a row's columns from left to right.
pub(crate) struct Columns<'r> {
    row: &'r PgRow,
    next_index: usize,
}

impl<'r> Columns<'r> {
    pub fn new(row: &'r PgRow) -> Self {
        Self { row, next_index: 0 }
    }

    /// The store's own statements fix the types, so comparing them again for every value would only cost time.
    #[inline]
    pub fn get<T: Decode<'r, Postgres>>(&mut self) -> Result<T, StoreError> {
        self.next_index += 1;
        self.row.try_get_unchecked(self.next_index - 1).map_err(error::convert_statement_error)
    }

    /// An integer of any width.
    #[inline]
    pub fn get_number<T: TryFrom<i64>>(&mut self) -> Result<T, StoreError> {
        let number: i64 = self.get()?;
        number.try_into().map_err(|_| create_corrupt_error(format!("{number} is out of range")))
    }

    pub fn get_time(&mut self) -> Result<OffsetDateTime, StoreError> {
        self.get::<Timestamp>().map(Into::into)
    }

    pub fn get_optional_time(&mut self) -> Result<Option<OffsetDateTime>, StoreError> {
        Ok(self.get::<Option<Timestamp>>()?.map(Into::into))
    }

    pub fn get_subscriber(&mut self) -> Result<SubscriberId, StoreError> {
        SubscriberId::new(self.get()?).map_err(create_corrupt_error)
    }

    /// The inverse of [`format_multirange`].
    pub fn get_progress(&mut self) -> Result<Progress, StoreError> {
        let bounds = self.get::<&str>()?.split(['{', '[', ',', ')', '}']).filter(|bound| !bound.is_empty());
        let bounds: Vec<u64> = bounds.map(str::parse).collect::<Result<_, _>>().map_err(create_corrupt_error)?;
        match bounds.as_chunks() {
            (ranges, []) => Ok(Progress::from_ranges(ranges.iter().map(|&[start, end]| start..end))),
            _ => Err(create_corrupt_error("a range in `lane.finished` has no upper bound")),
        }
    }
}
