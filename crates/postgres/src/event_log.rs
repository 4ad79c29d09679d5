use crate::{
    PostgresStore,
    database::{Database, Query},
    delivery_filter::build_type_condition,
    entry::{ENTRY_COLUMNS, decode_entry},
    error::convert_statement_error,
    page::Visibility,
    values::{Columns, Timestamp, replace_nul, to_bigint, to_interval, to_row_count},
};
use async_trait::async_trait;
use sendoff_core::{
    Anchor, Bounds, Entry, EntryFilter, ErasableEntry, EraseTarget, EventFilter, EventLog, Header, Limit, Lookup,
    Notification, OutboxId, Page, Position, Scan, ScannedPage, SearchTerms, StoreError, Tombstone, TypeFilter,
};
use sqlx::AssertSqlSafe;
use std::time::Duration;
use time::OffsetDateTime;

const DURABLE_HEAD: &str = "(select durable_head from sendoff.get_log_bounds())";
const HEADER_COLUMNS: &str = "log_position, stored_at, event_id, event_type, key, deliver_at";

/// Selects the entries at durable positions whose ids are in the array `ids`.
fn select_entries(ids: &str) -> AssertSqlSafe<String> {
    AssertSqlSafe(format!(
        "select {ENTRY_COLUMNS} from (select distinct unnest({ids}) as outbox_id) requested,
           lateral (select * from sendoff.event where id = outbox_id offset 0) e, sendoff.position_of(e.id)
         where log_position <= {DURABLE_HEAD} order by log_position"
    ))
}

/// Binds `entries($1, $2)` and `log_position <= $3`. `entries` starts at the first kept position, which may be above `after`.
fn bind_range(query: Query, after: Position, through: Position) -> Query {
    query.bind(to_bigint(after)).bind(to_bigint(through.saturating_sub(after))).bind(to_bigint(through))
}

fn decode_header(columns: &mut Columns<'_>) -> Result<Header, StoreError> {
    Ok(Header {
        position: columns.get_number()?,
        stored_at: columns.get_time()?,
        event_id: columns.get()?,
        event_type: columns.get()?,
        key: columns.get()?,
        deliver_at: columns.get_optional_time()?,
    })
}

impl Database {
    /// Assigns positions to the committed events that have none, and returns whether there were any. Only workers may
    /// use the head, since the commit is asynchronous.
    ///
    /// Notifies other processes of the head if `notified_head` is given and differs from it.
    pub async fn seal(&self, notified_head: Option<Position>) -> Result<(Bounds, bool), StoreError> {
        self.run_seal(Visibility::Sealed, notified_head).await
    }

    async fn run_seal(
        &self,
        visibility: Visibility,
        notified_head: Option<Position>,
    ) -> Result<(Bounds, bool), StoreError> {
        let notify =
            notified_head.map(|old| format!(", case when head <> {old} then {} end", self.build_notify_head_sql()));
        let is_durable = visibility == Visibility::Durable;
        let source = self.schema.apply_to(&format!("sendoff.seal_events({is_durable})"));
        let sql = format!("select pruned, head, sealed{} from {source}", notify.unwrap_or_default());
        let mut rows = self.explain_seal_error(self.run_script(sql).await).await?;
        let row = rows.pop().ok_or_else(|| convert_statement_error(sqlx::Error::RowNotFound))?;
        let mut columns = Columns::new(&row);
        let bounds = Bounds { pruned: columns.get_number()?, head: columns.get_number()? };
        let has_sealed = columns.get()?;
        if has_sealed {
            self.notify_locally(Notification::Head(bounds.head));
        }
        Ok((bounds, has_sealed))
    }

    /// If the tables were emptied, replaces the error with one that says so.
    pub async fn explain_seal_error<T>(&self, result: Result<T, StoreError>) -> Result<T, StoreError> {
        if let Err(StoreError::Rejected(_)) = result {
            self.check_health().await?;
        }
        result
    }
}

#[async_trait]
impl EventLog for PostgresStore {
    async fn get_bounds(&self) -> Result<Bounds, StoreError> {
        Ok(self.database.run_seal(Visibility::Durable, None).await?.0)
    }

    async fn read_entries(&self, after: Position, anchor: Anchor, limit: Limit) -> Result<Page, StoreError> {
        let scan = Scan { after, anchor, limit, filter: &EntryFilter::all() };
        let (ScannedPage { mut page, .. }, has_hidden_positions) =
            self.database.read_page(&scan, Visibility::Durable).await?;
        if has_hidden_positions && page.entries.is_empty() {
            self.get_bounds().await?;
            page = self.database.read_page(&scan, Visibility::Durable).await?.0.page;
        }
        // An event that someone deleted by hand ends the page; the next one starts behind it, as after pruning.
        if let Some(index) = page.entries.array_windows().position(|[last, next]| last.position + 1 != next.position) {
            page.entries.truncate(index + 1);
        }
        Ok(page)
    }

