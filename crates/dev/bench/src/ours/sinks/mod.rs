//! From the outbox to each sink, and the same messages from the sink's client alone. Every run has a new server.

mod amqp;
mod kafka;
mod nats;
mod webhook;

use super::{Sender, SinkKind, contender::Ours, per_second};
use anyhow::{Result, ensure};
use sendoff::{Envelope, Start, Subscriber, ports::EventSink};
use sendoff_bench_harness::{Figures, Job, figures};
use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

/// A server, and a client of it.
trait Destination: Sized {
    /// Built beforehand, so that encoding the envelope is not timed.
    type Message;
    /// How many messages the client may have unacknowledged.
    const WINDOW: usize = 10_000;
    /// How long a client that has connected may need before it can send.
    const STARTUP_TIME: Duration = Duration::ZERO;

    async fn start() -> Result<Self>;
    fn open_sink(&self) -> Result<Arc<dyn EventSink>>;
    fn build_message(&self, event: &Envelope) -> Result<Self::Message>;
    /// Sends `message`, and returns the wait for its acknowledgement.
    async fn send_message(&self, message: Self::Message) -> Result<impl Future<Output = Result<()>>>;
    async fn count_messages(&self) -> Result<u64>;
}

pub async fn measure_rate(ours: &Ours, job: &Job, sink: SinkKind, sender: Sender) -> Result<Figures> {
    match sink {
        SinkKind::Amqp => measure_destination::<amqp::Queue>(ours, job, sender).await,
        SinkKind::Kafka => measure_destination::<kafka::Topic>(ours, job, sender).await,
        SinkKind::Nats => measure_destination::<nats::Stream>(ours, job, sender).await,
        SinkKind::Webhook => measure_destination::<webhook::Endpoint>(ours, job, sender).await,
    }
}

async fn measure_destination<D: Destination>(ours: &Ours, job: &Job, sender: Sender) -> Result<Figures> {
    let destination = D::start().await?;
    let rate = match sender {
        Sender::Client => measure_client(&destination, ours.events(0..job.events)?).await?,
        Sender::Relay => measure_relay(&destination, ours, job).await?,
    };
    let message_count = destination.count_messages().await?;
    ensure!(message_count == job.events, "{} events became {message_count} messages", job.events);
    Ok(figures([("events_per_s", rate)]))
}

async fn measure_client<D: Destination>(destination: &D, events: Vec<Envelope>) -> Result<f64> {
    let messages = events.iter().map(|event| destination.build_message(event)).collect::<Result<Vec<_>>>()?;
    tokio::time::sleep(D::STARTUP_TIME).await;
    let (start, mut acks) = (Instant::now(), VecDeque::new());
    for message in messages {
        acks.push_back(destination.send_message(message).await?);
        if acks.len() >= D::WINDOW
            && let Some(ack) = acks.pop_front()
        {
            ack.await?;
        }
    }
    for ack in acks {
        ack.await?;
    }
    Ok(per_second(events.len() as u64, start, Instant::now()))
}

/// Until the store records every event as sent.
async fn measure_relay<D: Destination>(destination: &D, ours: &Ours, job: &Job) -> Result<f64> {
    let sink = destination.open_sink()?;
    // The client is connected before its run too.
    sink.send(&[]).await?;
    tokio::time::sleep(D::STARTUP_TIME).await;
    let start = Instant::now();
    let worker = ours.sendoff.worker().subscribe(Subscriber::relay("relay", Start::Beginning, sink)).start().await?;
    // Polling the checkpoints instead would add up to half a second, until the last periodic commit.
    worker.idle().await;
    let end = Instant::now();
    ensure!(ours.processed().await? == job.events, "the store does not record every event as sent");
    worker.stop().await;
    Ok(per_second(job.events, start, end))
}
