use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What a step measured, by name.
pub type Figures = BTreeMap<String, f64>;

/// Collects [`Figures`].
pub fn figures<const N: usize>(named: [(&str, f64); N]) -> Figures {
    named.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// What one process is to do. It travels as JSON, in the process's last argument.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// The scratch database. It comes from the environment, since it may hold a password.
    #[serde(skip)]
    pub url: String,
    /// The step to run.
    pub step: Step,
    /// How many events the step publishes or expects.
    pub events: u64,
    /// How long a timed step lasts.
    pub seconds: f64,
    /// The rate at which a latency step publishes.
    pub events_per_second: u32,
    /// How many transactions run at once.
    pub writers: u32,
    /// How many events each transaction publishes.
    pub per_transaction: u64,
    /// How many subscribers get every event.
    pub subscribers: usize,
    /// Event `id` has the key `id % keys`, and its order is verified.
    pub keys: Option<u64>,
    /// The contender's own choices.
    pub setup: serde_json::Value,
}

/// The steps that every contender can run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// Creates the contender's tables.
    Install,
    /// Publishes a backlog, in order.
    Preload,
    /// Commits a business row and events, for a time.
    Write,
    /// Handles a backlog, until the database records it as done.
    Drain,
    /// Publishes and handles at once.
    Sustain,
    /// Times each event from the start and the commit of its transaction to its handler, in one process.
    Latency,
    /// `Latency`, with the publisher in a second process.
    LatencyApart,
    /// That second process.
    Produce,
}

impl Job {
    /// The variable that holds [`url`](Self::url).
    pub const URL_VAR: &str = "SENDOFF_BENCH_JOB_URL";

    /// `step` with one writer, one subscriber and nothing to do yet.
    pub fn new(step: Step) -> Self {
        Self {
            url: String::new(),
            step,
            events: 0,
            seconds: 0.0,
            events_per_second: 200,
            writers: 1,
            per_transaction: crate::BATCH,
            subscribers: 1,
            keys: None,
            setup: serde_json::Value::Null,
        }
    }

    /// The job that this process was started for.
    pub fn given() -> Result<Self> {
        const USAGE: &str = "this program is started by `cargo xtask bench`";
        let job = serde_json::from_str(&std::env::args().next_back().unwrap_or_default()).context(USAGE)?;
        Ok(Self { url: std::env::var(Self::URL_VAR).context(USAGE)?, ..job })
    }

    /// The size of every contender's pool, in which no writer waits for a connection.
    pub fn connections(&self) -> u32 {
        (self.writers + 4).max(20)
    }
}
