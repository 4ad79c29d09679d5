//! The relay to each sink, against that sink's client alone.

use super::*;
use crate::{
    comparison::Target::AtLeast,
    ours::{Scenario, Sender, SinkKind},
};

pub fn list_workloads() -> Vec<Workload> {
    let cases = [
        ("sink-kafka", SinkKind::Kafka, "Kafka's mock cluster", 400_000),
        ("sink-nats", SinkKind::Nats, "NATS JetStream", 100_000),
        ("sink-amqp", SinkKind::Amqp, "RabbitMQ", 30_000),
        ("sink-webhook", SinkKind::Webhook, "a webhook", 50_000),
    ];
    let create_workload = |(name, sink, destination, event_count)| {
        let job = Job { keys: Some(10_000), ..drain(event_count) };
        Workload::new(name, Store::Postgres)
            .group(Group::Sinks)
            .ours("client", job.clone(), Setup::of(Scenario::Sink(sink, Sender::Client)))
            .ours(SENDOFF, job, Setup::of(Scenario::Sink(sink, Sender::Relay)))
            .row(&format!("Relay from PostgreSQL to {destination}, against its pipelined client"), SENDOFF, EVENTS)
            .against(Against::Entrant("client"))
            .target(AtLeast(0.7))
            .ours("one-key", Job { keys: Some(1), ..drain(2_000) }, Setup::of(Scenario::Sink(sink, Sender::Relay)))
            .row("The same with one key", "one-key", EVENTS)
    };
    cases.map(create_workload).into()
}
