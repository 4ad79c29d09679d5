use crate::{
    Error, Routing, Worker,
    admin::{Admin, AdminState, require_progress_within_log},
    publish::Router,
    repositories::{Checkpoints, DeadLetters, Outbox},
    telemetry::{Trail, instrument_store, register_metrics},
    wait::AwaitedSubscribers,
};
use sendoff_core::{EventBus, OffsetDateTime, Store, sanitize_text};
use std::{fmt, sync::Arc};

pub(crate) type Clock = Arc<dyn Fn() -> OffsetDateTime + Send + Sync>;

/// The one handle that an application holds. Clones share everything.
#[derive(Clone)]
pub struct Sendoff(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub store: Option<Arc<dyn Store>>,
    pub bus: Option<Arc<dyn EventBus>>,
    pub name: String,
    pub router: Router,
    pub trail: Option<Trail>,
    pub clock: Clock,
    pub admin_state: AdminState,
    pub awaited_subscribers: AwaitedSubscribers,
}

impl Sendoff {
    /// A handle on `store`, with the default settings.
    pub fn new(store: impl Store) -> Self {
        Self::builder().store(Arc::new(store)).assemble()
    }

    /// Starts a handle with other settings, or with a bus.
    pub fn builder() -> SendoffBuilder {
        SendoffBuilder::default()
    }

    /// Creates or upgrades the tables. Nothing else does. Safe to repeat, and to race with other processes.
    ///
    /// It repairs tables that were emptied, or fails if that could skip or repeat events.
    pub async fn migrate(&self) -> Result<(), Error> {
        self.store()?.migrate().await?;
        require_progress_within_log(&**self.store()?).await
    }

    /// For a readiness probe: succeeds if events can be published. That needs a writable store with its tables if the
    /// routing uses the outbox, and a bus that answers if it sends to the bus directly.
    pub async fn health(&self) -> Result<(), Error> {
        let routing = self.0.router.routing;
        if let Some(store) = self.0.store.as_ref().filter(|_| routing != Routing::BestEffort) {
            store.check_health().await?;
        }
        if let Some(bus) = self.0.bus.as_ref().filter(|_| routing != Routing::Outbox) {
            bus.publish(&[]).await?;
        }
        Ok(())
    }

    /// Starts describing a worker.
    pub fn worker(&self) -> Worker {
        Worker::new(self.clone())
    }

    /// The outbox as the default drain sees it, for a hand-written loop.
    pub fn outbox(&self) -> Outbox {
        Outbox::new(self.clone())
    }

    /// The dead letters.
    pub fn dlq(&self) -> DeadLetters {
        DeadLetters::new(self.clone())
    }

    /// Every consumer's progress.
    pub fn checkpoints(&self) -> Checkpoints {
        Checkpoints::new(self.clone())
    }

    /// What an operator sees and does.
    pub fn admin(&self) -> Admin {
        Admin(self.clone())
    }

    /// Writes out the trail, tells other processes of the last commit, and closes the store's connections.
    ///
    /// A process that exits without it loses no event.
    pub async fn close(&self) {
        self.flush_trail().await;
        if let Some(store) = &self.0.store {
            store.close().await;
        }
    }

    pub(crate) async fn flush_trail_errors(&self) {
        if let Some(trail) = &self.0.trail {
            trail.flush_errors().await;
        }
    }

    pub(crate) async fn flush_trail(&self) {
        if let Some(trail) = &self.0.trail {
            trail.flush().await;
        }
    }

    /// The store, for calling its ports directly.
    pub fn store(&self) -> Result<&Arc<dyn Store>, Error> {
        self.0.store.as_ref().ok_or_else(|| Error::Misconfigured("this needs a store, and none was given".into()))
    }

    /// The bus, for calling its port directly.
    pub fn bus(&self) -> Result<&Arc<dyn EventBus>, Error> {
        self.0.bus.as_ref().ok_or_else(|| Error::Misconfigured("this needs a bus, and none was given".into()))
    }
}

impl fmt::Debug for Sendoff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sendoff").field("name", &self.0.name).field("routing", &self.0.router.routing).finish()
    }
}

/// The settings of a [`Sendoff`].
#[derive(Default)]
#[must_use]
pub struct SendoffBuilder {
    store: Option<Arc<dyn Store>>,
    bus: Option<Arc<dyn EventBus>>,
    routing: Routing,
    name: Option<String>,
    trail: bool,
    clock: Option<Clock>,
}

impl SendoffBuilder {
    /// Sets the store.
    pub fn store(mut self, store: Arc<dyn Store>) -> Self {
        self.store = Some(instrument_store(store));
        self
    }

    /// Sets the bus. Workers then relay the outbox to it.
    pub fn bus(mut self, bus: Arc<dyn EventBus>) -> Self {
        self.bus = Some(bus);
        self
    }

    /// Chooses how events travel. A handle with no store needs none: it can only publish straight to the bus.
    pub fn routing(mut self, routing: Routing) -> Self {
        self.routing = routing;
        self
    }

    /// Names this process in status and in the trail. The default is `$HOSTNAME` and the process id.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Records each publish and each attempt in the store.
    pub fn trail(mut self) -> Self {
        self.trail = true;
        self
    }

    /// Sets the clock by which the retries of bus subscribers become due, for a test that moves time. The default is
    /// the system's. Everything in a store follows that store's clock.
    pub fn clock(mut self, get_time: impl Fn() -> OffsetDateTime + Send + Sync + 'static) -> Self {
        self.clock = Some(Arc::new(get_time));
        self
    }

    /// Checks that the settings fit together. It does no I/O.
    pub fn build(self) -> Result<Sendoff, Error> {
        let problem = match (self.routing, self.store.is_some(), self.bus.is_some()) {
            (_, false, false) => "give a store, a bus or both",
            (Routing::BestEffort, _, false) => "`Routing::BestEffort` needs a bus",
            (_, false, _) if self.trail => "the trail needs a store",
            _ => return Ok(self.assemble()),
        };
        Err(Error::Misconfigured(problem.into()))
    }

    fn assemble(self) -> Sendoff {
        register_metrics();
        let name = sanitize_text(&self.name.unwrap_or_else(|| {
            format!("{}:{}", std::env::var("HOSTNAME").as_deref().unwrap_or("pid"), std::process::id())
        }));
        // Derived, so that an application never sets `BestEffort` only because it has no store yet.
        let routing = if self.store.is_some() { self.routing } else { Routing::BestEffort };
        if routing == Routing::BestEffort && self.store.is_some() {
            tracing::warn!(
                "`Routing::BestEffort` bypasses this handle's store; remove it to publish through the outbox"
            );
        }
        Sendoff(Arc::new(Shared {
            trail: self.store.clone().filter(|_| self.trail).map(|store| Trail::new(store, name.clone())),
            store: self.store,
            bus: self.bus,
            name,
            router: Router::new(routing),
            clock: self.clock.unwrap_or_else(|| Arc::new(OffsetDateTime::now_utc)),
            admin_state: AdminState::default(),
            awaited_subscribers: AwaitedSubscribers::default(),
        }))
    }
}
