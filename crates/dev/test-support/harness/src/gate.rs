use crate::wait_until;
use anyhow::Result;
use sendoff::HandlerResult;
use tokio::sync::watch;

/// Blocks handlers until the test opens it. Clones share their state.
#[derive(Clone, Default)]
pub struct Gate {
    is_open: watch::Sender<bool>,
    arrival_count: watch::Sender<usize>,
}

impl Gate {
    /// Counts an arrival and waits until the gate is open.
    pub async fn pass(self) -> HandlerResult {
        self.arrival_count.send_modify(|count| *count += 1);
        self.is_open.subscribe().wait_for(|&is_open| is_open).await?;
        Ok(())
    }

    /// Releases every current and future caller of [`pass`](Self::pass).
    pub fn open(&self) {
        self.is_open.send_replace(true);
    }

    /// The number of calls of [`pass`](Self::pass).
    pub fn arrival_count(&self) -> usize {
        *self.arrival_count.borrow()
    }

    /// Waits for the first call of [`pass`](Self::pass).
    pub async fn wait_for_arrival(&self) -> Result<()> {
        wait_until("a handler is at the gate", async || Ok(self.arrival_count() > 0)).await
    }
}
