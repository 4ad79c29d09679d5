use super::Destination;
use anyhow::{Result, ensure};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, Queue as QueueState,
    options::{BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use sendoff::{
    Envelope,
    cloudevents::{Binding, CONTENT_TYPE},
    ports::EventSink,
};
use sendoff_bench_harness::Event;
use sendoff_test_support::RabbitMq;
use std::sync::Arc;

/// A durable classic queue, named after the event type, on the default exchange.
pub struct Queue {
    channel: Channel,
    _connection: Connection,
    server: RabbitMq,
}

impl Queue {
    async fn declare_queue(&self) -> lapin::Result<QueueState> {
        self.channel.queue_declare(Event::TYPE.into(), QueueDeclareOptions::durable(), FieldTable::default()).await
    }
}

impl Destination for Queue {
    type Message = (Envelope, BasicProperties);

    async fn start() -> Result<Self> {
        let server = RabbitMq::start();
        let connection = Connection::connect(&server.url(), Default::default()).await?;
        let queue = Self { channel: connection.create_channel().await?, _connection: connection, server };
        queue.channel.confirm_select(Default::default()).await?;
        queue.declare_queue().await?;
        Ok(queue)
    }

    fn open_sink(&self) -> Result<Arc<dyn EventSink>> {
        Ok(sendoff::open_sink(&format!("{}?exchange=", self.server.url()))?)
    }

    fn build_message(&self, event: &Envelope) -> Result<Self::Message> {
        let mut headers = FieldTable::default();
        for (name, value) in Binding::AMQP.encode_headers(event) {
            headers.insert(name.into(), AMQPValue::LongString(value.as_bytes().into()));
        }
        let properties = BasicProperties::default().with_headers(headers).with_delivery_mode(2);
        let properties = properties.with_content_type(CONTENT_TYPE.into());
        Ok((event.clone(), properties.with_message_id(event.event_id().to_string().into())))
    }

    async fn send_message(&self, (event, properties): Self::Message) -> Result<impl Future<Output = Result<()>>> {
        let (options, body) = (BasicPublishOptions { mandatory: true, immediate: false }, event.payload().as_bytes());
        let confirm = self.channel.basic_publish("".into(), Event::TYPE.into(), options, body, properties).await?;
        Ok(async {
            ensure!(confirm.await? == Confirmation::Ack(None), "the broker did not take a message");
            Ok(())
        })
    }

    async fn count_messages(&self) -> Result<u64> {
        Ok(self.declare_queue().await?.message_count().into())
    }
}
