use super::Destination;
use anyhow::Result;
use async_nats::{
    header::NATS_MESSAGE_ID,
    jetstream::{self, message::PublishMessage, stream},
};
use sendoff::{Envelope, cloudevents::Binding, ports::EventSink};
use sendoff_bench_harness::Event;
use sendoff_test_support::Nats;
use std::sync::Arc;

pub struct Stream {
    context: jetstream::Context,
    server: Nats,
}

impl Destination for Stream {
    type Message = PublishMessage;
    /// The client's own limit.
    const WINDOW: usize = 5_000;

    async fn start() -> Result<Self> {
        let server = Nats::start();
        let context = jetstream::new(async_nats::connect(server.get_address()).await?);
        let config = stream::Config { name: "events".into(), subjects: vec![Event::TYPE.into()], ..Default::default() };
        context.create_stream(config).await?;
        Ok(Self { context, server })
    }

    fn open_sink(&self) -> Result<Arc<dyn EventSink>> {
        Ok(sendoff::open_sink(&format!("nats://{}", self.server.get_address()))?)
    }

    fn build_message(&self, event: &Envelope) -> Result<PublishMessage> {
        let message = PublishMessage::build().payload(event.payload().to_owned().into());
        let message = message.header(NATS_MESSAGE_ID, event.event_id().to_string());
        let headers = Binding::NATS.encode_headers(event).into_iter();
        Ok(headers.fold(message, |message, (name, value)| message.header(name, &*value)))
    }

    async fn send_message(&self, message: PublishMessage) -> Result<impl Future<Output = Result<()>>> {
        let ack = self.context.send_publish(Event::TYPE, message).await?;
        Ok(async { Ok(ack.await.map(drop)?) })
    }

    async fn count_messages(&self) -> Result<u64> {
        Ok(self.context.get_stream("events").await?.cached_info().state.messages)
    }
}
