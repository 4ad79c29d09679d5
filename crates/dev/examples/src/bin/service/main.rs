//! A multi-tenant billing service on axum and sqlx, with its worker in the same process. Run any number of replicas.
//!
//! ```sh
//! export DATABASE_URL=postgres://localhost/billing ADDRESS=127.0.0.1:3000 ADMIN_TOKEN=change-me
//! cargo run -p sendoff-examples --bin service &
//! curl localhost:3000/tenants/acme/invoices --json 1250
//! curl localhost:3000/tenants/acme/invoices/1/payment -X POST
//! curl localhost:3000/tenants/acme/balance
//! curl localhost:3000/admin/outbox/ --oauth2-bearer "$ADMIN_TOKEN"
//! ```

mod balances;
mod events;
mod middleware;
mod receipts;
mod routes;

use anyhow::Context;
use sendoff::DeadLetter;
use sendoff_examples::{setting, shutdown_signal, start_logging};
use sqlx::{
    PgPool, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    start_logging();
    let (admin_token, shutdown) = (setting("ADMIN_TOKEN")?, shutdown_signal()?);
    let listener = TcpListener::bind(setting("ADDRESS")?).await.context("cannot listen on ADDRESS")?;

    let pool = PgPool::connect(&setting("DATABASE_URL")?).await?;
    build_migrator().run(&pool).await?;
    let sendoff = sendoff::postgres::from_pool(pool.clone()).await?;
    // It keeps its own history, in its own schema, so the order of the two does not matter.
    sendoff.migrate().await?;

    let receipts = receipts::build_subscriber(receipts::LogMailer);
    let worker = sendoff.worker().subscribe(balances::build_subscriber()).subscribe(receipts);
    let worker = worker.on_dead_letter(send_alert).start().await?;
    let router = routes::build_router(routes::App { pool: pool.clone(), sendoff: sendoff.clone() }, &admin_token);
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, router).with_graceful_shutdown(shutdown).await?;

    // Requests have ended. Handlers finish next, and other replicas take their work over at once.
    worker.stop().await;
    sendoff.close().await;
    pool.close().await;
    Ok(())
}

/// Stands for a call of your paging service.
async fn send_alert(DeadLetter { subscriber, event, error, .. }: DeadLetter) -> anyhow::Result<()> {
    tracing::error!(%subscriber, tenant = event.tenant_id(), error, "a dead letter needs an operator");
    Ok(())
}

/// With sqlx's `macros` feature, `sqlx::migrate!()` writes this for you.
fn build_migrator() -> Migrator {
    let sql = include_str!("migrations/0001_billing.sql").into_sql_str();
    Migrator::with_migrations(vec![Migration::new(1, "billing".into(), MigrationType::Simple, sql, false)])
}
