//! Decides whether a failed request is the event's fault. No error has the URL or the body, which can hold secrets.

use reqwest::{Response, header::RETRY_AFTER};
use sendoff_core::{SendResult, SinkError};
use std::time::{Duration, SystemTime};

/// A body is read only so that its connection can be reused. A longer or slower one closes the connection.
const MAX_BODY_BYTES: usize = 64 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) async fn classify_response(response: Response) -> SendResult {
    let (status, retry_after) = (response.status(), get_retry_after(&response));
    let _ = tokio::time::timeout(BODY_TIMEOUT, discard_body(response)).await;
    if status.is_success() {
        return Ok(());
    }
    let remark = if status.is_redirection() { "; redirects are not followed, so change the URL" } else { "" };
    let source = format!("the endpoint answered {status}{remark}").into();
    let is_outage = match status.as_u16() {
        // These describe the URL, the credentials or the server, and would be the same for every event.
        300..=399 | 401 | 402 | 405 | 407 | 408 | 410 | 421 | 425 | 426 | 429 | 503 => true,
        // These can come from a deploy, and also from one event, as for an unknown order or a firewall's rule.
        403 | 404 | 500.. => false,
        _ => return Err(SinkError::Refused(source)),
    };
    Err(match (is_outage, retry_after) {
        (true, Some(retry_after)) => SinkError::Throttled { retry_after, source },
        (true, None) => SinkError::Unavailable(source),
        (false, Some(retry_after)) => SinkError::Deferred { retry_after, source },
        (false, None) => SinkError::Failed(source),
    })
}

fn get_retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until_date =
        || Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

async fn discard_body(mut response: Response) {
    let mut byte_count = 0;
    while byte_count <= MAX_BODY_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        byte_count += chunk.len();
    }
}
