use super::{destination::*, gateway::Gateway};
use crate::support::assert_contains;
use futures_util::{StreamExt, future::join_all};
use lapin::{
    Channel, Connection, ConnectionProperties,
    options::{BasicConsumeOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use sendoff::{
    Envelope, Uuid,
    cloudevents::Binding,
    open_sink,
    ports::{EventSink, SinkError, async_trait},
};
use sendoff_test_support::{get_amqp_url, get_amqps_url};
use sendoff_testkit::conformance::SinkDestination;
use std::sync::Arc;

/// A durable queue on the shared server, for the routing keys `NAME.*` and `NAME.order.*`, behind a gateway.
struct Queue {
    name: String,
    gateway: Gateway,
    channel: Channel,
    _connection: Connection,
    messages: Vec<Message>,
}

impl Queue {
    async fn declare() -> Self {
        Self::declare_with(FieldTable::default()).await
    }

    async fn declare_with(arguments: FieldTable) -> Self {
        let (url, name) = (get_amqp_url(), Uuid::new_v4().to_string());
        let connection = Connection::connect(&url, ConnectionProperties::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.queue_declare(name.clone().into(), QueueDeclareOptions::durable(), arguments).await.unwrap();
        for pattern in ["*", "order.*", "commande.*"] {
            let (queue, key) = (name.clone().into(), format!("{name}.{pattern}").into());
            channel.queue_bind(queue, "amq.topic".into(), key, Default::default(), Default::default()).await.unwrap();
        }
        let gateway = Gateway::start(url.rsplit_once('@').unwrap().1.to_owned(), None).await;
        Self { name, gateway, channel, _connection: connection, messages: Vec::new() }
    }

    fn format_routing_key(&self) -> String {
        format!("routing_key={}.{{type}}", self.name)
    }
}

#[async_trait(?Send)]
impl SinkDestination for Queue {
    async fn list_events(&mut self) -> Vec<Envelope> {
        decode_messages(&Binding::AMQP, &self.list_messages().await)
    }

    fn build_refused_event(&self) -> Envelope {
        build_oversized_event()
    }

    async fn interrupt(&mut self) {
        self.gateway.set_up(false).await;
    }

    async fn restore(&mut self) {
        self.gateway.set_up(true).await;
    }
}

impl Destination for Queue {
    fn get_sink_url(&self) -> String {
        let url = get_amqp_url();
        format!("{}@{}?{}", url.rsplit_once('@').unwrap().0, self.gateway.address, self.format_routing_key())
    }

    async fn list_messages(&mut self) -> Vec<Message> {
        let Self { channel, name, .. } = &*self;
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = channel.queue_declare(name.clone().into(), passive, Default::default()).await.unwrap();
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let mut consumer =
            channel.basic_consume(name.clone().into(), "".into(), options, Default::default()).await.unwrap();
        let mut deliveries: Vec<_> = (&mut consumer).take(queue.message_count() as usize).collect().await;
        channel.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
        deliveries.extend(consumer.collect::<Vec<_>>().await);
        for delivery in deliveries.into_iter().map(Result::unwrap) {
            let properties = &delivery.properties;
            let mut message = Message { body: delivery.data, ..Message::default() };
            for (name, value) in properties.headers().as_ref().unwrap() {
                message.headers.insert(name.to_string(), value.as_long_string().unwrap().to_string());
            }
            assert_eq!(*properties.delivery_mode(), Some(2), "the message is not persistent");
            assert_eq!(*properties.content_type(), Some("application/json".into()));
            assert_eq!(*properties.message_id(), Some(message.headers["cloudEvents_id"].clone().into()));
            self.messages.push(message);
        }
        self.messages.clone()
    }
}

async fn create_sink() -> (Arc<dyn EventSink>, Queue) {
    let queue = Queue::declare().await;
    (open_sink(&queue.get_sink_url()).unwrap(), queue)
}

sendoff_testkit::sink_conformance!(
    #[ignore = "needs RabbitMQ; run `cargo xtask test`"]
    create_sink
);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ; run `cargo xtask test`"]
async fn kill_and_outage_lose_and_reorder_nothing() {
    check_kill_and_outage(Queue::declare().await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ; run `cargo xtask test`"]
async fn exactly_the_unroutable_events_are_refused() {
    let (sink, mut queue) = create_sink().await;
    let build_event = |index| Envelope::new(if index % 7 == 3 { "no.binding" } else { "order.paid" }, &index).unwrap();
    let events: Vec<_> = (0..400).map(build_event).collect();
    let results = join_all(events.chunks(100).map(|batch| sink.send(batch))).await;
    let results: Vec<_> = results.into_iter().flat_map(Result::unwrap).collect();
    assert_eq!(results.len(), events.len());
    for (event, result) in events.iter().zip(results) {
        match event.event_type() {
            "no.binding" => assert!(matches!(result, Err(SinkError::Refused(_))), "{result:?}"),
            _ => result.unwrap(),
        }
    }
    assert_eq!(queue.list_messages().await.len(), 400 - 57);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ; run `cargo xtask test`"]
async fn full_queue_and_missing_exchange_refuse_nothing() {
    let mut arguments = FieldTable::default();
    arguments.insert("x-max-length".into(), AMQPValue::LongInt(1));
    arguments.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
    let queue = Queue::declare_with(arguments).await;
    let (url, event) = (queue.get_sink_url(), Envelope::new("order.paid", &1).unwrap());
    let sink = open_sink(&url).unwrap();
    send_event(&*sink, &event).await.unwrap();
    assert!(matches!(send_event(&*sink, &event).await, Err(SinkError::Failed(_))));
    let sink = open_sink(&format!("{url}&exchange=missing")).unwrap();
    assert_contains(&describe_outage(sink.send(&vec![event; 200]).await), &["no exchange 'missing'"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ; run `cargo xtask test`"]
async fn tls_certificate_and_password_are_checked() {
    let (mut queue, tls_url) = (Queue::declare().await, get_amqps_url());
    let event = Envelope::new("order.paid", &1).unwrap();
    let send = async |url: &str| send_event(&*open_sink(url).unwrap(), &event).await;
    assert_contains(&describe_outage(send(tls_url.split_once('?').unwrap().0).await), &["certificate"]);
    let error = describe_outage(send(&queue.get_sink_url().replace('@', "hunter2@")).await);
    assert!(error.contains("REFUSED") && !error.contains("hunter2"), "{error}");
    send(&format!("{tls_url}&{}", queue.format_routing_key())).await.unwrap();
    assert_eq!(queue.list_events().await, [event]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ; run `cargo xtask test`"]
async fn denied_routing_key_fails_one_batch_and_is_then_sent_alone() {
    let (sink, _queue) = create_sink().await;
    let events = ["order.denied", "order.paid"].map(|event_type| Envelope::new(event_type, &1).unwrap());
    std::assert_matches!(sink.send(&events).await, Err(SinkError::Failed(_)));
    std::assert_matches!(send_event(&*sink, &events[0]).await, Err(SinkError::Failed(_)));
    std::assert_matches!(sink.send(&events).await.unwrap()[..], [Err(SinkError::Failed(_))]);
    let [denied, allowed] = events;
    std::assert_matches!(sink.send(&[allowed, denied]).await.unwrap()[..], [Ok(())]);
}
