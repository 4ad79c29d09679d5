use crate::{
    pending_batch::{FailedDelivery, PendingBatch},
    producer::{ConnectionMonitor, Producer},
    settings::{Layout, Settings},
};
use rdkafka::{
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::{Header, OwnedHeaders},
    producer::{BaseRecord, Producer as _},
};
use sendoff_core::{Envelope, Error, EventSink, SendResult, SinkError, async_trait};
use sendoff_sink_common::cloudevents::Binding;
use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

const METADATA_TIMEOUT: Duration = Duration::from_secs(5);
const TYPICAL_HEADER_COUNT: usize = 12;

/// Produces to the topic that a template gives. An event is sent when all in-sync replicas have acknowledged it.
pub struct KafkaSink {
    settings: Settings,
    monitor: ConnectionMonitor,
    producer: Mutex<Producer>,
}

impl KafkaSink {
    /// Takes `kafka[+tls]://[USER:PASSWORD@]HOST[:PORT][,…]?topic=TEMPLATE`. It does not wait for a connection.
    pub fn new(url: &str) -> Result<Self, Error> {
        let (settings, monitor) = (Settings::parse(url)?, ConnectionMonitor::default());
        let producer = Mutex::new(monitor.create_producer(&settings.config)?);
        Ok(Self { settings, monitor, producer })
    }

    /// An idempotent producer that has lost its sequence numbers fails every later message, so it is replaced.
    fn get_producer(&self) -> Result<Producer, SinkError> {
        let mut producer = self.producer.lock().unwrap_or_else(PoisonError::into_inner);
        if producer.client().fatal_error().is_some() {
            let replacement = self.monitor.create_producer(&self.settings.config);
            *producer = replacement.map_err(|error| SinkError::Unavailable(error.into()))?;
        }
        Ok(producer.clone())
    }

    async fn check_connection(&self, producer: Producer) -> SendResult {
        let fetch = move || producer.client().fetch_metadata(None, METADATA_TIMEOUT).map(drop);
        let outcome = tokio::task::spawn_blocking(fetch).await.map_err(|error| SinkError::Unavailable(error.into()))?;
        outcome.map_err(|error| self.monitor.report_outage(&error))
    }

    fn enqueue_event(&self, producer: &Producer, event: &Envelope, batch: Arc<PendingBatch>) -> SendResult {
        let topic = self.settings.topic.render(event)?;
        // `insert` consumes the list, so the closure takes it and puts it back.
        let mut headers = Some(OwnedHeaders::new_with_capacity(TYPICAL_HEADER_COUNT));
        let mut add_header = |key: &str, value: &str| {
            headers = headers.take().map(|headers| headers.insert(Header { key, value: Some(value) }));
        };
        let mut key = event.key();
        if self.settings.layout == Layout::Debezium {
            add_header("id", &event.event_id().to_string());
            key = event.aggregate_id().or(key);
        }
        Binding::KAFKA.visit_headers(event, add_header);
        let record = BaseRecord { key, headers, ..BaseRecord::with_opaque_to(&topic, batch).payload(event.payload()) };
        producer.send(record).map_err(|(error, _)| self.classify_error(&error, &topic))
    }

    fn classify_error(&self, error: &KafkaError, topic: &str) -> SinkError {
        let describe = || format!("topic {topic:?}: {error}").into();
        match error.rdkafka_error_code() {
            Some(Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::InvalidTopic) => {
                SinkError::Refused(describe())
            }
            _ if is_content_error(error) => SinkError::Refused(describe()),
            Some(Code::TopicAuthorizationFailed | Code::UnknownPartition) => SinkError::Failed(describe()),
            _ => self.monitor.report_outage(error),
        }
    }
}

#[async_trait]
impl EventSink for KafkaSink {
    fn name(&self) -> String {
        self.settings.name.clone()
    }

    async fn send(&self, events: &[Envelope]) -> Result<Vec<SendResult>, SinkError> {
        let producer = self.get_producer()?;
        if events.is_empty() {
            return self.check_connection(producer).await.map(|()| Vec::new());
        }
        let (batch, failures) = PendingBatch::new();
        let mut results =
            Vec::from_iter(events.iter().map(|event| self.enqueue_event(&producer, event, batch.clone())));
        drop(batch);
        for FailedDelivery { event_id, topic, error } in
            failures.await.map_err(|error| SinkError::Unavailable(error.into()))?
        {
            // A broker rejects a whole record batch, so only sending each event alone shows which is at fault.
            let Some(event_id) = event_id.filter(|_| !is_content_error(&error)) else {
                return Err(self.classify_error(&error, &topic));
            };
            for (_, result) in events.iter().zip(&mut results).filter(|(event, _)| event.event_id() == event_id) {
                *result = Err(self.classify_error(&error, &topic));
            }
        }
        Ok(results)
    }
}

fn is_content_error(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge | Code::InvalidRecord | Code::InvalidMessage)
    )
}
