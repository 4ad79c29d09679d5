//! Tells the bus the outcomes of its messages. Every call is safe to repeat, and is repeated until it succeeds.

use super::{
    RunningBusSubscriber,
    state::{BusSource, DeadLetter, OutcomeBatch},
    subscriber::ERROR_DELAY,
};
use crate::{engine::Pipeline, telemetry::count_dead_letters};
use sendoff_core::{BusError, Envelope, Subscription};
use std::time::Instant;
use tokio::time::sleep;

pub(super) struct OutcomeWriter<'a> {
    pub subscriber: &'a RunningBusSubscriber,
    pub pipeline: &'a Pipeline<BusSource>,
    pub subscription: &'a dyn Subscription,
}

impl OutcomeWriter<'_> {
    /// Acknowledges messages and saves states. What fails goes into the next batch.
    pub async fn write_batch(&self, batch: OutcomeBatch) {
        let (started_at, outage) = (Instant::now(), &self.subscriber.outages.acknowledge);
        for (event, error) in &batch.discarded {
            self.log_failure(event, error, "a best-effort handler failed");
        }
        let acknowledged = self.acknowledge_messages(batch.acknowledged_ids).await;
        let saved = self.save_states(batch.states.into_iter().collect()).await;
        if outage.record_result(acknowledged.and(saved)).is_some() {
            outage.record_recovery(started_at);
            self.pipeline.stored_batch_number.send_replace(batch.number);
        } else {
            sleep(ERROR_DELAY).await;
        }
    }

    async fn acknowledge_messages(&self, ids: Vec<String>) -> Result<(), BusError> {
        let result = if ids.is_empty() { Ok(()) } else { self.subscription.acknowledge(&ids).await };
        self.pipeline.with_dispatcher(|dispatcher| match result {
            Ok(()) => dispatcher.source.confirm_acknowledged(&ids),
            Err(_) => dispatcher.source.restore_acknowledged(ids),
        });
        result
    }

    async fn save_states(&self, states: Vec<(String, String)>) -> Result<(), BusError> {
        let result = if states.is_empty() { Ok(()) } else { self.subscription.save_states(&states).await };
        result.inspect_err(|_| self.pipeline.with_dispatcher(|dispatcher| dispatcher.source.restore_states(states)))
    }

    pub async fn write_dead_letter(&self, DeadLetter { message, attempts, error }: DeadLetter) {
        let (started_at, outage) = (Instant::now(), &self.subscriber.outages.dead_letter);
        let is_stored = outage.record_result(self.subscription.dead_letter(&message, attempts, &error).await).is_some();
        self.pipeline.with_dispatcher(|dispatcher| dispatcher.source.pop_dead_letter(is_stored));
        if is_stored {
            outage.record_recovery(started_at);
            count_dead_letters(&self.subscriber.context.id, 1);
            self.log_failure(&message.event, &error, "an event became a dead letter; see `sendoff dlq list --bus`");
            let context = &self.subscriber.context;
            if let Some(queue) = &context.dead_letter_queue {
                let (subscriber, event) = (context.id.clone(), message.event);
                queue.push_stored([crate::DeadLetter { subscriber, event, attempts, error, is_on_bus: true }]);
            }
        } else {
            sleep(ERROR_DELAY).await;
        }
    }

    fn log_failure(&self, event: &Envelope, error: &str, message: &str) {
        tracing::warn!(
            subscriber = %self.subscriber.context.id,
            event_type = event.event_type(),
            event_id = %event.event_id(),
            request_id = event.request_id(),
            metadata_names = ?event.metadata_names(),
            metadata = self.subscriber.logs_metadata_values.then(|| event.metadata()),
            ?error,
            "{message}",
        );
    }
}
