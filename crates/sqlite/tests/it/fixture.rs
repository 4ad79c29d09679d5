use rusqlite::Connection;
use sendoff_core::*;
use sendoff_sqlite::{SqliteStore, SqliteTransaction};
use std::{collections::BTreeMap, path::PathBuf, time::Duration};
use tempfile::TempDir;

pub type Unit = Box<dyn Transaction>;

pub const NO_LIMIT: Limit = Limit { count: usize::MAX, bytes: usize::MAX };

/// A store on a new file.
pub struct Fixture {
    pub store: SqliteStore,
    pub path: PathBuf,
    _directory: TempDir,
}

impl Fixture {
    pub async fn without_tables() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("app.db");
        Self { store: SqliteStore::open(&path).await.unwrap(), path, _directory: directory }
    }

    /// With sendoff's tables, and the application's `orders`.
    pub async fn new() -> Self {
        let fixture = Self::without_tables().await;
        fixture.store.migrate().await.unwrap();
        fixture.open_connection().execute_batch("CREATE TABLE orders (id INTEGER PRIMARY KEY)").unwrap();
        fixture
    }

    pub fn open_connection(&self) -> Connection {
        Connection::open(&self.path).unwrap()
    }

    /// Another store on the file, with a busy timeout of 50 ms.
    pub async fn open_store_with_short_timeout(&self) -> SqliteStore {
        SqliteStore::connect(&format!("sqlite://{}?busy_timeout=50", self.path.display())).await.unwrap()
    }

    pub async fn begin(&self) -> Unit {
        self.store.begin(TransactionKind::Application).await.unwrap()
    }

    pub fn list_order_ids(&self) -> Vec<i64> {
        let connection = self.open_connection();
        let mut select = connection.prepare("SELECT id FROM orders ORDER BY id").unwrap();
        select.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    }

    /// The payloads in the log.
    pub async fn list_payloads(&self) -> Vec<i64> {
        let page = self.store.read_entries(0, Anchor::default(), NO_LIMIT).await.unwrap();
        page.entries.iter().map(|entry| entry.event.decode().unwrap()).collect()
    }

    /// Asserts that exactly these orders are committed, each with its event.
    pub async fn assert_orders_and_events(&self, ids: &[i64]) {
        assert_eq!((self.list_order_ids(), self.list_payloads().await), (ids.to_vec(), ids.to_vec()));
    }
}

pub fn create_event(id: i64) -> Envelope {
    Envelope::new("order.created", &id).unwrap()
}

pub async fn execute_sql(unit: &mut Unit, sql: impl Into<String>) -> Result<(), StoreError> {
    let sql = sql.into();
    unit.as_adapter::<SqliteTransaction>()?.call(move |connection| connection.execute_batch(&sql)).await
}

/// Writes an order and its event.
pub async fn insert_order(unit: &mut Unit, id: i64) -> Result<(), StoreError> {
    execute_sql(unit, format!("INSERT INTO orders VALUES ({id})")).await?;
    unit.stage(&[create_event(id)]).await.map(drop)
}

pub async fn commit_order(store: &SqliteStore, id: i64) -> Result<(), StoreError> {
    let mut unit = store.begin(TransactionKind::Application).await?;
    insert_order(&mut unit, id).await?;
    unit.commit().await
}

pub async fn publish_events(store: &SqliteStore, events: &[Envelope]) -> Result<Vec<OutboxId>, StoreError> {
    let mut unit = store.begin(TransactionKind::Application).await?;
    let ids = unit.stage(events).await?;
    unit.commit().await.map(|()| ids)
}

pub fn get_subscriber_id() -> SubscriberId {
    "billing".parse().unwrap()
}

pub async fn create_consumer(store: &SqliteStore, start: Position) {
    let (kind, types) = (ConsumerKind::Subscriber, TypeFilter::all());
    store.create_consumer(&Registration { id: get_subscriber_id(), kind, types, lanes: 1, start }).await.unwrap();
}

pub fn create_heartbeat() -> Heartbeat {
    let (name, ttl) = ("worker".to_owned(), Duration::from_secs(60));
    let (subscribers, declined_lanes) = (vec![get_subscriber_id()], BTreeMap::new());
    Heartbeat { worker: Uuid::new_v4(), name, subscribers, outdated: vec![], declined_lanes, ttl }
}
