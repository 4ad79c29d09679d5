//! `sendoff dashboard`.

use crate::{
    monitor::Monitor,
    output::{self, stderr},
    service::{ServiceArgs, Stop},
    session::Session,
};
use anyhow::{Result, bail};
use sendoff::dashboard::{Dashboard, DashboardError};
use std::net::SocketAddr;

#[derive(clap::Args)]
pub struct Args {
    /// The address to serve on. One that is not loopback needs a token
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7070")]
    listen: SocketAddr,
    /// The secret that a visitor must give
    #[arg(long, env = "SENDOFF_DASHBOARD_TOKEN", hide_env_values = true, allow_hyphen_values = true)]
    token: Option<String>,
    /// Another name that visitors reach it by, such as a proxy's. May be repeated
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
    /// Hide payloads, metadata and error text. Implies --read-only
    #[arg(long)]
    hide_payloads: bool,
    /// Also show the dead letters of this bus: redis://HOST:PORT
    #[arg(long, value_name = "URL")]
    bus: Option<String>,
    #[command(flatten)]
    service: ServiceArgs,
}

impl Args {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let sendoff = match &self.bus {
            Some(bus) => session.store_and_bus(bus).await?,
            None => session.store().await?,
        };
        let stop = Stop::default();
        sendoff.health().await?;
        let mut dashboard = self.allow_host.into_iter().fold(Dashboard::new(sendoff.clone()), Dashboard::allow_host);
        if let Some(token) = self.token {
            dashboard = dashboard.token(token);
        }
        if self.read_only {
            dashboard = dashboard.read_only();
        }
        if self.hide_payloads {
            dashboard = dashboard.hide_payloads();
        }
        let work = async |monitor: &Monitor| {
            let server = match dashboard.bind(self.listen).await {
                Err(DashboardError::TokenRequired(address)) => {
                    bail!(
                        "other machines can reach {address}, so it needs a token; set SENDOFF_DASHBOARD_TOKEN or pass --token"
                    )
                }
                bound => bound?,
            };
            let url = format!("http://{}/", server.local_addr());
            stderr::note(&format!("dashboard at {url}"));
            if session.json {
                output::json(&serde_json::json!({ "url": url }))?;
            }
            monitor.set_problem(None);
            let stop = stop.clone();
            server.run(async move { stop.requested().await }).await?;
            Ok(())
        };
        self.service.run(&sendoff, &stop, work).await
    }
}
