//! Applies each submitted form once.
//!
//! On a double click, a browser aborts the first request and shows the response to the second. So a change runs in a
//! task that outlives its request, and an identical request gets the same response.

use crate::view::PageError;
use axum::{
    body::{Body, Bytes},
    extract::{FromRequest, Request, State},
    http::response::Parts,
    middleware::Next,
    response::Response,
};
use serde::Deserialize;
use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, PoisonError},
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

const MAX_FINISHED_CHANGES: usize = 256;

/// The running and the recent changes. Dropping it aborts the running ones.
#[derive(Default)]
pub(crate) struct Changes {
    hasher: RandomState,
    /// Oldest first.
    entries: Mutex<Vec<Change>>,
}

/// The response to a change has no body: it is a redirect, or has a `Page` in its extensions.
type ResponseReceiver = watch::Receiver<Option<Parts>>;

struct Change {
    request_hash: u64,
    response: ResponseReceiver,
    task: AbortOnDropHandle<()>,
}

#[derive(Deserialize)]
struct FormIdentity {
    /// Random for each rendering of a form. Pause and resume are idempotent, and have none.
    form_id: Option<String>,
}

pub(crate) async fn apply_form_once(
    State(changes): State<Arc<Changes>>,
    request: Request,
    next: Next,
) -> Result<Response, PageError> {
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    let (parts, body) = request.into_parts();
    let form = Bytes::from_request(Request::new(body), &()).await;
    let form = form.map_err(|rejection| PageError::Input(rejection.body_text()))?;
    let request_hash = changes.hasher.hash_one((&parts.uri, &form));
    let has_form_id = serde_urlencoded::from_bytes(&form).is_ok_and(|it: FormIdentity| it.form_id.is_some());
    let handler = next.run(Request::from_parts(parts, Body::from(form)));
    if !has_form_id {
        return Ok(handler.await);
    }
    let mut receiver = changes.find_or_spawn(request_hash, handler);
    let response = receiver.wait_for(Option::is_some).await.ok().and_then(|parts| parts.clone());
    let parts = response.ok_or_else(|| PageError::Permanent("the task that applied the change panicked".into()))?;
    Ok(Response::from_parts(parts, Body::empty()))
}

impl Changes {
    fn find_or_spawn(
        &self,
        request_hash: u64,
        handler: impl Future<Output = Response> + Send + 'static,
    ) -> ResponseReceiver {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        entries.retain(|change| !change.has_failed());
        if let Some(change) = entries.iter().find(|change| change.request_hash == request_hash) {
            return change.response.clone();
        }
        if entries.len() >= MAX_FINISHED_CHANGES
            && let Some(index) = entries.iter().position(|change| change.task.is_finished())
        {
            entries.remove(index);
        }
        let (sender, response) = watch::channel(None);
        let task = tokio::spawn(async move { drop(sender.send_replace(Some(handler.await.into_parts().0))) });
        entries.push(Change { request_hash, response: response.clone(), task: AbortOnDropHandle::new(task) });
        response
    }
}

impl Change {
    /// A form that failed, as in an outage, may be submitted again.
    fn has_failed(&self) -> bool {
        self.response.borrow().as_ref().is_some_and(|parts| !parts.status.is_redirection())
    }
}
