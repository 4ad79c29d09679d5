use super::Destination;
use anyhow::Result;
use axum::{Router, body::Bytes, routing::post};
use reqwest::{Client, Request};
use sendoff::{Envelope, OffsetDateTime, cloudevents::Binding, ports::EventSink, webhook::WebhookSink};
use standardwebhooks::Webhook;
use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};
use tokio::{net::TcpListener, sync::Semaphore};

const SECRET: &str = "whsec_c2VuZG9mZi1iZW5jaG1hcmstc2VjcmV0";

/// A server in this process that reads each request and answers 200.
pub struct Endpoint {
    url: String,
    sink: Arc<WebhookSink>,
    client: Client,
    /// As many as the relay has requests in flight.
    permits: Arc<Semaphore>,
    request_count: Arc<AtomicU64>,
}

impl Destination for Endpoint {
    type Message = Request;

    async fn start() -> Result<Self> {
        let (listener, request_count) = (TcpListener::bind("127.0.0.1:0").await?, Arc::<AtomicU64>::default());
        let (url, counter) = (format!("http://{}/", listener.local_addr()?), request_count.clone());
        let count_request = async move |_: Bytes| {
            counter.fetch_add(1, Relaxed);
        };
        tokio::spawn(axum::serve(listener, Router::new().route("/", post(count_request))).into_future());
        // First, because it installs the rustls provider that every reqwest client needs.
        let sink = Arc::new(WebhookSink::new(&url, SECRET)?);
        let permits = Arc::new(Semaphore::new(sink.get_batching().concurrency));
        Ok(Self { url, sink, client: Client::new(), permits, request_count })
    }

    fn open_sink(&self) -> Result<Arc<dyn EventSink>> {
        Ok(self.sink.clone())
    }

    fn build_message(&self, event: &Envelope) -> Result<Request> {
        let (id, timestamp) = (event.event_id().to_string(), OffsetDateTime::now_utc().unix_timestamp());
        let signature = Webhook::new(SECRET)?.sign(&id, timestamp, event.payload().as_bytes())?;
        let request = self.client.post(&self.url).header("webhook-signature", signature).header("webhook-id", id);
        let request = request.header("webhook-timestamp", timestamp).body(event.payload().to_owned());
        let headers = Binding::HTTP.encode_headers(event).into_iter();
        Ok(headers.fold(request, |request, (name, value)| request.header(name, &*value)).build()?)
    }

    async fn send_message(&self, request: Request) -> Result<impl Future<Output = Result<()>>> {
        let (permit, client) = (self.permits.clone().acquire_owned().await?, self.client.clone());
        let task = tokio::spawn(async move {
            let _permit = permit;
            client.execute(request).await?.error_for_status().map(drop)
        });
        Ok(async { Ok(task.await??) })
    }

    async fn count_messages(&self) -> Result<u64> {
        Ok(self.request_count.load(Relaxed))
    }
}
