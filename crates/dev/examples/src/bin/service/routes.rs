//! The HTTP API. A real service would take the tenant from the caller's credentials, and not from the path.

use crate::{balances, events::*, middleware};
use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    middleware::{from_fn, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use sendoff::{IntoEnvelope, Sendoff, dashboard::Dashboard};
use sqlx::PgPool;
use std::{num::NonZeroU32, sync::Arc, time::Duration};

#[derive(Clone)]
pub struct App {
    pub pool: PgPool,
    pub sendoff: Sendoff,
}

pub fn build_router(app: App, admin_token: &str) -> Router {
    // It answers only to localhost. Name your own host with `allow_host`.
    let dashboard = Dashboard::new(app.sendoff.clone()).router();
    let admins_only = from_fn_with_state(Arc::from(admin_token), middleware::require_admin);
    Router::new()
        .route("/tenants/{tenant}/invoices", post(issue_invoice))
        .route("/tenants/{tenant}/invoices/{invoice}/payment", post(pay_invoice))
        .route("/tenants/{tenant}/balance", get(get_balance))
        .route("/ready", get(check_readiness))
        .with_state(app)
        .nest_service("/admin/outbox", dashboard.layer(admins_only))
        .layer(from_fn(middleware::request_id))
}

async fn issue_invoice(app: State<App>, Path(tenant): Path<String>, cents: Json<NonZeroU32>) -> Result<Json<i64>> {
    let (mut transaction, cents) = (app.pool.begin().await?, i64::from(cents.get()));
    let insert = sqlx::query_scalar("insert into invoices (tenant, cents) values ($1, $2) returning id");
    let invoice = insert.bind(&tenant).bind(cents).fetch_one(&mut *transaction).await?;
    app.sendoff.publish_on_commit(&mut transaction, InvoiceIssued { tenant, invoice, cents }).await?;
    transaction.commit().await?;
    Ok(Json(invoice))
}

/// After a 200, the balance includes the payment. After a 202, it will.
async fn pay_invoice(app: State<App>, Path((tenant, invoice)): Path<(String, i64)>) -> Result<StatusCode> {
    let mut transaction = app.pool.begin().await?;
    let sql = "update invoices set is_paid = true where tenant = $1 and id = $2 and not is_paid returning cents";
    let cents = sqlx::query_scalar(sql).bind(&tenant).bind(invoice).fetch_optional(&mut *transaction).await?;
    let Some(cents) = cents else { return Ok(StatusCode::NOT_FOUND) };
    let event = InvoicePaid { tenant, invoice, cents }.into_envelope()?;
    app.sendoff.publish_on_commit(&mut transaction, event.clone()).await?;
    transaction.commit().await?;
    let handled = app.sendoff.wait_until_handled(balances::SUBSCRIBER_ID, event.event_id(), Duration::from_secs(2));
    Ok(if handled.await.is_ok() { StatusCode::OK } else { StatusCode::ACCEPTED })
}

async fn get_balance(app: State<App>, Path(tenant): Path<String>) -> Result<Json<i64>> {
    let select = sqlx::query_scalar("select cents from balances where tenant = $1");
    Ok(Json(select.bind(tenant).fetch_optional(&app.pool).await?.unwrap_or(0)))
}

/// Ready means able to publish. Subscribers that lag or fail call for an alert, not for less traffic.
async fn check_readiness(app: State<App>) -> StatusCode {
    let health = app.sendoff.health().await.inspect_err(|error| tracing::warn!(%error, "not ready"));
    if health.is_ok() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

type Result<T> = std::result::Result<T, InternalError>;

/// Logged in full, and shown to the client only as a status.
struct InternalError(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for InternalError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for InternalError {
    fn into_response(self) -> Response {
        tracing::error!(request_id = sendoff::request_id(), "the request failed: {:#}", self.0);
        StatusCode::INTERNAL_SERVER_ERROR.into_response()
    }
}
