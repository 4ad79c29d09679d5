//! Notifications between processes, through `NOTIFY` on two channels.
//!
//! On the schema's channel, a payload is the sender's id, a space, and either the head of the log or `control`. On the
//! commit channel, it is the id of a store that has already notified its own receivers, or is empty.

use crate::{
    commit_rate::{CommitRate, MIN_THROTTLE_DELAY},
    database::{Database, Query},
    error::{convert_connect_error, convert_statement_error},
    notifier::Notifier,
    pools::build_sibling_options,
    url_config::UrlConfig,
};
use sendoff_core::{Notification, StoreError, error_chain};
use sqlx::{
    Executor, SqlSafeStr,
    postgres::{PgListener, PgNotification},
};
use std::{io, sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// The channel of `sendoff.notify_on_commit`, before the schema's name is applied.
const COMMIT_CHANNEL: &str = "sendoff.event";
/// An idle connection is probed at this interval, and has as long to respond.
const PROBE_INTERVAL: Duration = Duration::from_secs(3);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

impl Database {
    /// A query in which `pg_notify($1, $2)` sends [`Notification::Control`] to other stores.
    pub fn build_control_query(&self, template: impl SqlSafeStr) -> Query {
        self.build_query(template).bind(self.schema.get_channel()).bind(format!("{} control", self.sender_id))
    }

    /// SQL that sends the value of the column `head` to other stores.
    pub fn build_notify_head_sql(&self) -> String {
        format!("pg_notify('{}', '{} ' || head)", self.schema.get_channel(), self.sender_id)
    }
}

/// Forwards the database's notifications to the receivers in this process.
pub(crate) struct Listener {
    database: Arc<Database>,
    notifier: Arc<Notifier>,
    /// Replaces the pool's connect options.
    listen_url: Option<UrlConfig>,
    commit_channel: String,
    own_id: String,
}

impl Listener {
    pub fn new(database: Arc<Database>, notifier: Arc<Notifier>, listen_url: Option<UrlConfig>) -> Self {
        let (commit_channel, own_id) = (database.schema.apply_to(COMMIT_CHANNEL), database.sender_id.to_string());
        Self { database, notifier, listen_url, commit_channel, own_id }
    }

    /// Runs until it is aborted.
    pub async fn run(self) {
        let mut retry_delay = MIN_RETRY_DELAY;
        let mut is_reconnecting = false;
        let mut has_warned = false;
        loop {
            match self.connect().await {
                Ok(mut connection) => {
                    (retry_delay, has_warned) = (MIN_RETRY_DELAY, false);
                    if is_reconnecting {
                        self.database.notify_locally(Notification::Control);
                    }
                    self.notifier.set_listening(true);
                    let Err(error) = self.forward_notifications(&mut connection).await;
                    self.notifier.set_listening(false);
                    tracing::debug!(%error, "the LISTEN connection failed; reconnecting in {retry_delay:?}");
                }
                // No other connection uses that URL, so nothing else would report a mistake in it.
                Err(error) if self.listen_url.is_some() && !has_warned => {
                    has_warned = true;
                    tracing::warn!(error = error_chain(&error), "LISTEN failed on `listen_url`; polling for events");
                }
                // Readers poll as well, and report an outage themselves.
                Err(error) => tracing::debug!(%error, "LISTEN failed; retrying in {retry_delay:?}"),
            }
            is_reconnecting = true;
            sleep(retry_delay).await;
            retry_delay = (retry_delay * 2).min(MAX_RETRY_DELAY);
        }
    }

    async fn connect(&self) -> Result<PgListener, StoreError> {
        let options = match &self.listen_url {
            Some(config) => config.resolve_connect_options().await?,
            None => self.database.pool.connect_options().as_ref().clone(),
        };
        let pool = build_sibling_options(&self.database.pool).connect_lazy_with(options);
        let connected = PgListener::connect_with(&pool).await;
        let mut connection = connected.map_err(|error| convert_connect_error(error, &pool.connect_options()))?;
        connection.eager_reconnect(false);
        let channel = self.database.schema.get_channel();
        let listen = connection.listen_all([channel.as_str(), &self.commit_channel]);
        run_with_probe_timeout(listen).await.map_err(convert_statement_error)?;
        if self.listen_url.is_some() {
            self.require_test_notification(&mut connection).await?;
        }
        Ok(connection)
    }

    /// `LISTEN` also succeeds in another database and through a transaction pooler, where it receives nothing.
    async fn require_test_notification(&self, connection: &mut PgListener) -> Result<(), StoreError> {
        let query = self.database.build_query("select pg_notify($1, $2)").bind(&self.commit_channel).bind(&self.own_id);
        self.database.execute(query).await?;
        let receive = async {
            while receive_notification(connection).await?.payload() != self.own_id {}
            Ok(())
        };
        let create_error = |_| {
            let problem = "a test notification did not arrive; `listen_url` must lead to the store's database, and \
                           not through a pooler in transaction mode";
            StoreError::Misconfigured(problem.into())
        };
        timeout(PROBE_INTERVAL, receive).await.map_err(create_error)?.map_err(convert_statement_error)
    }

    async fn forward_notifications(&self, connection: &mut PgListener) -> sqlx::Result<!> {
        // SQL publishers, and many processes together, can notify at a rate that none of them measures.
        let mut commit_rate = CommitRate::default();
        let mut deferred_commit_at = None;
        loop {
            if deferred_commit_at.take_if(|due_at| *due_at <= Instant::now()).is_some() {
                self.database.notify_locally(Notification::Committed);
            }
            let deadline = deferred_commit_at.unwrap_or_else(|| Instant::now() + PROBE_INTERVAL);
            let Ok(received) = timeout_at(deadline, receive_notification(connection)).await else {
                if deferred_commit_at.is_none() {
                    run_with_probe_timeout(connection.execute("")).await?;
                }
                continue;
            };
            match self.decode_notification(&received?) {
                Some(Notification::Committed) => {
                    let now = Instant::now();
                    commit_rate.record_transaction(now);
                    let delay = if commit_rate.is_high(now) { MIN_THROTTLE_DELAY } else { Duration::ZERO };
                    deferred_commit_at.get_or_insert(now + delay);
                }
                Some(notification) => self.database.notify_locally(notification),
                None => {}
            }
        }
    }

    /// `None` if this store sent it.
    fn decode_notification(&self, notification: &PgNotification) -> Option<Notification> {
        if notification.channel() == self.commit_channel {
            return (notification.payload() != self.own_id).then_some(Notification::Committed);
        }
        let (sender_id, message) = notification.payload().split_once(' ')?;
        (sender_id != self.own_id).then(|| message.parse().map_or(Notification::Control, Notification::Head))
    }
}

async fn receive_notification(connection: &mut PgListener) -> sqlx::Result<PgNotification> {
    Ok(connection.try_recv().await?.ok_or(io::Error::from(io::ErrorKind::ConnectionReset))?)
}

async fn run_with_probe_timeout<T>(statement: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(PROBE_INTERVAL, statement).await.map_err(io::Error::from)?
}
