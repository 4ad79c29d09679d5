use sendoff_core::{
    Anchor, CheckpointCommit, ConsumerKind, ConsumerStore, DeliveryStatus, DeliveryStore, DueQuery, Entry, Envelope,
    EventLog, FailureFilter, FailureState, Heartbeat, LaneClaim, LaneCommit, LeaseStore, Limit, Notification, OutboxId,
    Position, Progress, Registration, Store, SubscriberId, Transaction, TransactionKind, TypeFilter, Uuid,
};
use sendoff_postgres::{PostgresStore, PostgresTransaction};
use sendoff_test_support::{ScratchDatabase, postgres_url, psql};
use sqlx::{Connection, PgConnection};
use std::time::Duration;
use tokio::{sync::broadcast::Receiver, time::timeout};

/// How long a test waits for something that must happen.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(40);
pub const NO_LIMIT: Limit = Limit { count: 100_000, bytes: 1 << 30 };

pub async fn open_migrated(url: &str) -> PostgresStore {
    let store = PostgresStore::connect(url).await.unwrap();
    store.migrate().await.unwrap();
    store
}

pub async fn create_store() -> (PostgresStore, ScratchDatabase) {
    let database = ScratchDatabase::new();
    (open_migrated(&database.url()).await, database)
}

/// Replaces a scratch database by an empty one whose encoding is SQL_ASCII.
pub fn create_sql_ascii_database() -> ScratchDatabase {
    let database = ScratchDatabase::new();
    let name = database.name();
    let create = format!("create database {name} template template0 encoding 'SQL_ASCII' locale 'C'");
    psql(&postgres_url(), &format!("drop database {name}; {create}"));
    database
}

/// Makes new sessions start with `setting`.
pub fn set_default(database: &ScratchDatabase, setting: &str) {
    database.psql(&format!("alter database {} set {setting}", database.name()));
}

pub fn add_parameter(url: &str, name: &str, value: &str) -> String {
    url::Url::parse(url).unwrap().query_pairs_mut().append_pair(name, value).finish().to_string()
}

pub fn create_event(event_type: &str) -> Envelope {
    Envelope::new(event_type, &()).unwrap()
}

/// An open transaction that has staged one event.
pub async fn begin_with_event(store: &PostgresStore, event_type: &str) -> (Box<dyn Transaction>, OutboxId) {
    let mut transaction = store.begin(TransactionKind::Application).await.unwrap();
    let ids = transaction.stage(&[create_event(event_type)]).await.unwrap();
    (transaction, ids[0])
}

pub async fn publish(store: &PostgresStore, event_type: &str) {
    begin_with_event(store, event_type).await.0.commit().await.unwrap();
}

pub async fn read_log(store: &PostgresStore) -> Vec<Entry> {
    store.get_bounds().await.unwrap();
    store.read_entries(0, Anchor::default(), NO_LIMIT).await.unwrap().entries
}

/// The type of each event in the log.
pub async fn read_event_types(store: &PostgresStore) -> Vec<String> {
    read_log(store).await.iter().map(|entry| entry.event.event_type().to_owned()).collect()
}

pub fn create_heartbeat(commit: &CheckpointCommit, ttl: Duration) -> Heartbeat {
    Heartbeat {
        worker: commit.worker,
        name: "test".into(),
        subscribers: vec![commit.subscriber.clone()],
        outdated: Vec::new(),
        declined_lanes: Default::default(),
        ttl,
    }
}

/// Gives the one lane of `mailer` to a new worker, and returns that worker's commit through `position`.
pub async fn acquire_lane(store: &PostgresStore, position: Position) -> CheckpointCommit {
    let id = SubscriberId::new("mailer").unwrap();
    let kind = ConsumerKind::Subscriber;
    let registration = Registration { id: id.clone(), kind, types: TypeFilter::all(), lanes: 1, start: 0 };
    store.create_consumer(&registration).await.unwrap();
    let mut commit = CheckpointCommit {
        subscriber: id,
        worker: Uuid::new_v4(),
        anchor: Anchor::default(),
        types: None,
        lanes: Vec::new(),
        writes: Vec::new(),
    };
    store.record_heartbeat(&create_heartbeat(&commit, Duration::from_secs(3600))).await.unwrap();
    let expected_token = store.list_consumers(None).await.unwrap()[0].lanes[0].token;
    let claims = [LaneClaim { lane: 0, expected_token, crashes: 0 }];
    let token = store.acquire_lanes(&commit.subscriber, commit.worker, &claims).await.unwrap().unwrap().lanes[0].token;
    commit.lanes.push(LaneCommit { token, finished: Progress::through(position), ..LaneCommit::default() });
    commit
}

pub async fn assert_commits(store: &PostgresStore, commit: &CheckpointCommit) {
    std::assert_matches!(store.commit_checkpoint(commit).await, Ok(sendoff_core::CommitOutcome::Committed { .. }));
}

pub fn create_status(state: FailureState) -> DeliveryStatus {
    DeliveryStatus { state, ..DeliveryStatus::new(0) }
}

/// Selects the rows in lane 0 that are not delayed.
pub fn create_due_query(subscriber: &SubscriberId) -> DueQuery<'_> {
    DueQuery { subscriber, lanes: &[0], is_delayed: false, excluded: &[], due_by: None, limit: NO_LIMIT }
}

pub async fn list_states(store: &PostgresStore) -> Vec<FailureState> {
    let records = store.list_delivery_records(&FailureFilter::any_state(), usize::MAX).await.unwrap();
    records.iter().map(|record| record.status.state).collect()
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(WAIT_TIMEOUT, poll).await.unwrap_or_else(|_| panic!("timed out waiting until {description}"));
}

pub async fn wait_for_notification(notifications: &mut Receiver<Notification>, expected: Notification) {
    let receive = async { while notifications.recv().await.unwrap() != expected {} };
    timeout(WAIT_TIMEOUT, receive).await.unwrap_or_else(|_| panic!("timed out waiting for {expected:?}"));
}

/// How many other sessions of the database meet `condition`.
pub fn count_sessions(database: &ScratchDatabase, condition: &str) -> usize {
    let sql = format!(
        "select count(*) from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()
           and backend_type = 'client backend' and {condition}"
    );
    database.psql(&sql).parse().unwrap()
}

pub async fn wait_until_listening(database: &ScratchDatabase) {
    let listening = "state = 'idle' and (query like 'LISTEN%' or query = '')";
    wait_until("the store listens", async || count_sessions(database, listening) > 0).await;
}

pub fn get_connection(transaction: &mut Box<dyn Transaction>) -> &mut PgConnection {
    transaction.as_adapter::<PostgresTransaction>().unwrap().connection()
}

/// Returns a session that holds the lock that `transaction` needs in order to notify.
pub async fn take_notification_lock(transaction: &mut PgConnection, database: &ScratchDatabase) -> PgConnection {
    let key = sqlx::query_scalar("select ((date_part('epoch', now()) * 10)::bigint % 1000000000)::integer");
    let key: i32 = key.fetch_one(transaction).await.unwrap();
    let mut holder = PgConnection::connect(&database.url()).await.unwrap();
    let lock = sqlx::query("select pg_advisory_lock('sendoff.event'::regclass::oid::integer, $1)");
    lock.bind(key).execute(&mut holder).await.unwrap();
    holder
}
