//! The Prometheus and readiness endpoint of a long-running command.

use crate::output::stderr;
use anyhow::{Context, Result};
use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use sendoff::{Sendoff, ports::error_chain};
use std::{net::SocketAddr, time::Duration};
use tokio::{net::TcpListener, sync::watch, task::JoinSet, time::timeout};

/// In seconds, from a quick handler to an event that waited an hour.
const BUCKETS: [f64; 18] = [
    0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0, 3600.0,
];
/// Samples pile up in memory until they are sorted into buckets.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
const READY_TIMEOUT: Duration = Duration::from_secs(2);
/// Half of the default `scrape_timeout` of Prometheus.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves until it is dropped.
pub struct Monitor {
    problem: watch::Sender<Option<String>>,
    tasks: JoinSet<()>,
}

impl Monitor {
    /// With no address it serves nothing. It is not ready until [`set_problem`](Self::set_problem) says so.
    pub async fn start(address: Option<SocketAddr>, sendoff: &Sendoff) -> Result<Self> {
        let mut monitor = Self { problem: watch::Sender::new(Some("starting".to_owned())), tasks: JoinSet::new() };
        let Some(address) = address else { return Ok(monitor) };
        let listener = (TcpListener::bind(address).await)
            .with_context(|| format!("cannot serve metrics on {address}; give --metrics another address"))?;
        let recorded = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
        stderr::note(&format!("metrics at http://{}/metrics", listener.local_addr()?));

        let (scraped, probed) = ((sendoff.clone(), recorded.clone()), (sendoff.clone(), monitor.problem.subscribe()));
        let router = Router::new()
            .route("/metrics", get(move || metrics(scraped.0, scraped.1)))
            .route("/ready", get(move || ready(probed.0, probed.1)));
        monitor.tasks.spawn(async {
            if let Err(error) = axum::serve(listener, router).await {
                tracing::error!(%error, "the metrics endpoint failed");
            }
        });
        monitor.tasks.spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                recorded.run_upkeep();
            }
        });
        Ok(monitor)
    }

    pub fn set_problem(&self, problem: Option<String>) {
        self.problem.send_replace(problem);
    }
}

async fn metrics(sendoff: Sendoff, recorded: PrometheusHandle) -> impl axum::response::IntoResponse {
    // With no store, or during an outage, the counters are still served. A failure makes the gauges unknown.
    let _ = timeout(SCRAPE_TIMEOUT, sendoff.admin().refresh_gauges()).await;
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], recorded.render())
}

async fn ready(sendoff: Sendoff, problem: watch::Receiver<Option<String>>) -> (StatusCode, String) {
    let problem = match timeout(READY_TIMEOUT, sendoff.health()).await {
        Ok(Ok(())) => problem.borrow().clone(),
        Ok(Err(error)) => Some(error_chain(&error)),
        Err(_) => Some("the server does not answer".to_owned()),
    };
    match problem {
        None => (StatusCode::OK, "ready\n".to_owned()),
        Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, problem + "\n"),
    }
}
