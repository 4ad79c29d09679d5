//! On librdkafka's mock cluster. `SENDOFF_TEST_KAFKA_URL` names a real one for the tests that inject no fault.

use super::{destination::*, gateway::Gateway};
use crate::support::assert_contains;
use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    consumer::{BaseConsumer, Consumer},
    message::{Headers, Message as _},
    mocking::MockCluster,
    producer::DefaultProducerContext,
    types::{RDKafkaApiKey, RDKafkaRespErr},
};
use sendoff::{
    Envelope, Uuid,
    cloudevents::Binding,
    open_sink,
    ports::{EventSink, SinkError, async_trait},
};
use sendoff_test_harness::TIMEOUT;
use sendoff_test_support::Certificates;
use sendoff_testkit::conformance::{SINK_RULES, SinkDestination};
use std::sync::Arc;

const BROKER_COUNT: i32 = 3;
const PARTITION_COUNT: i32 = 7;

type Mock = MockCluster<'static, DefaultProducerContext>;

struct Topic {
    name: String,
    servers: String,
    mock: Option<Mock>,
}

impl Topic {
    fn create_on_mock(name: &str) -> Self {
        let mock = MockCluster::new(BROKER_COUNT).unwrap();
        mock.create_topic(name, PARTITION_COUNT, BROKER_COUNT).unwrap();
        Self { name: name.to_owned(), servers: mock.bootstrap_servers(), mock: Some(mock) }
    }

    /// On the real cluster if there is one. The name is `outbox.event.` and a random suffix.
    async fn create() -> Self {
        let name = format!("outbox.event.{}", Uuid::new_v4());
        let Ok(url) = std::env::var("SENDOFF_TEST_KAFKA_URL") else { return Self::create_on_mock(&name) };
        let servers = url.strip_prefix("kafka://").expect("the URL is kafka://HOST:PORT").to_owned();
        let admin: AdminClient<_> = ClientConfig::new().set("bootstrap.servers", &servers).create().unwrap();
        let topic = NewTopic::new(&name, PARTITION_COUNT, TopicReplication::Fixed(1));
        admin.create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        Self { name, servers, mock: None }
    }

    fn get_mock(&self) -> &Mock {
        self.mock.as_ref().expect("only the mock cluster has faults")
    }
}

#[async_trait(?Send)]
impl SinkDestination for Topic {
    async fn list_events(&mut self) -> Vec<Envelope> {
        decode_messages(&Binding::KAFKA, &self.list_messages().await)
    }

    fn build_refused_event(&self) -> Envelope {
        build_oversized_event()
    }

    async fn interrupt(&mut self) {
        (1..=BROKER_COUNT).for_each(|broker| self.get_mock().broker_down(broker).unwrap());
    }

    async fn restore(&mut self) {
        (1..=BROKER_COUNT).for_each(|broker| self.get_mock().broker_up(broker).unwrap());
    }
}

impl Destination for Topic {
    fn get_sink_url(&self) -> String {
        format!("kafka://{}?topic={}", self.servers, self.name)
    }

    /// Adds the headers `key` and `partition`.
    async fn list_messages(&mut self) -> Vec<Message> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.servers).set("group.id", &self.name).set("enable.auto.commit", "false");
        let consumer: BaseConsumer = config.set("fetch.wait.max.ms", "10").create().unwrap();
        let (mut assignment, mut message_count) = (TopicPartitionList::new(), 0);
        for partition in 0..PARTITION_COUNT {
            message_count += consumer.fetch_watermarks(&self.name, partition, TIMEOUT).unwrap().1;
            assignment.add_partition_offset(&self.name, partition, Offset::Offset(0)).unwrap();
        }
        consumer.assign(&assignment).unwrap();
        let read_message = |_| {
            let record = consumer.poll(TIMEOUT).expect("a message below the watermark").unwrap();
            let decode = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap_or_default().to_vec()).unwrap();
            let headers = record.headers().unwrap().iter().map(|header| (header.key.to_owned(), decode(header.value)));
            let position =
                [("key".to_owned(), decode(record.key())), ("partition".to_owned(), record.partition().to_string())];
            Message { headers: headers.chain(position).collect(), body: record.payload().unwrap().to_vec() }
        };
        (0..message_count).map(read_message).collect()
    }
}

fn open_topic_sink(topic: Topic) -> (Arc<dyn EventSink>, Topic) {
    (open_sink(&topic.get_sink_url()).unwrap(), topic)
}

#[test]
fn conforms_without_faults() {
    for rule in SINK_RULES.iter().filter(|rule| !rule.name().starts_with("outage")) {
        rule.check(async || open_topic_sink(Topic::create().await));
    }
}

