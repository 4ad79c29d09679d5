//! `OutboxRepository` on a SQLite table that an application already has, proven by `outbox_conformance!`.
//!
//! It blocks on each statement to stay short. A service would use its own pool.

use rusqlite::{Connection, Params, Row};
use sendoff_core::{
    BoxError, Envelope, Error, MAX_DELAY, OffsetDateTime, OutboxId, OutboxRepository, StoreError, async_trait,
    from_unix_micros,
    repositories::{DrainLoop, EntryStatus, Marked, OutboxEntry, OutboxStats},
    to_unix_micros,
};
use std::{sync::Mutex, time::Duration};

/// Times are in Unix microseconds. `available_at` holds both a delay and a claim.
const SCHEMA: &str = "create table app_outbox (
    id integer primary key autoincrement, envelope text not null, status text not null default 'pending',
    created_at integer not null, available_at integer not null, published_at integer,
    retry_count integer not null default 0, last_error text)";
const REQUEUE: &str =
    "update app_outbox set status = 'pending', retry_count = 0, available_at = 0 where status = 'failed'";

struct TableOutbox(Mutex<Connection>);

impl TableOutbox {
    fn create() -> rusqlite::Result<Self> {
        let connection = Connection::open_in_memory()?;
        connection.execute(SCHEMA, [])?;
        Ok(Self(Mutex::new(connection)))
    }

    /// Runs one statement, which is atomic, and converts the rows that it returns.
    fn query<T>(
        &self,
        sql: &str,
        params: impl Params,
        convert: fn(&Row) -> Result<T, BoxError>,
    ) -> Result<Vec<T>, Error> {
        let connection = self.0.lock().expect("no statement panics");
        let run = || connection.prepare(sql)?.query_and_then(params, convert)?.collect();
        Ok(Result::map_err(run(), StoreError::Unavailable)?)
    }

    /// Runs a statement that returns the ids of the rows that it writes.
    fn execute(&self, sql: &str, params: impl Params) -> Result<Vec<OutboxId>, Error> {
        self.query(&format!("{sql} returning id"), params, |row| Ok(row.get(0)?))
    }

    /// Applies `assignments` to a pending entry. They refer to `value` as `?2`.
    async fn update_pending(
        &self,
        assignments: &str,
        id: OutboxId,
        value: impl rusqlite::ToSql,
    ) -> Result<Marked<EntryStatus>, Error> {
        let sql = format!("update app_outbox set {assignments} where status = 'pending' and id = ?1");
        let changed_ids = self.execute(&sql, (id, value))?;
        self.describe_change(id, &changed_ids).await
    }

    async fn describe_change(&self, id: OutboxId, changed_ids: &[OutboxId]) -> Result<Marked<EntryStatus>, Error> {
        if changed_ids.contains(&id) {
            return Ok(Marked::Done);
        }
        Ok(self.get_entry(id).await?.map_or(Marked::Unknown, |entry| Marked::Forbidden(entry.status)))
    }
}

fn read_entry(row: &Row) -> Result<OutboxEntry, BoxError> {
    let event = serde_json::from_str(row.get_ref("envelope")?.as_str()?)?;
    Ok(OutboxEntry {
        status: match row.get_ref("status")?.as_str()? {
            "pending" => EntryStatus::Pending,
            "published" => EntryStatus::Published,
            _ => EntryStatus::Failed,
        },
        published_at: row.get::<_, Option<i64>>("published_at")?.map(from_unix_micros),
        retry_count: row.get("retry_count")?,
        last_error: row.get("last_error")?,
        ..OutboxEntry::new(row.get("id")?, event, from_unix_micros(row.get("created_at")?))
    })
}

fn get_time() -> i64 {
    to_unix_micros(OffsetDateTime::now_utc())
}

fn to_micros(duration: Duration) -> i64 {
    duration.min(MAX_DELAY).as_micros() as i64
}

