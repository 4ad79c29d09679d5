use crate::Dashboard;
use axum::Router;
use std::{fmt, io, net::SocketAddr, time::Duration};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// Why the dashboard cannot serve. No message holds the token.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DashboardError {
    /// Anyone who can reach the address could read payloads and discard dead letters.
    #[error("{0} is not a loopback address, so the dashboard needs a token; set one, or listen on 127.0.0.1")]
    TokenRequired(SocketAddr),
    /// The token is empty, or only white space.
    #[error("the dashboard's token is blank; set a long random one")]
    BlankToken,
    /// A value given to [`Dashboard::allow_host`] can match no request.
    #[error("{0:?} is not a host; allow a whole name such as `admin.example.com`, or an address")]
    InvalidHost(String),
    /// The address is taken, or is not this machine's.
    #[error("the dashboard cannot listen on {address}; choose another address or port")]
    Listen {
        /// What was asked for.
        address: SocketAddr,
        /// The system's reason.
        source: io::Error,
    },
}

/// A dashboard that has its socket. It speaks plain HTTP.
#[must_use = "it answers nothing until it is run"]
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    router: Router,
    stop: CancellationToken,
}

impl Server {
    pub(crate) async fn bind(dashboard: Dashboard, address: SocketAddr) -> Result<Self, DashboardError> {
        let cannot_listen = |source| DashboardError::Listen { address, source };
        let listener = TcpListener::bind(address).await.map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let stop = CancellationToken::new();
        Ok(Self { listener, address, router: dashboard.router_until(stop.clone()), stop })
    }

    /// Where it listens, with the port that the system chose if it was given 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `shutdown` completes, then waits up to 5 s for the requests in progress.
    pub async fn run(self, shutdown: impl Future) -> Result<(), DashboardError> {
        let Self { listener, address, router, stop } = self;
        let _stop_if_dropped = stop.clone().drop_guard();
        let serving = axum::serve(listener, router).with_graceful_shutdown(stop.clone().cancelled_owned());
        let shutdown_timeout = async {
            shutdown.await;
            stop.cancel();
            tokio::time::sleep(SHUTDOWN_TIMEOUT).await;
        };
        tokio::select! {
            served = serving => served.map_err(|source| DashboardError::Listen { address, source }),
            () = shutdown_timeout => Ok(()),
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
