use super::{destination::*, gateway::Gateway};
use crate::support::{Cli, Db, assert_contains, build_event_lines};
use axum::{
    Router,
    body::{Body, Bytes},
    http::{HeaderMap, Method, Response},
};
use sendoff::{
    Envelope,
    cloudevents::Binding,
    ports::{EventSink, SinkError, async_trait},
    webhook::WebhookSink,
};
use sendoff_test_support::Certificates;
use sendoff_testkit::conformance::SinkDestination;
use standardwebhooks::Webhook;
use std::{
    assert_matches,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

/// Verifies each signature. It answers an event of the type `status.N` with that status and the headers in its payload.
struct Endpoint {
    gateway: Gateway,
    messages: Arc<Mutex<Vec<Message>>>,
}

impl Endpoint {
    async fn start(certificates: Option<&Certificates>) -> Self {
        let messages = Arc::<Mutex<Vec<Message>>>::default();
        let shared = messages.clone();
        let handler = async move |method: Method, headers: HeaderMap, body: Bytes| {
            if method != Method::POST || Webhook::new(WEBHOOK_SECRET).unwrap().verify(&body, &headers).is_err() {
                return Response::builder().status(401).body(Body::empty()).unwrap();
            }
            let headers = headers.iter().map(|(name, value)| (name.to_string(), value.to_str().unwrap().to_owned()));
            let message = Message { headers: headers.collect(), body: body.into() };
            build_scripted_response(&message).unwrap_or_else(|| {
                shared.lock().unwrap().push(message);
                Response::default()
            })
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let gateway = Gateway::start(listener.local_addr().unwrap().to_string(), certificates).await;
        tokio::spawn(axum::serve(listener, Router::new().fallback(handler)).into_future());
        Self { gateway, messages }
    }

    fn open_sink(&self, secrets: &str) -> WebhookSink {
        WebhookSink::new(&self.get_sink_url(), secrets).unwrap()
    }
}

/// Its body never ends. For the type `crash`, the connection is closed instead.
fn build_scripted_response(message: &Message) -> Option<Response<Body>> {
    assert_ne!(message.headers["ce-type"], "crash");
    let mut response = Response::builder().status(message.headers["ce-type"].strip_prefix("status.")?);
    for (name, value) in serde_json::from_slice::<Vec<(String, String)>>(&message.body).unwrap() {
        response = response.header(name, value);
    }
    response.body(Body::from_stream(futures_util::stream::repeat(Ok::<_, Infallible>("secret".repeat(1000))))).ok()
}

fn build_scripted_event(status: u16, headers: &[(&str, &str)]) -> Envelope {
    Envelope::new(&format!("status.{status}"), headers).unwrap()
}

#[async_trait(?Send)]
impl SinkDestination for Endpoint {
    async fn list_events(&mut self) -> Vec<Envelope> {
        decode_messages(&Binding::HTTP, &self.list_messages().await)
    }

    fn build_refused_event(&self) -> Envelope {
        build_scripted_event(422, &[])
    }

    async fn interrupt(&mut self) {
        self.gateway.set_up(false).await;
    }

    async fn restore(&mut self) {
        self.gateway.set_up(true).await;
    }
}

impl Destination for Endpoint {
    fn get_sink_url(&self) -> String {
        format!("http://user:secret@{}/hooks/secret?token=secret", self.gateway.address)
    }

    async fn list_messages(&mut self) -> Vec<Message> {
        self.messages.lock().unwrap().clone()
    }
}

async fn create_sink() -> (Arc<dyn EventSink>, Endpoint) {
    let endpoint = Endpoint::start(None).await;
    (Arc::new(endpoint.open_sink(WEBHOOK_SECRET)), endpoint)
}

sendoff_testkit::sink_conformance!(create_sink);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn kill_and_outage_lose_and_reorder_nothing() {
    check_kill_and_outage(Endpoint::start(None).await).await;
}

#[tokio::test]
async fn status_decides_who_is_at_fault() {
    let (sink, mut endpoint) = create_sink().await;
    let send =
        async |status, headers: &[(&str, &str)]| send_event(&*sink, &build_scripted_event(status, headers)).await;
    send(202, &[]).await.unwrap();
    for status in [400, 409, 413, 422] {
        assert!(matches!(send(status, &[("retry-after", "1")]).await, Err(SinkError::Refused(_))), "{status}");
    }
    for status in [401, 410, 429, 503] {
        assert!(!describe_outage(send(status, &[("retry-after", "soon")]).await).contains("secret"));
    }
    for status in [403, 404, 500, 502, 504] {
        assert!(matches!(send(status, &[]).await, Err(SinkError::Failed(_))), "{status}");
        let result = send(status, &[("retry-after", "9")]).await;
        assert_matches!(result, Err(SinkError::Deferred { retry_after, .. }) if retry_after.as_secs() == 9);
    }
    assert_contains(&describe_outage(send(307, &[("location", "/other")]).await), &["307", "not followed"]);
    for (header, expected) in [("120", 120), ("Sun, 06 Nov 1994 08:49:37 GMT", 0)] {
        let result = send(429, &[("retry-after", header)]).await;
        let Err(SinkError::Throttled { retry_after, .. }) = result else { panic!("{result:?}") };
        assert_eq!(retry_after, Duration::from_secs(expected));
    }
    assert!(endpoint.list_messages().await.is_empty());
}

#[tokio::test]
async fn closed_connection_is_an_outage_only_if_the_server_answers_nothing_else() {
    let (sink, mut endpoint) = create_sink().await;
    let event = Envelope::new("crash", &()).unwrap();
    assert_matches!(send_event(&*sink, &event).await, Err(SinkError::Failed(_)));
    endpoint.interrupt().await;
    assert_matches!(send_event(&*sink, &event).await, Err(SinkError::Unavailable(_)));
}

#[tokio::test]
async fn requests_are_paced_after_64_failures_in_a_row() {
    let (sink, _endpoint) = create_sink().await;
    let events = vec![build_scripted_event(500, &[]); 64];
    assert!(sink.send(&events).await.unwrap().iter().all(Result::is_err));
    let start = Instant::now();
    sink.send(&events[..2]).await.unwrap();
    assert!(start.elapsed() >= Duration::from_millis(500));
}

#[tokio::test]
async fn request_has_every_signature_and_basic_authentication() {
    let mut endpoint = Endpoint::start(None).await;
    let event = Envelope::new("order.created", &7).unwrap();
    assert_contains(&describe_outage(send_event(&endpoint.open_sink("whsec_b2xk"), &event).await), &["401"]);
    send_event(&endpoint.open_sink(&format!("whsec_b2xk {WEBHOOK_SECRET}")), &event).await.unwrap();
    let headers = endpoint.list_messages().await.remove(0).headers;
    assert_eq!(headers["webhook-id"], event.event_id().to_string());
    assert_eq!(headers["content-type"], "application/json");
    assert_eq!(headers["authorization"], "Basic dXNlcjpzZWNyZXQ=");
}

/// Only on Linux does `SSL_CERT_FILE` replace the system's authorities.
#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs openssl; run `cargo xtask test`"]
async fn https_verifies_the_certificate() {
    let cli = Cli::with_migrated(Db::sqlite());
    let certificates = Certificates::create(&cli.path(""));
    let mut endpoint = Endpoint::start(Some(&certificates)).await;
    let url = endpoint.get_sink_url().replace("http:", "https:");
    cli.publish(&build_event_lines("order.created", 0..3, 1));
    let error = start_relay(&cli, &url, &["--until-idle"]).finish();
    assert_eq!(error.code, Some(1));
    assert_contains(&error.stderr, &["cannot reach https://127.0.0.1:", "certificate"]);
    assert!(!error.stderr.contains("secret"), "{error:?}");
    let variables =
        [("SENDOFF_WEBHOOK_SECRET", WEBHOOK_SECRET), ("SSL_CERT_FILE", certificates.ca_file.to_str().unwrap())];
    cli.start_with(&["relay", "--sink", &url, "--until-idle"], |command| command.envs(variables)).finish().quiet();
    assert_eq!(endpoint.list_messages().await.len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn command_keeps_its_types_and_dead_letters_a_refused_event() {
    let (cli, mut endpoint) = (Cli::with_migrated(Db::sqlite()), Endpoint::start(None).await);
    let url = endpoint.get_sink_url();
    let run_relay = |options: &[&str]| start_relay(&cli, &url, &[&["--until-idle"], options].concat()).finish();
    let lines = build_event_lines("order.created", 0..2, 1) + &build_event_lines("user.left", 2..4, 1);
    cli.publish(&format!("{lines}{}\n", serde_json::to_string(&build_scripted_event(422, &[])).unwrap()));
    run_relay(&["--type", "order.*", "--type", "status.*", "--max-attempts", "1"]).ok();
    cli.publish(&lines);
    run_relay(&[]).ok();
    let events = endpoint.list_events().await;
    assert_eq!(events.iter().map(Envelope::payload).collect::<Vec<_>>(), ["0", "1", "0", "1"]);
    let letters = cli.ok(&["dlq", "list", "--json"]);
    assert_contains(&letters, &["sink:http://127.0.0.1:", "422 Unprocessable Entity"]);
    assert!(letters.lines().count() == 1 && !letters.contains("secret"), "{letters}");
    let narrowed = run_relay(&["--type", "order.*"]);
    assert_eq!(narrowed.code, Some(1));
    assert_contains(&narrowed.stderr, &["is registered for [order.*, status.*]"]);
}