#[test]
fn conforms_in_an_outage() {
    let rule = SINK_RULES.iter().find(|rule| rule.name().starts_with("outage")).unwrap();
    rule.check(async || open_topic_sink(Topic::create_on_mock("events")));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn kill_and_outage_lose_and_reorder_nothing() {
    check_kill_and_outage(Topic::create_on_mock("events")).await;
}

#[tokio::test]
async fn key_partitions_as_in_the_java_client() {
    // From the test of `Utils.murmur2` in Kafka's Java client.
    let hashes =
        [("21", -973932308), ("foobar", -790332482), ("a-little-bit-long-string", -985981536), ("abc", 479470107)];
    let (sink, mut topic) = open_topic_sink(Topic::create().await);
    for (key, _) in hashes {
        send_event(&*sink, &Envelope::builder("a", &1).key(key).build().unwrap()).await.unwrap();
    }
    let messages = topic.list_messages().await;
    for (key, hash) in hashes {
        let message = messages.iter().find(|message| message.headers["key"] == key).unwrap();
        assert_eq!(message.headers["partition"], ((hash & i32::MAX) % PARTITION_COUNT).to_string());
        assert_eq!(message.headers["content-type"], "application/json");
    }
}

#[tokio::test]
async fn debezium_layout_routes_by_aggregate() {
    let mut topic = Topic::create().await;
    let sink = open_sink(&format!("kafka://{}?layout=debezium", topic.servers)).unwrap();
    let build_event = |kind: &str| Envelope::builder_raw("a", "{ }").aggregate(kind, "7").build().unwrap();
    let event = build_event(topic.name.trim_prefix("outbox.event."));
    let events = [Envelope::new("a", &1).unwrap(), build_event("no topic"), event.clone()];
    let results = sink.send(&events).await.unwrap();
    assert!(matches!(results[..], [Err(SinkError::Refused(_)), Err(SinkError::Refused(_)), Ok(())]), "{results:?}");
    let Message { headers, body } = topic.list_messages().await.remove(0);
    assert_eq!((&*headers["key"], &*headers["id"], &*body), ("7", &*event.event_id().to_string(), &b"{ }"[..]));
}

#[tokio::test]
async fn broker_errors_are_retried_or_classified() {
    use RDKafkaRespErr::*;
    let (sink, mut topic) = open_topic_sink(Topic::create_on_mock("events"));
    let event = Envelope::builder("a", &1).key("k").build().unwrap();
    let send_with_errors = async |errors: &[RDKafkaRespErr]| {
        topic.get_mock().request_errors(RDKafkaApiKey::Produce, errors);
        sink.send(std::slice::from_ref(&event)).await
    };
    let transient_errors = [RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS, RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION];
    assert!(matches!(send_with_errors(&transient_errors).await.unwrap()[..], [Ok(())]));
    assert!(matches!(send_with_errors(&[RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE]).await, Err(SinkError::Refused(_))));
    // This one is fatal to the producer.
    let results = send_with_errors(&[RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED]).await.unwrap();
    assert!(matches!(results[..], [Err(SinkError::Unavailable(_))]), "{results:?}");
    assert!(matches!(send_with_errors(&[]).await.unwrap()[..], [Ok(())]));
    assert_eq!(topic.list_messages().await.len(), 2);

    topic.get_mock().topic_error("missing", RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART).unwrap();
    let result = send_event(&*open_sink(&format!("kafka://{}?topic=missing", topic.servers)).unwrap(), &event).await;
    assert!(matches!(result, Err(SinkError::Refused(_))), "{result:?}");
}

#[tokio::test]
async fn failed_delivery_is_reported_for_its_own_event() {
    let topic = Topic::create_on_mock("events");
    topic.get_mock().topic_error("denied", RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED).unwrap();
    let sink = open_sink(&format!("kafka://{}?topic={{type}}", topic.servers)).unwrap();
    let events = ["events", "denied", "events"].map(|event_type| Envelope::new(event_type, &1).unwrap());
    std::assert_matches!(sink.send(&events).await.unwrap()[..], [Ok(()), Err(SinkError::Failed(_)), Ok(())]);
}

/// The mock has no TLS, so this covers only the bootstrap connection, through a gateway.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs openssl; run `cargo xtask test`"]
async fn tls_verifies_the_certificate() {
    let (directory, mock) = (tempfile::tempdir().unwrap(), MockCluster::new(1).unwrap());
    let certificates = Certificates::create(directory.path());
    let gateway = Gateway::start(mock.bootstrap_servers(), Some(&certificates)).await;
    let url = format!("kafka+tls://{}?topic=events", gateway.address);
    assert_contains(&describe_outage(open_sink(&url).unwrap().send(&[]).await), &["certificate verify failed"]);
    open_sink(&format!("{url}&{}", certificates.format_query())).unwrap().send(&[]).await.unwrap();
}
