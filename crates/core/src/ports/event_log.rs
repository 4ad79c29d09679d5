use crate::{
    Anchor, EntryFilter, Envelope, ErasableEntry, EraseTarget, EventFilter, OutboxId, Position, SearchTerms,
    StoreError, TypeFilter,
};
use async_trait::async_trait;
use std::{sync::LazyLock, time::Duration};
use time::OffsetDateTime;
use uuid::Uuid;

/// The log: committed events at dense positions, updated only to become tombstones. Events enter through a
/// [`Transaction`](crate::Transaction).
///
/// If one transaction commits before another stages, the first one's events get the lower positions. A position is
/// durable before any method but the two of a [`Scan`] returns it, and is never reused, even after everything was pruned.
/// Only a restore or a failover reuses durable positions, and an [`Anchor`] detects that.
#[async_trait]
pub trait EventLog: Send + Sync + 'static {
    /// The ends of the log. Every event committed before the call is at or below the head.
    async fn get_bounds(&self) -> Result<Bounds, StoreError>;

    /// Consecutive entries, from the first one kept above `after`.
    ///
    /// There is at least one if there is any up to the last head that [`get_bounds`](Self::get_bounds) or a
    /// [notification](crate::Notification::Head) gave. Fails with [`StoreError::HistoryChanged`] unless the log has `anchor`. The
    /// check and the whole page come from one snapshot.
    async fn read_entries(&self, after: Position, anchor: Anchor, limit: Limit) -> Result<Page, StoreError>;

    /// A worker's [`read_entries`](Self::read_entries). Override it to filter in the database.
    ///
    /// The page may have positions that are not durable yet, provided that a later checkpoint commit that presents its
    /// anchor cannot outlast them, and that a position which is assigned again gets another anchor.
    async fn scan_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        let page = self.read_entries(scan.after, scan.anchor, scan.limit).await?;
        Ok(ScannedPage { through: page.entries.last().map_or(scan.after, |last| last.position), page })
    }

    /// [`scan_entries`](Self::scan_entries), with an anchor that covers every event committed before the call.
    ///
    /// It is all that lies between a notification and a handler. Override it to make one round trip.
    async fn poll_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        self.get_bounds().await?;
        self.scan_entries(scan).await
    }

    /// Checks `anchor` as [`read_entries`](Self::read_entries) does, and returns the anchor of the head.
    async fn renew_anchor(&self, anchor: Anchor) -> Result<Anchor, StoreError> {
        Ok(self.read_entries(Position::MAX, anchor, Limit { count: 1, bytes: 1 }).await?.anchor)
    }

    /// The committed entries that `lookup` names and that are not pruned, by position. It must not scan the log.
    async fn find_entries(&self, lookup: Lookup<'_>) -> Result<Vec<Entry>, StoreError>;

    /// Deletes about `limit` of the oldest entries, and returns how many. 0 means that no more can go.
    ///
    /// An entry goes only if it is at or below `through`, has been in the log for `age`, has nothing kept before it,
    /// and is at or below the [position](crate::Progress::position) of every lane of every consumer, also of one that
    /// registers or is reset meanwhile. With no consumer, nothing goes.
    async fn delete_entries(&self, through: Position, age: Duration, limit: usize) -> Result<u64, StoreError>;

    /// [`read_entries`](Self::read_entries) without the bodies, for counting. Override it if that is cheaper.
    async fn read_headers(&self, after: Position, limit: usize) -> Result<Vec<Header>, StoreError> {
        let page = self.read_entries(after, Anchor::default(), Limit { count: limit, bytes: 8 << 20 }).await?;
        Ok(page.entries.iter().map(Header::from).collect())
    }

    /// The headers of the kept entries of `types` in `after + 1..=through`, by position. `through` may come from a scan.
    ///
    /// Status calls it for thousands of positions at a time. Override it to filter in the database.
    async fn find_headers(
        &self,
        mut after: Position,
        through: Position,
        types: &TypeFilter,
    ) -> Result<Vec<Header>, StoreError> {
        let mut found = Vec::new();
        while after < through {
            let headers = self.read_headers(after, (through - after).min(10_000) as usize).await?;
            after = headers.last().map_or(through, |last| last.position);
            found.extend(
                headers.into_iter().filter(|header| header.position <= through && types.matches(&header.event_type)),
            );
        }
        Ok(found)
    }

    /// The kept entries of `target` in `after + 1..=through`, by position.
    ///
    /// Override it to filter in the database.
    async fn find_erasable(
        &self,
        after: Position,
        through: Position,
        target: &EraseTarget,
    ) -> Result<Vec<ErasableEntry>, StoreError> {
        select_entries(self, after, through, |entry| target.matches(&entry.event).then(|| entry.into())).await
    }

    /// The ids of the kept entries in `after + 1..=through` that match `filter`, by position.
    ///
    /// Override it to filter in the database.
    async fn find_matching_ids(
        &self,
        after: Position,
        through: Position,
        filter: &EventFilter,
    ) -> Result<Vec<OutboxId>, StoreError> {
        select_entries(self, after, through, |entry| filter.matches(&entry.event).then_some(entry.id)).await
    }

    /// The terms of the kept entries in `after + 1..=through`, in any order. Entries that have none may be left out.
    ///
    /// Override it to leave the payloads unread.
    async fn list_search_terms(&self, after: Position, through: Position) -> Result<Vec<SearchTerms>, StoreError> {
        let get_terms =
            |entry: &Entry| SearchTerms::new(entry.position, entry.event.key(), Some(entry.event.metadata()));
        select_entries(self, after, through, |entry| Some(get_terms(entry))).await
    }

    /// The position just before the first kept entry that was stored at or after `time`; the head if there is none.
    ///
    /// This version bisects. Override it if `stored_at` can fall as positions rise.
    async fn find_position_before(&self, time: OffsetDateTime) -> Result<Position, StoreError> {
        let Bounds { pruned: mut low, head: mut high } = self.get_bounds().await?;
        while low < high {
            let middle = low.midpoint(high);
            match self.read_headers(middle, 1).await?.first() {
                Some(header) if header.stored_at < time => low = header.position,
                _ => high = middle,
            }
        }
        Ok(low)
    }
}

