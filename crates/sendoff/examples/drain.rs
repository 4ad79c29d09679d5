//! Drains the outbox to a broker of your own, with a spawned `DrainLoop`. It runs in memory, or on the database whose
//! URL is its argument.

use sendoff::{
    Envelope,
    repositories::{DrainLoop, SendError},
};
use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

/// A stand-in for a broker's client. Its first two calls fail.
#[derive(Default)]
struct Client {
    call_count: AtomicU32,
}

impl Client {
    async fn send(&self, event: Envelope) -> Result<(), SendError> {
        if self.call_count.fetch_add(1, Ordering::Relaxed) < 2 {
            // An outage counts against no entry.
            return Err("connection refused".into());
        }
        if event.event_type() == "invoice.scanned" {
            return Err(SendError::permanent("the message is too large"));
        }
        println!("sent {}", event.event_type());
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::args().nth(1).unwrap_or_else(|| "memory://".to_owned());
    println!("{}", drain_outbox(&url).await?);
    Ok(())
}

/// Returns the final counts as text.
async fn drain_outbox(url: &str) -> anyhow::Result<String> {
    let sendoff = sendoff::connect(url).await?;
    sendoff.migrate().await?;
    for event_type in ["invoice.issued", "invoice.paid", "invoice.scanned"] {
        sendoff.outbox().add_event(Envelope::new(event_type, &7)?).await?;
    }

    let (shutdown_sender, shutdown) = tokio::sync::oneshot::channel::<()>();
    let (outbox, client) = (sendoff.outbox(), Client::default());
    let task =
        tokio::spawn(async move { DrainLoop::default().run(&outbox, |event| client.send(event), shutdown).await });

    // A service would wait for SIGTERM instead.
    while !task.is_finished() && sendoff.outbox().get_stats().await?.pending > 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    drop(shutdown_sender);
    task.await??;

    let stats = sendoff.outbox().get_stats().await?;
    sendoff.close().await;
    Ok(format!("{} published, {} failed, {} pending", stats.published, stats.failed, stats.pending))
}

#[cfg(test)]
mod tests {
    async fn assert_final_counts(url: &str) {
        assert_eq!(super::drain_outbox(url).await.unwrap(), "2 published, 1 failed, 0 pending");
    }

    #[tokio::test]
    async fn runs_in_memory() {
        assert_final_counts("memory://").await;
    }

    #[cfg(feature = "sqlite")]
    #[tokio::test]
    async fn runs_on_sqlite() {
        let directory = tempfile::tempdir().unwrap();
        assert_final_counts(&format!("sqlite://{}/drain.db", directory.path().display())).await;
    }

    #[cfg(feature = "postgres")]
    #[tokio::test]
    #[ignore = "needs PostgreSQL; run `cargo xtask test`"]
    async fn runs_on_postgres() {
        assert_final_counts(&sendoff_test_support::ScratchDatabase::new().url()).await;
    }
}
