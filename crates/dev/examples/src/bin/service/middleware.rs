//! What happens around a request.

use axum::{
    extract::{Request, State},
    http::{StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use std::sync::Arc;
use subtle::ConstantTimeEq;
use uuid::Uuid;

const REQUEST_ID: &str = "x-request-id";

/// Every event that the request publishes carries its id, and so do the events that their handlers publish.
pub async fn request_id(request: Request, next: Next) -> impl IntoResponse {
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let id = given.filter(|id| (1..=128).contains(&id.len())).map_or_else(|| Uuid::new_v4().to_string(), str::to_owned);
    let response = sendoff::with_request_id(&id, next.run(request)).await;
    ([(REQUEST_ID, id)], response)
}

/// Stands for your own check of a session or a role. The dashboard shows payloads, so it needs one.
pub async fn require_admin(State(token): State<Arc<str>>, request: Request, next: Next) -> Response {
    let offered = request.headers().get(header::AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
    if offered.is_some_and(|offered| offered.ct_eq(token.as_bytes()).into()) {
        next.run(request).await
    } else {
        (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")]).into_response()
    }
}
