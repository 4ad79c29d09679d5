use crate::{headers::add_headers, response::classify_response};
use reqwest::{Client, Method, Url, redirect::Policy};
use sendoff_core::{Batching, Envelope, Error, EventSink, SendResult, SinkError, async_trait, error_chain};
use sendoff_sink_common::{build_sink_name, install_crypto_provider};
use standardwebhooks::Webhook;
use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// The environment variable from which [`WebhookSink::from_env`] reads the secrets.
pub const SECRET_VAR: &str = "SENDOFF_WEBHOOK_SECRET";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// From connecting to the end of the response.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// With [`REQUEST_TIMEOUT`], less than the 30 s after which the relay drops a call.
const PROBE_TIMEOUT: Duration = Duration::from_secs(8);
/// After this many failures in a row the endpoint is probably down, so each request waits for [`FAILURE_PACE`] first.
const MAX_UNPACED_FAILURE_COUNT: u64 = 64;
const FAILURE_PACE: Duration = Duration::from_millis(250);

/// Posts each event to one URL. An event is sent when the status is 2xx.
pub struct WebhookSink {
    client: Client,
    url: Url,
    signers: Vec<Webhook>,
    /// The requests that have failed since the last success.
    failure_count: AtomicU64,
}

impl WebhookSink {
    /// [`new`](Self::new) with the secrets in `SENDOFF_WEBHOOK_SECRET`.
    pub fn from_env(url: &str) -> Result<Self, Error> {
        Self::new(url, &std::env::var(SECRET_VAR).unwrap_or_default())
    }

    /// `secrets` is one `whsec_BASE64`, or several separated by spaces during a rotation. A user and password in `url`
    /// are sent as basic authentication. It does not connect.
    pub fn new(url: &str, secrets: &str) -> Result<Self, Error> {
        let url = parse_url(url)?;
        let signers = secrets.split_whitespace().map(Webhook::new).collect::<Result<Vec<_>, _>>().unwrap_or_default();
        if signers.is_empty() {
            return Err(Error::Misconfigured(format!(
                "a webhook needs a signing secret of the form whsec_BASE64, in {SECRET_VAR}; create one with \
                 `echo whsec_$(openssl rand -base64 32)`"
            )));
        }
        install_crypto_provider();
        let mut client = Client::builder()
            .user_agent(concat!("sendoff/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT);
        if url.scheme() == "http" {
            // Loading the system's certificates fails in an image that has none.
            client = client.tls_certs_only([]);
        }
        let report = |error| Error::Misconfigured(format!("cannot create the HTTP client: {}", error_chain(&error)));
        Ok(Self { client: client.build().map_err(report)?, url, signers, failure_count: AtomicU64::new(0) })
    }

    async fn post_event(&self, event: &Envelope) -> SendResult {
        let request = self.client.post(self.url.clone()).body(event.payload().to_owned()).build();
        let mut request = request.map_err(|error| SinkError::Unavailable(error.without_url().into()))?;
        add_headers(request.headers_mut(), event, &self.signers).map_err(SinkError::Refused)?;
        match self.client.execute(request).await {
            Ok(response) => classify_response(response).await,
            Err(error) => Err(self.classify_transport_error(error.without_url()).await),
        }
    }

    /// A server that closes the connection may be down, or may have crashed on this event. A probe tells which.
    async fn classify_transport_error(&self, error: reqwest::Error) -> SinkError {
        let is_reachable = !error.is_connect() && (error.is_timeout() || self.probe_server().await.is_ok());
        if is_reachable { SinkError::Failed(error.into()) } else { SinkError::Unavailable(error.into()) }
    }

    /// Any status shows that the server can be reached.
    async fn probe_server(&self) -> Result<(), SinkError> {
        let response = self.client.request(Method::OPTIONS, self.url.clone()).timeout(PROBE_TIMEOUT).send().await;
        response.map(drop).map_err(|error| SinkError::Unavailable(error.without_url().into()))
    }
}

#[async_trait]
impl EventSink for WebhookSink {
    /// The path and the query can be secrets, so only their hash is shown.
    fn name(&self) -> String {
        let target = format!("{}?{}", self.url.path(), self.url.query().unwrap_or_default());
        build_sink_name(&self.url.origin().ascii_serialization(), &target)
    }

    async fn send(&self, events: &[Envelope]) -> Result<Vec<SendResult>, SinkError> {
        if events.is_empty() {
            self.probe_server().await?;
        }
        let mut results = Vec::new();
        for event in events {
            if self.failure_count.load(Relaxed) >= MAX_UNPACED_FAILURE_COUNT {
                tokio::time::sleep(FAILURE_PACE).await;
            }
            let result = self.post_event(event).await;
            match result {
                Err(SinkError::Failed(_) | SinkError::Deferred { .. }) => _ = self.failure_count.fetch_add(1, Relaxed),
                Ok(()) => self.failure_count.store(0, Relaxed),
                Err(_) => {}
            }
            results.push(result);
        }
        Ok(results)
    }

    /// A slow request then delays only its own key.
    fn get_batching(&self) -> Batching {
        Batching { max_batch: 1, concurrency: 16 }
    }
}

fn parse_url(text: &str) -> Result<Url, Error> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| {
        let form = "http[s]://[USER:PASSWORD@]HOST[:PORT]/PATH, with the password percent-encoded";
        Error::Misconfigured(format!("a webhook URL has the form {form}"))
    })
}