    async fn scan_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        Ok(self.database.read_page(scan, Visibility::Sealed).await?.0)
    }

    async fn poll_entries(&self, scan: &Scan<'_>) -> Result<ScannedPage, StoreError> {
        // Behind a pooler, a statement with parameters runs in a transaction, where a procedure cannot commit.
        if self.database.is_pooled {
            self.database.seal(None).await?;
            return self.scan_entries(scan).await;
        }
        self.database.seal_and_read_page(scan).await
    }

    async fn find_entries(&self, lookup: Lookup<'_>) -> Result<Vec<Entry>, StoreError> {
        let build_query = || match lookup {
            Lookup::Ids(ids) => self.database.build_query(select_entries("$1")).bind(ids),
            Lookup::Event(event_id) => self.database.build_query(select_entries("sendoff.ids_of($1)")).bind(event_id),
        };
        // Ids mostly come from a read, and then need no seal.
        if let Lookup::Ids(ids) = lookup {
            let sealed = self.database.fetch_all(build_query(), decode_entry).await?;
            if sealed.len() == ids.len() {
                return Ok(sealed);
            }
        }
        self.get_bounds().await?;
        self.database.fetch_all(build_query(), decode_entry).await
    }

    async fn delete_entries(&self, through: Position, age: Duration, limit: usize) -> Result<u64, StoreError> {
        let query = self.database.build_query("select sendoff.prune_events($1, $2, $3)");
        let query = query.bind(to_bigint(through)).bind(to_interval(age)).bind(to_row_count(limit));
        self.database.fetch_value(query).await.map(i64::unsigned_abs)
    }

    async fn read_headers(&self, after: Position, limit: usize) -> Result<Vec<Header>, StoreError> {
        let sql = AssertSqlSafe(format!(
            "select {HEADER_COLUMNS} from sendoff.entries($1, $2) where log_position <= {DURABLE_HEAD}"
        ));
        let query = self.database.build_query(sql).bind(to_bigint(after)).bind(to_row_count(limit.max(1)));
        self.database.fetch_all(query, decode_header).await
    }

    async fn find_headers(
        &self,
        after: Position,
        through: Position,
        types: &TypeFilter,
    ) -> Result<Vec<Header>, StoreError> {
        let sql = AssertSqlSafe(format!(
            "select {HEADER_COLUMNS} from sendoff.entries($1, $2) where log_position <= $3 and {}",
            build_type_condition("$4")
        ));
        let query = bind_range(self.database.build_query(sql), after, through);
        self.database.fetch_all(query.bind(types.patterns()), decode_header).await
    }

    async fn find_erasable(
        &self,
        after: Position,
        through: Position,
        target: &EraseTarget,
    ) -> Result<Vec<ErasableEntry>, StoreError> {
        let build_query = |column: &str| {
            let sql = format!(
                "select outbox_id, metadata is not distinct from $4, {HEADER_COLUMNS} from sendoff.entries($1, $2)
                 where log_position <= $3 and {column} = $5"
            );
            bind_range(self.database.build_query(AssertSqlSafe(sql)), after, through)
                .bind(Tombstone::Erased.get_metadata())
        };
        let query = match target {
            EraseTarget::EventId(event_id) => build_query("event_id").bind(event_id),
            EraseTarget::Key(key) => build_query("key").bind(key),
            EraseTarget::Tenant(tenant_id) => build_query("tenant_id").bind(tenant_id),
        };
        let decode = |columns: &mut Columns<'_>| {
            Ok(ErasableEntry { id: columns.get()?, is_erased: columns.get()?, header: decode_header(columns)? })
        };
        self.database.fetch_all(query, decode).await
    }

    async fn find_matching_ids(
        &self,
        after: Position,
        through: Position,
        filter: &EventFilter,
    ) -> Result<Vec<OutboxId>, StoreError> {
        let sql = AssertSqlSafe(format!(
            "select array(
               select outbox_id from sendoff.entries($1, $2)
               where log_position <= $3 and ($4::text is null or key = $4) and ($5::text is null or tenant_id = $5)
                 and ($6::text is null or strpos(metadata, $6) > 0) and ($7::text[] is null or {}))",
            build_type_condition("$7")
        ));
        let query = bind_range(self.database.build_query(sql), after, through)
            .bind(filter.key.as_deref().map(replace_nul))
            .bind(filter.tenant_id.as_deref().map(replace_nul))
            .bind(filter.metadata_contains.as_deref().map(replace_nul))
            .bind(filter.types.as_ref().map(TypeFilter::patterns));
        self.database.fetch_value(query).await
    }

    async fn list_search_terms(&self, after: Position, through: Position) -> Result<Vec<SearchTerms>, StoreError> {
        let sql = "select log_position, key, metadata from sendoff.entries($1, $2)
                   where log_position <= $3 and (key is not null or metadata is not null)";
        let decode =
            |columns: &mut Columns<'_>| Ok(SearchTerms::new(columns.get_number()?, columns.get()?, columns.get()?));
        self.database.fetch_all(bind_range(self.database.build_query(sql), after, through), decode).await
    }

    async fn find_position_before(&self, time: OffsetDateTime) -> Result<Position, StoreError> {
        let durable_head = self.get_bounds().await?.head;
        let query = self.database.build_query("select sendoff.position_before($1)").bind(Timestamp::from(time));
        Ok(self.database.fetch_value::<i64>(query).await?.unsigned_abs().min(durable_head))
    }
}
