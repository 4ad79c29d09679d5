use crate::{
    DashboardError, Server,
    access::Access,
    guard::{self, Guard},
    pages::{self, App},
    sampler::Sampler,
};
use axum::{Router, middleware};
use sendoff_runtime::Sendoff;
use std::{fmt, net::SocketAddr, sync::Arc, time::Duration};
use tokio_util::sync::CancellationToken;

/// Describes a dashboard: mount its [`router`](Self::router) in an application, or [`bind`](Self::bind) it alone.
///
/// ```
/// use sendoff_dashboard::Dashboard;
///
/// # let sendoff = sendoff_runtime::Sendoff::new(sendoff_memory::MemoryStore::new());
/// let dashboard = Dashboard::new(sendoff).allow_host("admin.example.com").router();
/// let app: axum::Router = axum::Router::new().nest_service("/outbox", dashboard);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Dashboard {
    sendoff: Sendoff,
    guard: Guard,
    access: Access,
    sample_every: Duration,
}

impl Dashboard {
    /// A dashboard that asks for no token, and answers only to `localhost` and loopback addresses.
    pub fn new(sendoff: Sendoff) -> Self {
        Self { sendoff, guard: Guard::default(), access: Access::ReadWrite, sample_every: Duration::from_secs(5) }
    }

    /// Asks every request for `token`: as `Authorization: Bearer`, or as the password of HTTP Basic with any user name.
    ///
    /// White space around it is ignored, and a blank token lets no one in. A page on a rebound name does not have the
    /// token, so the dashboard then answers to any host, unless [`allow_host`](Self::allow_host) names some.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.guard.require_token(&token.into());
        self
    }

    /// Answers to this host name or address as well as to loopback, on any port. Call it once for each name.
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.guard.allow_host(&host.into());
        self
    }

    /// Refuses every change with status 403, and shows no button for one.
    pub fn read_only(mut self) -> Self {
        self.access = self.access.max(Access::ReadOnly);
        self
    }

    /// [`read_only`](Self::read_only), and also hides payloads, metadata and error text, which can quote them.
    ///
    /// A search by error text or by cause is refused. Ids, types, keys and tenants stay visible.
    pub fn hide_payloads(mut self) -> Self {
        self.access = Access::Redacted;
        self
    }

    /// Sets how often the plots get a point, from 100 ms to an hour. The default is 5 s. The last 720 are kept.
    pub fn sample_every(mut self, interval: Duration) -> Self {
        self.sample_every = interval.clamp(Duration::from_millis(100), Duration::from_secs(3600));
        self
    }

    /// The pages, to mount under any prefix. Without a [`token`](Self::token), authentication is the application's job.
    ///
    /// [`Router::nest_service`] answers at the prefix both with and without a trailing slash; [`Router::nest`] only as
    /// the prefix was written. Sampling starts now, or outside a Tokio runtime with the first view of the overview,
    /// and ends when the last clone of the router is dropped.
    pub fn router(self) -> Router {
        self.router_until(CancellationToken::new())
    }

    /// Listens on `address`. It refuses any but a loopback address unless there is a [`token`](Self::token).
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let sendoff = sendoff_runtime::Sendoff::new(sendoff_memory::MemoryStore::new());
    /// # let shutdown = async {};
    /// let server = sendoff_dashboard::Dashboard::new(sendoff).bind("127.0.0.1:0".parse()?).await?;
    /// println!("http://{}", server.local_addr());
    /// server.run(shutdown).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn bind(self, address: SocketAddr) -> Result<Server, DashboardError> {
        self.guard.check_listening_on(address)?;
        Server::bind(self, address).await
    }

    /// `stop` ends the sampling even while a connection keeps a clone of the router.
    pub(crate) fn router_until(self, stop: CancellationToken) -> Router {
        let sampler = Sampler::new(self.sendoff.clone(), self.sample_every, stop);
        sampler.start();
        pages::build_router(App { sendoff: self.sendoff, access: self.access, sampler })
            .layer(middleware::from_fn_with_state(Arc::new(self.guard), guard::authorize_request))
    }
}

/// Leaves out the token.
impl fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dashboard").field("sendoff", &self.sendoff).finish_non_exhaustive()
    }
}