#[async_trait]
impl OutboxRepository for TableOutbox {
    async fn add_events(&self, events: Vec<Envelope>) -> Result<Vec<OutboxId>, Error> {
        let to_pair =
            |event: &Envelope| Ok((serde_json::to_string(event)?, event.deliver_at().map_or(0, to_unix_micros)));
        let pairs: serde_json::Result<Vec<_>> = events.iter().map(to_pair).collect();
        let pairs = serde_json::json!(pairs.map_err(|error| StoreError::Rejected(error.into()))?);
        let sql = "insert into app_outbox (envelope, available_at, created_at)
            select value ->> 0, value ->> 1, ?2 from json_each(?1) order by key";
        let mut ids = self.execute(sql, (pairs.to_string(), get_time()))?;
        ids.sort();
        Ok(ids)
    }

    async fn claim_pending_events(&self, limit: usize, hold: Duration) -> Result<Vec<OutboxEntry>, Error> {
        let sql = "update app_outbox set available_at = ?1 + ?2 where id in (
            select id from app_outbox where status = 'pending' and available_at <= ?1 order by id limit ?3) returning *";
        let mut entries =
            self.query(sql, (get_time(), to_micros(hold), i64::try_from(limit).unwrap_or(-1)), read_entry)?;
        entries.sort_by_key(|entry| entry.id);
        Ok(entries)
    }

    async fn mark_many_published(&self, ids: &[OutboxId]) -> Result<Vec<Marked<EntryStatus>>, Error> {
        let mut results = Vec::new();
        for &id in ids {
            results.push(self.update_pending("status = 'published', published_at = ?2", id, get_time()).await?);
        }
        Ok(results)
    }

    async fn increment_retry(&self, id: OutboxId, error: &str) -> Result<Marked<EntryStatus>, Error> {
        self.update_pending("retry_count = retry_count + 1, last_error = ?2, available_at = 0", id, error).await
    }

    async fn mark_failed(&self, id: OutboxId, error: &str) -> Result<Marked<EntryStatus>, Error> {
        self.update_pending("status = 'failed', last_error = ?2", id, error).await
    }

    async fn requeue(&self, id: OutboxId) -> Result<Marked<EntryStatus>, Error> {
        self.describe_change(id, &self.execute(&format!("{REQUEUE} and id = ?1"), [id])?).await
    }

    async fn requeue_failed(&self) -> Result<u64, Error> {
        Ok(self.execute(REQUEUE, [])?.len() as u64)
    }

    async fn get_entry(&self, id: OutboxId) -> Result<Option<OutboxEntry>, Error> {
        Ok(self.query("select * from app_outbox where id = ?1", [id], read_entry)?.pop())
    }

    async fn get_stats(&self) -> Result<OutboxStats, Error> {
        let sql = "select count(*) filter (where status = 'pending'), count(*) filter (where status = 'published'),
            count(*) filter (where status = 'failed'), min(created_at) filter (where status = 'pending'),
            coalesce(avg(retry_count) filter (where status = 'pending'), 0.0) from app_outbox";
        let mut rows = self.query(sql, [], |row| {
            let get_count = |index| row.get(index).map(i64::unsigned_abs);
            let (pending, published, failed) = (get_count(0)?, get_count(1)?, get_count(2)?);
            let oldest_pending = row.get::<_, Option<i64>>(3)?.map(from_unix_micros);
            Ok(OutboxStats { pending, published, failed, oldest_pending, mean_retries: row.get(4)? })
        })?;
        Ok(rows.pop().unwrap_or_default())
    }

    async fn cleanup_published(&self, age: Duration) -> Result<u64, Error> {
        Ok(self.execute("delete from app_outbox where published_at <= ?1", [get_time() - to_micros(age)])?.len() as u64)
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let outbox = TableOutbox::create()?;
    outbox.add_event(Envelope::new("order.placed", &7)?).await?;
    let is_sent = tokio::sync::Notify::new();
    let send = async |event: Envelope| {
        println!("sent {}", event.event_type());
        is_sent.notify_one();
        Ok(())
    };
    Ok(DrainLoop::default().run(&outbox, send, is_sent.notified()).await?)
}

#[cfg(test)]
mod tests {
    sendoff_testkit::outbox_conformance!(async || (super::TableOutbox::create().unwrap(), ()));

    #[test]
    fn drain_loop_runs_on_the_table() {
        super::main().unwrap();
    }
}
