//! The global options, and the store or bus that a command opens with them.

use crate::output::{self, stderr};
use anyhow::{Context, Result, anyhow, ensure};
use sendoff::{Sendoff, SendoffBuilder, ports::EventBus, postgres::PostgresStore};
use std::{sync::Arc, time::Duration};

/// A server that has gone silent must not keep the process.
const CLOSING: Duration = Duration::from_secs(10);

pub struct Session {
    pub json: bool,
    /// Whether what is opened from here on records the trail.
    pub trail: bool,
    database: Option<String>,
    listen_url: Option<String>,
    opened: Option<Sendoff>,
}

impl Session {
    pub fn new(database: Option<String>, listen_url: Option<String>, json: bool) -> Self {
        let [database, listen_url] = [database, listen_url].map(|url| url.filter(|url| !url.is_empty()));
        Self { json, trail: false, database, listen_url, opened: None }
    }

    pub fn database(&self) -> Result<&str> {
        self.database
            .as_deref()
            .context("no database; pass --database URL or set DATABASE_URL (postgres://… or sqlite://PATH)")
    }

    pub fn is_sqlite(&self) -> bool {
        self.database.as_ref().is_some_and(|url| is_sqlite_url(url))
    }

    /// The store, which must exist.
    pub async fn store(&mut self) -> Result<Sendoff> {
        self.build_and_cache(self.open_existing().await?)
    }

    /// The store, in a new SQLite file if there is none.
    pub async fn create_store(&mut self) -> Result<Sendoff> {
        self.build_and_cache(self.connect(self.database()?).await?)
    }

    pub async fn store_and_bus(&mut self, bus: &str) -> Result<Sendoff> {
        self.build_and_cache(self.open_existing().await?.bus(open_bus(bus).await?))
    }

    /// The bus alone, unless the trail needs the store.
    pub async fn bus(&mut self, bus: &str) -> Result<Sendoff> {
        if self.trail {
            return self.store_and_bus(bus).await;
        }
        self.build_and_cache(Sendoff::builder().bus(open_bus(bus).await?))
    }

    async fn open_existing(&self) -> Result<SendoffBuilder> {
        let url = self.database()?;
        if !self.is_sqlite() {
            return self.connect(url).await;
        }
        // The last `mode` wins, so a mistyped path leaves no file behind even if the URL is the application's.
        let url = format!("{url}{}mode=rw", if url.contains('?') { '&' } else { '?' });
        self.connect(&url).await.map_err(|error| {
            anyhow!(sendoff::ports::error_chain(&*error).replace("use mode=rwc", "run `sendoff migrate`"))
        })
    }

    async fn connect(&self, url: &str) -> Result<SendoffBuilder> {
        let is_postgres = url.starts_with("postgres:") || url.starts_with("postgresql:");
        ensure!(is_postgres || is_sqlite_url(url), "a database URL starts with postgres:// or sqlite://");
        let Some(listen_url) = &self.listen_url else { return Ok(sendoff::builder(url).await?) };
        ensure!(is_postgres, "--listen-url and SENDOFF_LISTEN_URL need a postgres:// database");
        let store = PostgresStore::connect(url).await.and_then(|store| store.with_listen_url(listen_url));
        Ok(Sendoff::builder().store(Arc::new(store.map_err(sendoff::Error::from)?)))
    }

    fn build_and_cache(&mut self, builder: SendoffBuilder) -> Result<Sendoff> {
        let sendoff = if self.trail { builder.trail() } else { builder }.build()?;
        Ok(self.opened.insert(sendoff).clone())
    }

    /// Confirms a change: on stderr for a person, on stdout for a script that asked for JSON.
    pub fn confirm(&self, text: &str, json: &serde_json::Value) -> Result<()> {
        if self.json {
            return output::json(json);
        }
        stderr::note(text);
        Ok(())
    }

    pub async fn close(&mut self) {
        if let Some(sendoff) = self.opened.take()
            && tokio::time::timeout(CLOSING, sendoff.close()).await.is_err()
        {
            tracing::warn!("the store did not answer while closing");
        }
    }
}

fn is_sqlite_url(url: &str) -> bool {
    url.starts_with("sqlite:") || url.starts_with("file:")
}

async fn open_bus(url: &str) -> Result<Arc<dyn EventBus>> {
    ensure!(url.starts_with("redis:") || url.starts_with("rediss:"), "a bus URL starts with redis:// or rediss://");
    Ok(sendoff::open_bus(url).await?)
}
