use super::destination::*;
use crate::support::assert_contains;
use async_nats::{
    ConnectOptions,
    jetstream::{self, stream},
};
use futures_util::{StreamExt, TryStreamExt, stream::iter};
use sendoff::{
    Envelope,
    cloudevents::Binding,
    open_sink,
    ports::{EventSink, SinkError, async_trait, error_chain},
};
use sendoff_test_support::{Certificates, Nats};
use sendoff_testkit::conformance::SinkDestination;
use std::{sync::Arc, time::Duration};

/// A server with one stream, for the subjects `events.>`.
struct Stream {
    server: Nats,
    options: ConnectOptions,
    messages: Vec<Message>,
}

impl Stream {
    async fn start() -> Self {
        Self::start_with("", ConnectOptions::new()).await
    }

    async fn start_with(config: &str, options: ConnectOptions) -> Self {
        let stream = Self { server: Nats::start_with(config), options, messages: Vec::new() };
        let subjects = vec!["events.>".to_owned()];
        let config = stream::Config { name: "events".to_owned(), subjects, allow_direct: true, ..Default::default() };
        stream.connect().await.create_stream(config).await.unwrap();
        stream
    }

    async fn connect(&self) -> jetstream::Context {
        jetstream::new(self.options.clone().connect(self.server.get_address()).await.unwrap())
    }
}

#[async_trait(?Send)]
impl SinkDestination for Stream {
    async fn list_events(&mut self) -> Vec<Envelope> {
        decode_messages(&Binding::NATS, &self.list_messages().await)
    }

    fn build_refused_event(&self) -> Envelope {
        build_oversized_event()
    }

    async fn interrupt(&mut self) {
        self.server.kill();
    }

    async fn restore(&mut self) {
        self.server.restart();
        // So that the next read shows what has survived.
        self.messages.clear();
    }
}

impl Destination for Stream {
    fn get_sink_url(&self) -> String {
        format!("nats://{}?subject=events.{{type}}", self.server.get_address())
    }

    /// The subject is in the header `Nats-Subject`.
    async fn list_messages(&mut self) -> Vec<Message> {
        let stream = self.connect().await.get_stream("events").await.unwrap();
        let sequences = self.messages.len() as u64 + 1..=stream.cached_info().state.last_sequence;
        let reads = iter(sequences).map(|sequence| stream.direct_get(sequence)).buffered(16);
        for message in reads.try_collect::<Vec<_>>().await.unwrap() {
            let headers = message.headers.iter().map(|(name, values)| (name.to_string(), values[0].to_string()));
            self.messages.push(Message { headers: headers.collect(), body: message.payload.into() });
        }
        self.messages.clone()
    }
}

async fn create_sink() -> (Arc<dyn EventSink>, Stream) {
    let stream = Stream::start().await;
    (open_sink(&stream.get_sink_url()).unwrap(), stream)
}

