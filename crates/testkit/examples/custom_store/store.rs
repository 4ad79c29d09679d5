use crate::{Result, transaction::PlainTransaction};
use sendoff_core::{repositories::LoopState, *};
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::sync::{Mutex, watch};

/// One field for each table of a SQL database. The times are those of expiry, except in `inbox`.
#[derive(Clone, Default)]
pub struct Tables {
    pub log: Vec<Entry>,
    pub pruned: Position,
    pub consumers: BTreeMap<SubscriberId, Consumer>,
    pub rows: BTreeMap<(SubscriberId, OutboxId), Failure>,
    pub heartbeats: BTreeMap<WorkerId, (Heartbeat, OffsetDateTime)>,
    pub job_leases: BTreeMap<String, (WorkerId, OffsetDateTime)>,
    pub inbox: BTreeMap<(SubscriberId, Uuid), OffsetDateTime>,
    pub settings: BTreeMap<String, String>,
    last_serial: i64,
}

impl Tables {
    /// A new token or row id. This store cannot be restored, so its tokens need not be random.
    pub fn next_serial(&mut self) -> i64 {
        self.last_serial += 1;
        self.last_serial
    }
}

#[derive(Default)]
pub struct PlainStore {
    committed: watch::Sender<Arc<Tables>>,
    /// Serializes transactions. Readers never take it.
    write_lock: Arc<Mutex<()>>,
    loop_state: LoopState,
}

impl PlainStore {
    pub fn get_snapshot(&self) -> Arc<Tables> {
        self.committed.borrow().clone()
    }

    async fn begin_transaction(&self) -> PlainTransaction {
        PlainTransaction::new(self.committed.clone(), self.write_lock.clone().lock_owned().await)
    }

    /// Runs `operation` in a transaction of its own.
    pub async fn write_tables<T>(&self, operation: impl FnOnce(&mut Tables) -> T) -> Result<T> {
        let mut transaction = Box::new(self.begin_transaction().await);
        let output = operation(&mut transaction.tables);
        transaction.commit().await?;
        Ok(output)
    }
}

/// Every store keeps time in whole microseconds.
pub fn read_clock() -> OffsetDateTime {
    from_unix_micros(to_unix_micros(OffsetDateTime::now_utc()))
}

/// Zero for a time in the future.
pub fn get_age(time: OffsetDateTime) -> Duration {
    (read_clock() - time).try_into().unwrap_or_default()
}

/// The first of `items` that fit in `limit`.
pub fn apply_limit<'a, T: Clone + 'a>(
    limit: Limit,
    items: impl IntoIterator<Item = &'a T>,
    get_entry: impl Fn(&T) -> &Entry,
) -> Vec<T> {
    let (mut page, mut byte_count) = (Vec::new(), 0);
    for item in items.into_iter().take(limit.count) {
        page.push(item.clone());
        byte_count += get_entry(item).event.size();
        if byte_count >= limit.bytes {
            break;
        }
    }
    page
}

#[async_trait]
impl Store for PlainStore {
    async fn migrate(&self) -> Result<()> {
        Ok(())
    }

    async fn check_health(&self) -> Result<()> {
        Ok(())
    }

    async fn begin(&self, _: TransactionKind) -> Result<Box<dyn Transaction>> {
        Ok(Box::new(self.begin_transaction().await))
    }

    async fn get_time(&self) -> Result<OffsetDateTime> {
        Ok(read_clock())
    }

    async fn find_inbox_records(&self, consumer: &SubscriberId, event_ids: &[Uuid]) -> Result<Vec<Uuid>> {
        let tables = self.get_snapshot();
        Ok(event_ids.iter().copied().filter(|&id| tables.inbox.contains_key(&(consumer.clone(), id))).collect())
    }

    async fn delete_expired(&self, records: Expirable, age: Duration, limit: usize) -> Result<u64> {
        let is_old = |time| get_age(time) >= age;
        let is_expired = |row: &Failure| row.due_at.is_none() && row.resolved_at.is_some_and(is_old);
        let deleted_count = self.write_tables(|tables| match records {
            Expirable::Resolved => tables.rows.extract_if(.., |_, row| is_expired(row)).take(limit).count(),
            Expirable::Inbox => tables.inbox.extract_if(.., |_, created_at| is_old(*created_at)).take(limit).count(),
            Expirable::IdempotencyKeys | Expirable::Trail => 0,
        });
        Ok(deleted_count.await? as u64)
    }

    fn get_loop_state(&self) -> &LoopState {
        &self.loop_state
    }
}

#[async_trait]
impl SettingStore for PlainStore {
    async fn list_settings(&self, prefix: &str) -> Result<BTreeMap<String, String>> {
        let tables = self.get_snapshot();
        let matching = tables.settings.iter().filter(|(name, _)| name.starts_with(prefix));
        Ok(matching.map(|(name, value)| (name.clone(), value.clone())).collect())
    }

    async fn put_setting_if(&self, name: &str, expected: Option<&str>, value: Option<&str>) -> Result<bool> {
        self.write_tables(|tables| {
            let is_expected = tables.settings.get(name).map(String::as_str) == expected;
            if is_expected {
                tables.settings.remove(name);
                tables.settings.extend(value.map(|value| (name.to_owned(), value.to_owned())));
            }
            is_expected
        })
        .await
    }
}

impl TrailStore for PlainStore {}