/// Reads the whole entries in `after + 1..=through`, and keeps what `select` returns for them.
async fn select_entries<T>(
    log: &(impl EventLog + ?Sized),
    mut after: Position,
    through: Position,
    select: impl Fn(&Entry) -> Option<T>,
) -> Result<Vec<T>, StoreError> {
    let mut selected = Vec::new();
    while after < through {
        let limit = Limit { count: (through - after).min(10_000) as usize, bytes: 8 << 20 };
        let entries = log.read_entries(after, Anchor::default(), limit).await?.entries;
        after = entries.last().map_or(through, |last| last.position);
        selected.extend(entries.iter().filter(|entry| entry.position <= through).filter_map(&select));
    }
    Ok(selected)
}

/// The log holds the positions above `pruned`, up to and including `head`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Bounds {
    /// The highest position that was pruned, or 0.
    pub pruned: Position,
    /// The highest position ever given, or 0.
    pub head: Position,
}

/// A bound on one answer. The first item is returned whatever its size. Either field may be `usize::MAX`.
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    /// The most items.
    pub count: usize,
    /// No item is added once those before it hold about this many bytes.
    pub bytes: usize,
}

/// An event in the log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// The id that staging returned.
    pub id: OutboxId,
    /// Its position in the log.
    pub position: Position,
    /// When it was staged, by the store's clock.
    pub stored_at: OffsetDateTime,
    /// The event.
    pub event: Envelope,
}

/// One read of the log.
#[derive(Debug, Clone)]
pub struct Page {
    /// By position. Only a [`ScannedPage`] has gaps.
    pub entries: Vec<Entry>,
    /// It covers every entry of the page. It is the head's, except that a page of
    /// [`read_entries`](EventLog::read_entries) that has entries may stop at the last durable position.
    pub anchor: Anchor,
    /// As in [`Bounds`].
    pub pruned: Position,
    /// The store's clock at the read.
    pub now: OffsetDateTime,
}

/// A worker's read of the log. The first three fields are as in [`read_entries`](EventLog::read_entries).
#[derive(Debug, Clone, Copy)]
pub struct Scan<'a> {
    /// The scan starts at the first kept position above it.
    pub after: Position,
    /// The scan fails unless the log has it.
    pub anchor: Anchor,
    /// Its count is of positions, whether or not their entries match.
    pub limit: Limit,
    /// A store may return entries that do not match.
    pub filter: &'a EntryFilter,
}

impl Scan<'static> {
    /// A scan that returns no entries: it only checks `anchor`, and gets that of the head.
    pub fn without_entries(anchor: Anchor) -> Self {
        static FILTER: LazyLock<EntryFilter> = LazyLock::new(EntryFilter::all);
        Self { after: Position::MAX, anchor, limit: Limit { count: 1, bytes: 1 }, filter: &FILTER }
    }
}

/// The answer to a [`Scan`].
#[derive(Debug, Clone)]
pub struct ScannedPage {
    /// It has every kept entry in `after + 1..=through` that matches the filter, and none outside that range.
    pub page: Page,
    /// The last position that was scanned, which the anchor covers. It is `after` if no kept entry is above that.
    pub through: Position,
}

/// What decides whether an entry is pending for a consumer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of `Entry` and `Envelope`")]
pub struct Header {
    pub position: Position,
    pub stored_at: OffsetDateTime,
    pub event_id: Uuid,
    pub event_type: String,
    pub key: Option<String>,
    pub deliver_at: Option<OffsetDateTime>,
}

impl Header {
    /// When the entry starts to count as lag: the later of `stored_at` and `deliver_at`.
    pub fn get_due_at(&self) -> OffsetDateTime {
        self.deliver_at.map_or(self.stored_at, |deliver_at| deliver_at.max(self.stored_at))
    }
}

impl From<&Entry> for Header {
    fn from(Entry { position, stored_at, event, .. }: &Entry) -> Self {
        Self {
            position: *position,
            stored_at: *stored_at,
            event_id: event.event_id(),
            event_type: event.event_type().to_owned(),
            key: event.key().map(str::to_owned),
            deliver_at: event.deliver_at(),
        }
    }
}

/// Which entries to [find](EventLog::find_entries).
#[derive(Debug, Clone, Copy)]
pub enum Lookup<'a> {
    /// Those with these ids.
    Ids(&'a [OutboxId]),
    /// Those that carry this event: one for each time that it was published.
    Event(Uuid),
}