sendoff_testkit::sink_conformance!(
    #[ignore = "needs NATS; run `cargo xtask test`"]
    create_sink
);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn kill_and_outage_lose_and_reorder_nothing() {
    check_kill_and_outage(Stream::start().await).await;
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn subject_is_escaped_and_a_repeat_is_deduplicated() {
    let mut stream = Stream::start().await;
    let sink = open_sink(&format!("{}.{{tenant_id}}", stream.get_sink_url())).unwrap();
    let event = Envelope::builder("$JS.>.é", &1).tenant_id("a.b *\r\n").build().unwrap();
    send_event(&*sink, &event).await.unwrap();
    send_event(&*sink, &event).await.unwrap();
    let [Message { headers, .. }] = &stream.list_messages().await[..] else { panic!("not one message") };
    assert_eq!(headers["Nats-Subject"], "events.%24JS.%3E.%C3%A9.a%2Eb%20%2A%0D%0A");
    assert_eq!(headers["Nats-Msg-Id"], event.event_id().to_string());
    assert_eq!(headers["ce-datacontenttype"], "application/json");
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn missing_stream_and_full_stream_refuse_nothing() {
    let stream = Stream::start().await;
    let sink = open_sink(&format!("nats://{}", stream.server.get_address())).unwrap();
    let send =
        async |event_type, size| send_event(&*sink, &Envelope::new(event_type, &"x".repeat(size)).unwrap()).await;
    let Err(error @ SinkError::Failed(_)) = send("small", 1).await else { panic!("not failed") };
    assert_contains(&error_chain(&error), &["no JetStream stream has the subject \"small\""]);
    let config = stream::Config {
        name: "small".to_owned(),
        max_messages: 1,
        max_message_size: 1000,
        discard: stream::DiscardPolicy::New,
        ..Default::default()
    };
    stream.connect().await.create_stream(config).await.unwrap();
    assert!(matches!(send("small", 1000).await, Err(SinkError::Refused(_))));
    send("small", 1).await.unwrap();
    assert!(matches!(send("small", 1).await, Err(SinkError::Failed(_))));
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn tls_and_password_are_checked() {
    let directory = tempfile::tempdir().unwrap();
    let certificates = Certificates::create(directory.path());
    let Certificates { ca_file, cert_file, key_file } = &certificates;
    let config = format!(
        "tls {{ ca_file: {ca_file:?}, cert_file: {cert_file:?}, key_file: {key_file:?}, verify: true }}
         authorization {{ user: app, password: \"s/ecret\" }}"
    );
    let options = ConnectOptions::with_user_and_password("app".to_owned(), "s/ecret".to_owned())
        .add_root_certificates(ca_file.clone())
        .add_client_certificate(cert_file.clone(), key_file.clone());
    let mut stream = Stream::start_with(&config, options).await;
    let event = Envelope::new("events.a", &1).unwrap();
    let send = async |password: &str, query: &str| {
        let url = format!("nats+tls://app:{password}@{}?{query}", stream.server.get_address());
        send_event(&*open_sink(&url).unwrap(), &event).await
    };
    assert_contains(&describe_outage(send("s%2Fecret", "").await), &["certificate"]);
    assert_contains(&describe_outage(send("wrong", &certificates.format_query()).await), &["authorization violation"]);
    send("s%2Fecret", &certificates.format_query()).await.unwrap();
    assert_eq!(stream.list_events().await, [event]);
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn token_and_nkey_log_in() {
    let (key, seed_file) = (nkeys::KeyPair::new_user(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&seed_file, key.seed().unwrap() + "\n").unwrap();
    let cases = [
        ("token: secret".to_owned(), "secret@", String::new()),
        (format!("users: [{{ nkey: {} }}]", key.public_key()), "", format!("nkey_file={}", seed_file.path().display())),
    ];
    for (authorization, credentials, query) in cases {
        let server = Nats::start_with(&format!("authorization {{ {authorization} }}"));
        let address = server.get_address();
        describe_outage(open_sink(&format!("nats://{address}")).unwrap().send(&[]).await);
        open_sink(&format!("nats://{credentials}{address}?{query}")).unwrap().send(&[]).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn event_with_no_acknowledgement_fails_alone() {
    let config = r#"authorization { users: [{ user: app, password: p, permissions: { publish: { deny: ["events.secret"] } } }] }"#;
    let stream = Stream::start_with(config, ConnectOptions::with_user_and_password("app".into(), "p".into())).await;
    // With a subscriber, the server does not report that a subject has no responder.
    let client = stream.connect().await.client();
    let _subscriber = client.subscribe("streamless").await.unwrap();
    client.flush().await.unwrap();

    let sink = open_sink(&format!("nats://app:p@{}", stream.server.get_address())).unwrap();
    let events =
        ["events.secret", "streamless", "events.open"].map(|event_type| Envelope::new(event_type, &1).unwrap());
    let results = sink.send(&events).await.unwrap();
    assert!(matches!(results[..], [Err(SinkError::Failed(_)), Err(SinkError::Failed(_)), Ok(())]), "{results:?}");
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn denied_subject_fails_without_a_timeout_and_any_listed_server_is_tried() {
    let config = r#"authorization { users: [
        { user: admin, password: p }
        { user: app, password: p, permissions: { publish: { allow: ["events.open", "streamless"] } } }
    ] }"#;
    let stream = Stream::start_with(config, ConnectOptions::with_user_and_password("admin".into(), "p".into())).await;
    let mut stopped = Nats::start_with("");
    stopped.kill();
    let url = format!("nats://app:p@{},{}", stopped.get_address(), stream.server.get_address());
    let events =
        ["events.secret", "streamless", "events.open"].map(|event_type| Envelope::new(event_type, &1).unwrap());
    // The client shuffles its servers.
    for _ in 0..10 {
        let results = open_sink(&url).unwrap().send(&events).await.unwrap();
        let [Err(SinkError::Failed(denied)), Err(SinkError::Failed(streamless)), Ok(())] = &results[..] else {
            panic!("{results:?}")
        };
        assert_contains(&denied.to_string(), &["no permission to publish to \"events.secret\""]);
        assert_contains(&streamless.to_string(), &["$JS.API.STREAM.NAMES"]);
    }
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn subject_that_cannot_be_looked_up_is_refused_after_an_hour() {
    let config = r#"authorization { users: [{ user: app, password: p, permissions: { publish: { allow: ["a"] } } }] }"#;
    let refusals = list_refusals(config, "$JS.API.STREAM.NAMES").await;
    assert_eq!(refusals, [false, false, false, false, false, false, false, true, false]);
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn account_without_jetstream_refuses_nothing() {
    let config = "accounts { APP { users: [{ user: app, password: p }] } }";
    assert_eq!(list_refusals(config, "the account has no JetStream").await, [false; 9]);
}

/// Whether each send is refused, over more than an hour and then a pause. Every error must have `expected_text`.
async fn list_refusals(config: &str, expected_text: &str) -> Vec<bool> {
    let server = Nats::start_with(config);
    let sink = open_sink(&format!("nats://app:p@{}", server.get_address())).unwrap();
    let mut refusals = Vec::new();
    for minutes in [0, 9, 9, 9, 9, 9, 9, 9, 11] {
        tokio::time::pause();
        tokio::time::advance(Duration::from_mins(minutes)).await;
        tokio::time::resume();
        // The client may take the jump for missed pings, and close its connection.
        let send = async || send_event(&*sink, &Envelope::new("a", &1).unwrap()).await.unwrap_err();
        let error = match send().await {
            SinkError::Unavailable(_) => send().await,
            error => error,
        };
        assert_contains(&error_chain(&error), &[expected_text]);
        refusals.push(matches!(error, SinkError::Refused(_)));
    }
    refusals
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn many_concurrent_batches_do_not_wait_for_each_other() {
    let (sink, _stream) = create_sink().await;
    let send_batch = |_| {
        let (sink, events) =
            (sink.clone(), Vec::from_iter((0..1000).map(|number| Envelope::new("a", &number).unwrap())));
        async move { sink.send(&events).await.unwrap().into_iter().flatten().count() }
    };
    let sending = tokio::task::JoinSet::from_iter((0..12).map(send_batch)).join_all();
    assert_eq!(tokio::time::timeout(sendoff_test_harness::TIMEOUT, sending).await.unwrap(), [1000; 12]);
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn late_and_foreign_replies_acknowledge_nothing() {
    const ACK: &str = r#"{"stream":"a","seq":1}"#;
    const REJECTION: &str = r#"{"error":{"code":503,"description":"full"},"stream":"a","seq":0}"#;
    const UNSTORED_DUPLICATE: &str = r#"{"stream":"a","seq":0,"duplicate":true}"#;
    let server = Nats::start();
    let client = async_nats::connect(server.get_address()).await.unwrap();
    let mut requests = client.subscribe("a").await.unwrap();
    // A round trip, after which the server has the subscription.
    client.request("absent", "".into()).await.unwrap_err();
    let respond = async {
        let first = requests.next().await.unwrap().reply.unwrap();
        // Longer than the sink waits before it looks the stream up, and finds none.
        tokio::time::sleep(Duration::from_millis(1500)).await;
        client.publish(first.clone(), ACK.into()).await.unwrap();
        let second = requests.next().await.unwrap().reply.unwrap();
        for (subject, body) in [(&first, ACK), (&second, "OK"), (&second, "{}"), (&second, REJECTION)] {
            client.publish(subject.clone(), body.into()).await.unwrap();
        }
        client.publish(requests.next().await.unwrap().reply.unwrap(), UNSTORED_DUPLICATE.into()).await.unwrap();
    };
    let sink = open_sink(&format!("nats://{}", server.get_address())).unwrap();
    let send = async || send_event(&*sink, &Envelope::new("a", &1).unwrap()).await;
    let (results, ()) = tokio::join!(async { [send().await, send().await, send().await] }, respond);
    let [Ok(()), Err(error @ SinkError::Failed(_)), Err(SinkError::Failed(_))] = &results else {
        panic!("{results:?}")
    };
    assert_contains(&error_chain(error), &["full"]);
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn outage_of_a_stream_in_another_account_refuses_nothing() {
    for jetstream in ["enabled", "disabled"] {
        let config = format!(
            r#"accounts {{
                 HUB {{ jetstream: enabled, users: [{{ user: hub, password: p }}], exports: [{{ service: "events.>" }}] }}
                 APP {{ jetstream: {jetstream}, users: [{{ user: app, password: p }}]
                        imports: [{{ service: {{ account: HUB, subject: "events.>" }} }}] }}
               }}"#
        );
        let stream =
            Stream::start_with(&config, ConnectOptions::with_user_and_password("hub".into(), "p".into())).await;
        let sink = open_sink(&format!("nats://app:p@{}", stream.server.get_address())).unwrap();
        let events = ["streamless", "events.a"].map(|event_type| Envelope::new(event_type, &1).unwrap());
        let results = sink.send(&events).await.unwrap();
        assert!(matches!(results[..], [Err(SinkError::Failed(_)), Ok(())]), "{jetstream}: {results:?}");
        stream.connect().await.delete_stream("events").await.unwrap();
        let result = send_event(&*sink, &events[1]).await;
        assert!(matches!(result, Err(SinkError::Failed(_))), "{jetstream}: {result:?}");
    }
}

#[tokio::test]
#[ignore = "needs NATS; run `cargo xtask test`"]
async fn denied_inbox_is_named_and_a_prefix_selects_another() {
    let config = r#"authorization { users: [
        { user: admin, password: p }
        { user: app, password: p, permissions: { subscribe: { allow: ["_INBOX_app.>"] } } }
    ] }"#;
    let stream = Stream::start_with(config, ConnectOptions::with_user_and_password("admin".into(), "p".into())).await;
    let open = |query| open_sink(&format!("nats://app:p@{}?{query}", stream.server.get_address()));
    let event = Envelope::new("events.a", &1).unwrap();
    let outage = describe_outage(send_event(&*open("").unwrap(), &event).await);
    assert_contains(&outage, &["may not subscribe to \"_INBOX.", "inbox_prefix"]);
    send_event(&*open("inbox_prefix=_INBOX_app").unwrap(), &event).await.unwrap();
    assert_contains(&open("inbox_prefix=a%20b").err().unwrap().to_string(), &["`inbox_prefix`"]);
}
