//! An effect outside the database: a receipt for each payment.

use crate::events::InvoicePaid;
use sendoff::{Envelope, Start, Subscriber, Uuid};

/// A crash can repeat a call. Give the mail provider `idempotency_key`, so that it drops the repeat.
pub trait Mailer: Clone + Send + Sync + 'static {
    fn send_receipt(&self, paid: InvoicePaid, idempotency_key: Uuid)
    -> impl Future<Output = anyhow::Result<()>> + Send;
}

/// Stands for a mail provider's client.
#[derive(Clone)]
pub struct LogMailer;

impl Mailer for LogMailer {
    async fn send_receipt(&self, paid: InvoicePaid, idempotency_key: Uuid) -> anyhow::Result<()> {
        tracing::info!(paid.invoice, %idempotency_key, request_id = sendoff::request_id(), "sent a receipt");
        Ok(())
    }
}

pub fn build_subscriber(mailer: impl Mailer) -> Subscriber {
    let handler = async move |paid: InvoicePaid, event: Envelope| mailer.send_receipt(paid, event.event_id()).await;
    Subscriber::from_fn("receipts", Start::Beginning, handler).tenant_concurrency(4)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc;

    /// Fails at the first attempt, and then reports the invoice.
    impl Mailer for mpsc::Sender<i64> {
        async fn send_receipt(&self, paid: InvoicePaid, _: Uuid) -> anyhow::Result<()> {
            anyhow::ensure!(sendoff::attempt() > Some(1), "the mail provider is down");
            Ok(self.send(paid.invoice)?)
        }
    }

    #[tokio::test]
    async fn receipt_is_retried_and_a_malformed_payment_is_a_dead_letter() {
        let (app, (mailer, receipts)) = (sendoff_testkit::TestApp::new(), mpsc::channel());
        let worker = app.sendoff().worker().subscribe(build_subscriber(mailer));
        app.sendoff().publish(Envelope::builder("invoice.paid", "malformed")).await;
        app.sendoff().publish(InvoicePaid { tenant: "acme".into(), invoice: 7, cents: 1250 }).await;
        app.run_until_idle(&worker).await;
        assert_eq!((app.dead_letters().await.len(), app.retrying().await.len()), (1, 1));

        app.advance(std::time::Duration::from_secs(60));
        app.run_until_idle(&worker).await;
        assert_eq!(receipts.try_iter().collect::<Vec<_>>(), [7]);
    }
}
