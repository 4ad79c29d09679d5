//! A projection: what each tenant is owed.

use crate::events::InvoiceEvent;
use sendoff::{Start, Subscriber, UnitOfWork, postgres::PostgresUnit};

pub const SUBSCRIBER_ID: &str = "balances";
const UPSERT: &str =
    "insert into balances values ($1, $2) on conflict (tenant) do update set cents = balances.cents + $2";

pub fn build_subscriber() -> Subscriber {
    Subscriber::from_fn(SUBSCRIBER_ID, Start::Beginning, update_balance)
}

/// Adding is not idempotent, and need not be: the sum commits together with the subscriber's progress.
async fn update_balance(unit: &mut UnitOfWork, event: InvoiceEvent) -> anyhow::Result<()> {
    let (tenant, cents) = match event {
        InvoiceEvent::Issued(issued) => (issued.tenant, issued.cents),
        InvoiceEvent::Paid(paid) => (paid.tenant, -paid.cents),
    };
    sqlx::query(UPSERT).bind(tenant).bind(cents).execute(unit.postgres()?).await?;
    Ok(())
}
