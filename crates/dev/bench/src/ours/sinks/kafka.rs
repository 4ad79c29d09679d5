use super::Destination;
use anyhow::Result;
use rdkafka::{
    ClientConfig,
    message::{Header, OwnedHeaders},
    mocking::MockCluster,
    producer::{DefaultProducerContext, FutureProducer, FutureRecord, Producer},
};
use sendoff::{Envelope, cloudevents::Binding, ports::EventSink};
use std::{sync::Arc, time::Duration};

const TOPIC: &str = "events";
const PARTITION_COUNT: i32 = 6;
const TIMEOUT: Duration = Duration::from_secs(30);

/// On librdkafka's mock cluster, which runs in this process and writes nothing to disk.
pub struct Topic {
    producer: FutureProducer,
    cluster: MockCluster<'static, DefaultProducerContext>,
}

impl Destination for Topic {
    /// Leaked, so that freeing it is not timed. The header list is librdkafka's, which it allocates for each message.
    type Message = &'static (Envelope, Vec<(&'static str, String)>);
    /// librdkafka asks for its producer id on a timer of 500 ms.
    const STARTUP_TIME: Duration = Duration::from_secs(1);

    async fn start() -> Result<Self> {
        let cluster = MockCluster::new(3)?;
        cluster.create_topic(TOPIC, PARTITION_COUNT, 3)?;
        let mut config = ClientConfig::new();
        config.set("enable.idempotence", "true").set("partitioner", "murmur2_random");
        let producer: FutureProducer = config.set("bootstrap.servers", cluster.bootstrap_servers()).create()?;
        producer.client().fetch_metadata(None, TIMEOUT)?;
        Ok(Self { producer, cluster })
    }

    fn open_sink(&self) -> Result<Arc<dyn EventSink>> {
        Ok(sendoff::open_sink(&format!("kafka://{}?topic={TOPIC}", self.cluster.bootstrap_servers()))?)
    }

    fn build_message(&self, event: &Envelope) -> Result<Self::Message> {
        Ok(Box::leak(Box::new((event.clone(), Binding::KAFKA.encode_headers(event)))))
    }

    async fn send_message(&self, (event, values): Self::Message) -> Result<impl Future<Output = Result<()>>> {
        let mut headers = OwnedHeaders::new_with_capacity(values.len());
        for (key, value) in values {
            headers = headers.insert(Header { key, value: Some(value) });
        }
        let record = FutureRecord::to(TOPIC).payload(event.payload()).key(event.key().unwrap_or_default());
        let delivery = self.producer.send_result(record.headers(headers)).map_err(|(error, _)| error)?;
        Ok(async { Ok(delivery.await?.map(drop).map_err(|(error, _)| error)?) })
    }

    async fn count_messages(&self) -> Result<u64> {
        let get_end = |partition| Ok(self.producer.client().fetch_watermarks(TOPIC, partition, TIMEOUT)?.1 as u64);
        (0..PARTITION_COUNT).map(get_end).sum()
    }
}
