use crate::{recording_bus::RecordingBus, test_database::TestDatabase};
use sendoff_core::{BoxError, Envelope, Failure, FailureFilter, FromEnvelope, Store, TypeFilter, error_chain};
use sendoff_memory::{MemoryBus, MemoryStore};
use sendoff_runtime::{Routing, Sendoff, Worker};
use std::{any::Any, collections::HashSet, sync::Arc, time::Duration};

/// An application's view of sendoff in a unit test: the real publisher and worker, on a store and a bus of its own.
///
/// The store is in memory. For code that runs SQL, the features `sqlite` and `postgres` add `on_sqlite` and
/// `on_postgres`.
///
/// ```
/// use sendoff_core::{Envelope, Start};
/// use sendoff_runtime::Subscriber;
/// use sendoff_testkit::TestApp;
/// use std::time::Duration;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let app = TestApp::new();
/// let flaky = Subscriber::new("mailer", Start::Beginning, |_| async {
///     if sendoff_runtime::attempt() == Some(1) { Err("the mail server is down".into()) } else { Ok(()) }
/// });
/// let worker = app.sendoff().worker().subscribe(flaky);
///
/// app.sendoff().publish(Envelope::new("order.placed", &7).unwrap()).await;
/// app.assert_published("order.placed");
///
/// app.run_until_idle(&worker).await;
/// assert_eq!(app.retrying().await.len(), 1);
/// app.advance(Duration::from_secs(1));
/// app.run_until_idle(&worker).await;
/// assert!(app.retrying().await.is_empty());
/// # }
/// ```
pub struct TestApp {
    sendoff: Sendoff,
    store: Arc<dyn Store>,
    bus: Arc<RecordingBus>,
    /// Declared last, so that a scratch database outlives the store.
    database: Box<dyn TestDatabase>,
}

impl Default for TestApp {
    fn default() -> Self {
        Self::new()
    }
}

impl TestApp {
    /// An empty store and bus, with the default routing.
    pub fn new() -> Self {
        Self::with_routing(Routing::default())
    }

    /// An empty store and bus. A bus subscriber hears only what is sent after its worker has run once.
    pub fn with_routing(routing: Routing) -> Self {
        let store = MemoryStore::new();
        Self::on_database(Arc::new(store.clone()), store).routing(routing)
    }

    pub(crate) fn on_database(store: Arc<dyn Store>, database: impl TestDatabase) -> Self {
        let bus = Arc::default();
        let sendoff = build_handle(&store, &bus, &database, Routing::default());
        Self { sendoff, store, bus, database: Box::new(database) }
    }

    /// Sets the routing. Call it before [`sendoff`](Self::sendoff), whose earlier clones keep theirs.
    #[must_use]
    pub fn routing(mut self, routing: Routing) -> Self {
        self.sendoff = build_handle(&self.store, &self.bus, &*self.database, routing);
        self
    }

    #[track_caller]
    pub(crate) fn get_database<T: TestDatabase>(&self, message: &str) -> &T {
        (&*self.database as &dyn Any).downcast_ref().expect(message)
    }

    /// The handle to give to the code under test.
    pub fn sendoff(&self) -> &Sendoff {
        &self.sendoff
    }

    /// The store, for injecting failures and for reading what transactions wrote. It panics on a SQL store.
    #[track_caller]
    pub fn store(&self) -> &MemoryStore {
        self.get_database("`store` needs the memory store of `TestApp::new`")
    }

    /// The bus, for injecting failures.
    pub fn bus(&self) -> &MemoryBus {
        &self.bus.inner
    }

    /// Moves the clock, which decides when retries on either route, delayed events and backfills are due.
    #[track_caller]
    pub fn advance(&self, by: Duration) {
        expect_success(self.database.advance_clock(by), "moving the clock");
    }

    /// Runs `worker` until nothing more is due, follow-up events included.
    ///
    /// # Panics
    ///
    /// If the worker is misconfigured or the store fails. [`Worker::run_due`] returns that error instead.
    pub async fn run_until_idle(&self, worker: &Worker) {
        if let Err(error) = worker.clone().run_due().await {
            panic!("the worker failed: {}", error_chain(&error));
        }
    }

    /// Every event committed to the outbox, and then every other one sent to the bus.
    pub fn published(&self) -> Vec<Envelope> {
        let mut events = expect_success(self.database.list_events(), "reading the log");
        let stored: HashSet<_> = events.iter().map(Envelope::event_id).collect();
        events.extend(self.bus.sent().into_iter().filter(|event| !stored.contains(&event.event_id())));
        events
    }

    /// The payloads of the [published](Self::published) events of the types that `T` declares.
    #[track_caller]
    pub fn published_as<T: FromEnvelope>(&self) -> Vec<T> {
        let payloads: Result<_, _> = self.filter_published(T::EVENT_TYPES).iter().map(T::from_envelope).collect();
        payloads.expect("a published payload cannot be read")
    }

    /// Fails unless exactly one event that matches `pattern` was published. Returns it.
    #[track_caller]
    pub fn assert_published(&self, pattern: &str) -> Envelope {
        let mut events = self.filter_published(&[pattern]);
        assert!(
            events.len() == 1,
            "expected one {pattern} event, but these were published: {:?}",
            self.list_published_types()
        );
        events.remove(0)
    }

    /// Fails if an event that matches `pattern` was published. `*` matches all.
    #[track_caller]
    pub fn assert_not_published(&self, pattern: &str) {
        let none = self.filter_published(&[pattern]).is_empty();
        assert!(none, "expected no {pattern} event, but these were published: {:?}", self.list_published_types());
    }

    /// The dead letters of durable subscribers and of the relay.
    pub async fn dead_letters(&self) -> Vec<Failure> {
        self.list_rows(FailureFilter::default()).await
    }

    /// The deliveries that wait for a retry.
    pub async fn retrying(&self) -> Vec<Failure> {
        self.list_rows(FailureFilter { states: vec![sendoff_core::FailureState::Retrying], ..FailureFilter::default() })
            .await
    }

    async fn list_rows(&self, filter: FailureFilter) -> Vec<Failure> {
        self.sendoff.dlq().get_failed_events(&filter, usize::MAX).await.expect("the store is unavailable")
    }

    #[track_caller]
    fn filter_published(&self, patterns: &[&str]) -> Vec<Envelope> {
        let types = TypeFilter::new(patterns).expect("the pattern is not valid");
        self.published().into_iter().filter(|event| types.matches(event.event_type())).collect()
    }

    fn list_published_types(&self) -> Vec<String> {
        self.published().iter().map(|event| event.event_type().to_owned()).collect()
    }
}

fn build_handle(
    store: &Arc<dyn Store>,
    bus: &Arc<RecordingBus>,
    database: &dyn TestDatabase,
    routing: Routing,
) -> Sendoff {
    let builder =
        Sendoff::builder().store(store.clone()).bus(bus.clone()).routing(routing).clock(database.share_clock());
    builder.build().expect("every routing accepts a store and a bus")
}

#[track_caller]
pub(crate) fn expect_success<T>(result: Result<T, BoxError>, operation: &str) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{operation} failed: {}", error_chain(&*error)),
    }
}
