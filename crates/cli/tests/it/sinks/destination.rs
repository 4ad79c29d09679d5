//! What the tests of all sinks share, and the fault test that each of them passes.

use crate::support::{Cli, Db, EXACT, Process, wait_until_blocking};
use rustix::process::Signal;
use sendoff::{
    Envelope,
    cloudevents::Binding,
    ports::{EventSink, SinkError, error_chain},
};
use sendoff_testkit::conformance::SinkDestination;
use std::collections::{BTreeMap, HashSet};

pub const WEBHOOK_SECRET: &str = "whsec_c2VuZG9mZi10ZXN0LXNlY3JldC0wMTIzNDU2Nzg5";
const KEY_COUNT: usize = 20;
/// Many round trips' worth, so that a fault just after a publish finds events in flight.
const CHUNK_SIZE: usize = 300;

/// A message as an independent client read it.
#[derive(Clone, Default)]
pub struct Message {
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

pub trait Destination: SinkDestination {
    fn get_sink_url(&self) -> String;

    /// Everything that the destination has acknowledged, in its order.
    async fn list_messages(&mut self) -> Vec<Message>;
}

pub fn decode_messages(binding: &Binding, messages: &[Message]) -> Vec<Envelope> {
    messages.iter().map(|message| binding.decode_message(&message.headers, &message.body).unwrap()).collect()
}

pub fn build_oversized_event() -> Envelope {
    Envelope::builder("order.created", &"x".repeat(1 << 20)).max_payload_bytes(2 << 20).build().unwrap()
}

pub async fn send_event(sink: &dyn EventSink, event: &Envelope) -> Result<(), SinkError> {
    sink.send(std::slice::from_ref(event)).await?.remove(0)
}

/// The text of an error that must be [`SinkError::Unavailable`].
#[track_caller]
pub fn describe_outage<T: std::fmt::Debug>(result: Result<T, SinkError>) -> String {
    let Err(error @ SinkError::Unavailable(_)) = result else { panic!("not an outage: {result:?}") };
    error_chain(&error)
}

pub fn start_relay(cli: &Cli, url: &str, options: &[&str]) -> Process {
    let arguments = [&["relay", "--sink", url], options].concat();
    // The client libraries log more at this level, and must still show no credential or payload.
    cli.start_with(&arguments, |command| command.env("SENDOFF_WEBHOOK_SECRET", WEBHOOK_SECRET).env("RUST_LOG", "debug"))
}

fn format_payload(index: usize) -> String {
    format!(r#"{{"index": {index},  "exact": {EXACT}}}"#)
}

/// Kills the relay and then interrupts the destination, each with events in flight.
pub async fn check_kill_and_outage(mut destination: impl Destination) {
    let (cli, url) = (Cli::with_migrated(Db::postgres()), destination.get_sink_url());
    let mut published_count = 0;
    let mut publish_chunk = || {
        let format_line = |index| {
            let (key, payload) = (index % KEY_COUNT, format_payload(index));
            format!("{{\"event_type\":\"order.created\",\"key\":\"k{key}\",\"payload\":{payload}}}\n")
        };
        cli.publish(&(published_count..published_count + CHUNK_SIZE).map(format_line).collect::<String>());
        published_count += CHUNK_SIZE;
        published_count
    };
    // One spent attempt would make a dead letter.
    let options = ["--name", "test", "--lease", "1s", "--max-attempts", "1"];

    publish_chunk();
    let killed_relay = start_relay(&cli, &url, &options);
    wait_for_message_count(&mut destination, 1).await;
    let count_at_kill = publish_chunk();
    killed_relay.signal(Signal::KILL);
    killed_relay.finish();

    publish_chunk();
    let relay = start_relay(&cli, &url, &options);
    wait_for_message_count(&mut destination, count_at_kill + 1).await;
    publish_chunk();
    destination.interrupt().await;
    let total_count = publish_chunk();
    wait_until_blocking("the relay to report the outage", || relay.stderr().contains("the handler of sink:test"));
    destination.restore().await;
    wait_until_blocking("the relay to finish", || {
        let status = cli.subscriber("sink:test");
        assert_eq!(status["dead"], 0);
        // It includes the events that are held behind a retry.
        status["lag_events"] == 0
    });
    let log = relay.interrupt().stderr;
    assert!(!log.contains("secret") && !log.contains("exact"), "{log}");

    let (mut seen, mut next_indexes) = (HashSet::new(), Vec::from_iter(0..KEY_COUNT));
    for Message { body, .. } in destination.list_messages().await {
        let body = String::from_utf8(body).unwrap();
        let index: usize = body.trim_prefix(r#"{"index": "#).split(',').next().unwrap().parse().unwrap();
        assert_eq!(body, format_payload(index));
        if seen.insert(index) {
            assert_eq!(index, next_indexes[index % KEY_COUNT], "a key's first deliveries are out of order");
            next_indexes[index % KEY_COUNT] += KEY_COUNT;
        }
    }
    assert_eq!(seen.len(), total_count);
}

/// Duplicates are not counted.
async fn wait_for_message_count(destination: &mut impl Destination, count: usize) {
    let has_enough = async || {
        let bodies: HashSet<_> = destination.list_messages().await.into_iter().map(|message| message.body).collect();
        Ok(bodies.len() >= count)
    };
    sendoff_test_harness::wait_until("messages at the destination", has_enough).await.unwrap();
}
