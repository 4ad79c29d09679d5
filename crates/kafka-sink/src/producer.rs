//! A producer that remembers why its connections fail. A delivery report only says that the message timed out.

use crate::{pending_batch::PendingBatch, settings::report_problem};
use rdkafka::{
    ClientConfig, ClientContext,
    config::RDKafkaLogLevel,
    error::{KafkaError, RDKafkaErrorCode},
    producer::{DeliveryResult, ProducerContext, ThreadedProducer},
};
use sendoff_core::{Error, SinkError};
use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

/// librdkafka repeats an identical connection error at most every 30 s.
const MAX_CAUSE_AGE: Duration = Duration::from_secs(60);

pub(crate) type Producer = Arc<ThreadedProducer<ConnectionMonitor>>;

#[derive(Clone, Default)]
pub(crate) struct ConnectionMonitor {
    last_error: Arc<Mutex<Option<(Instant, String)>>>,
}

impl ConnectionMonitor {
    pub fn create_producer(&self, config: &ClientConfig) -> Result<Producer, Error> {
        config.create_with_context(self.clone()).map(Arc::new).map_err(|error| match error {
            // The description repeats the value, which can be a secret.
            KafkaError::ClientConfig(_, _, name, _) => {
                report_problem(&format!("sets `{name}`, but librdkafka does not know it or rejects its value"))
            }
            error => report_problem(&format!("has settings that librdkafka rejects: {error}")),
        })
    }

    pub fn report_outage(&self, error: &KafkaError) -> SinkError {
        SinkError::Unavailable(match &*self.last_error.lock().unwrap_or_else(PoisonError::into_inner) {
            Some((time, cause)) if time.elapsed() < MAX_CAUSE_AGE => format!("{error}, after: {cause}").into(),
            _ => error.to_string().into(),
        })
    }
}

impl ClientContext for ConnectionMonitor {
    /// The relay reports an outage once, where librdkafka would log every attempt to connect.
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(target: "librdkafka", facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.last_error.lock().unwrap_or_else(PoisonError::into_inner) = Some((Instant::now(), reason.to_owned()));
        }
    }
}

impl ProducerContext for ConnectionMonitor {
    type DeliveryOpaque = Arc<PendingBatch>;

    fn delivery(&self, result: &DeliveryResult<'_>, batch: Arc<PendingBatch>) {
        if let Err((error, message)) = result {
            batch.record_failure(message, error);
        }
    }
}
