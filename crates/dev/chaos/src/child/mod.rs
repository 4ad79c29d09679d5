//! The application under test: publisher and worker processes, which take commands on their standard input.

mod import;
mod publisher;
mod transaction;
mod worker;

pub use publisher::publish_burst;
pub use transaction::Transaction;

use crate::{journal::Journal, limits::CallJournal, sabotage::Sabotage, sql::Database};
use import::SpillRecorder;
use sendoff::{Envelope, InvalidInput, Sendoff, ports::Decorated};
use serde::{Deserialize, Serialize};
use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

/// Stop gracefully.
pub const STOP: &str = "stop";
/// Freeze in the next transactional handler.
pub const FREEZE: &str = "freeze";
/// Publish an import.
pub const IMPORT: &str = "import";
/// Publish a burst.
pub const BURST: &str = "burst";

/// Stands for the events that have no `tenant_id`, which count as one tenant's.
const NO_TENANT: i64 = 0;
/// With [`NO_TENANT`].
const TENANT_COUNT: i64 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Role {
    Publisher,
    Worker,
}

#[derive(clap::Args)]
pub struct Args {
    role: Role,
    url: String,
    directory: PathBuf,
    sabotage: Option<Sabotage>,
}

/// The payload of every event. A rolled-back change and the next one share a version, so only the id tells them apart.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Change {
    id: i64,
    entity: i64,
    import_id: Option<i64>,
}

impl Change {
    fn new(entity: i64) -> Self {
        Self { id: fastrand::i64(1..), entity, import_id: None }
    }

    /// Imports have a tenant of their own. The changes of every third entity have random tenants.
    fn get_tenant(self) -> i64 {
        match self.import_id {
            Some(_) => TENANT_COUNT,
            None if self.entity % 3 == 0 => self.id % TENANT_COUNT,
            None => self.entity % TENANT_COUNT,
        }
    }

    fn build_event(self, event_type: &str) -> Result<Envelope, InvalidInput> {
        let builder = Envelope::builder(event_type, &self).key(self.entity.to_string());
        match self.get_tenant() {
            NO_TENANT => builder.build(),
            tenant => builder.tenant_id(tenant.to_string()).build(),
        }
    }
}

const CHANGED: &str = "entity.changed";
const IMPORTED: &str = "entity.imported";

struct App {
    sendoff: Sendoff,
    database: Database,
    journal: Journal,
    call_journal: CallJournal,
    commands: Arc<Commands>,
}

#[derive(Default)]
struct Commands {
    stop: CancellationToken,
    freeze: AtomicBool,
    import: Notify,
    burst: Notify,
}

pub async fn run(Args { role, url, directory, sabotage }: Args) -> anyhow::Result<()> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info"));
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).with_writer(std::io::stderr).init();
    tracing::info!(pid = std::process::id(), "started");
    let commands = take_commands();
    let mut sendoff = retry_until_ok(|| sendoff::connect(&url)).await;
    if let Some(sabotage) = sabotage {
        sendoff = Sendoff::new(sabotage.apply_to_store(sendoff.store()?.clone()));
    }
    if role == Role::Worker {
        let inner = sendoff.store()?.clone();
        sendoff = Sendoff::new(Decorated(SpillRecorder { inner, journal: Journal::open(&directory)? }));
    }
    let (journal, call_journal) = (Journal::open(&directory)?, CallJournal::open(&directory)?);
    let app = Arc::new(App { sendoff, database: Database::at(&url)?, journal, call_journal, commands });
    match role {
        Role::Publisher => publisher::run(&app).await,
        Role::Worker => worker::run(&app).await,
    }
    app.sendoff.close().await;
    Ok(())
}

/// The thread ends with the process, and ends the process if the parent is gone.
fn take_commands() -> Arc<Commands> {
    let commands = Arc::<Commands>::default();
    let shared = commands.clone();
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            match line.as_str() {
                FREEZE => shared.freeze.store(true, Relaxed),
                IMPORT => shared.import.notify_one(),
                BURST => shared.burst.notify_one(),
                _ => shared.stop.cancel(),
            }
        }
        std::process::exit(1);
    });
    commands
}

/// A process may start in the middle of a fault.
pub async fn retry_until_ok<T, F: Future<Output = Result<T, sendoff::Error>>>(attempt: impl Fn() -> F) -> T {
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => tracing::info!(%error, "cannot start yet"),
        }
        pause(100..200).await;
    }
}

async fn pause(millis: std::ops::Range<u64>) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(millis))).await;
}

fn one_in(times: u32) -> bool {
    fastrand::u32(..times) == 0
}
