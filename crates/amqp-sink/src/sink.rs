use crate::settings::Settings;
use lapin::{
    BasicProperties, Channel, Connection, ErrorKind, PublisherConfirm,
    options::{BasicPublishOptions, ConfirmSelectOptions},
    protocol::{AMQPErrorKind, AMQPSoftError},
    types::{AMQPValue, FieldTable, ShortString},
};
use sendoff_core::{Envelope, Error, EventSink, SendResult, SinkError, async_trait};
use sendoff_sink_common::cloudevents::{Binding, CONTENT_TYPE};
use std::{
    collections::HashSet,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};
use tokio::time::timeout;

const BATCH_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_DENIED_KEY_COUNT: usize = 100_000;
const PERSISTENT: u8 = 2;
/// An upper bound on what a header frame holds besides the headers' names and values.
const FRAME_OVERHEAD_BYTES: usize = 512;

/// Publishes persistent, mandatory messages to an exchange. An event is sent when the broker has routed and confirmed it.
pub struct AmqpSink {
    settings: Settings,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
    /// A batch has a channel to itself, and returns it only with every message confirmed. lapin attaches a returned
    /// message to the channel's next confirm, which could otherwise be another batch's.
    idle_channels: Mutex<Vec<Channel>>,
    /// Each closes its channel, and so fails its whole batch. Their events are sent alone, until one succeeds.
    denied_routing_keys: Mutex<HashSet<String>>,
}

impl AmqpSink {
    /// Takes `amqp[s]://[USER:PASSWORD@]HOST[:PORT][/VHOST][?exchange=NAME&routing_key=TEMPLATE]`. It does not connect.
    pub fn new(url: &str) -> Result<Self, Error> {
        Ok(Self {
            settings: Settings::parse(url)?,
            connection: Default::default(),
            idle_channels: Mutex::default(),
            denied_routing_keys: Mutex::default(),
        })
    }

    async fn get_connection(&self) -> Result<Arc<Connection>, SinkError> {
        let mut slot = self.connection.lock().await;
        slot.take_if(|connection| !connection.status().connected());
        match &*slot {
            Some(connection) if connection.status().blocked() => {
                Err(SinkError::Unavailable("the broker blocks publishers, as it does in a memory or disk alarm".into()))
            }
            Some(connection) => Ok(connection.clone()),
            None => Ok(slot.insert(Arc::new(self.settings.connect().await.map_err(SinkError::Unavailable)?)).clone()),
        }
    }

    async fn take_channel(&self, connection: &Connection) -> lapin::Result<Channel> {
        let idle_channel = self.idle_channels.lock().unwrap_or_else(PoisonError::into_inner).pop();
        if let Some(channel) = idle_channel.filter(|channel| channel.status().connected()) {
            return Ok(channel);
        }
        let channel = connection.create_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        Ok(channel)
    }

    async fn publish_batch(&self, connection: &Connection, events: &[Envelope]) -> lapin::Result<Vec<SendResult>> {
        let channel = self.take_channel(connection).await?;
        let frame_bytes = connection.configuration().frame_max() as usize;
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let mut confirms = Vec::with_capacity(events.len());
        for event in events {
            let confirm = match self.build_message(event, frame_bytes) {
                Ok((routing_key, properties)) => {
                    let (exchange, body) = (self.settings.exchange.clone(), event.payload().as_bytes());
                    match channel.basic_publish(exchange, routing_key, options, body, properties).await {
                        Ok(confirm) => Ok(confirm),
                        // The pending confirms have the broker's reason for closing the channel.
                        Err(error) => return collect_results(events, confirms).await.and(Err(error)),
                    }
                }
                Err(error) => Err(error),
            };
            confirms.push(confirm);
        }
        let results = collect_results(events, confirms).await?;
        self.idle_channels.lock().unwrap_or_else(PoisonError::into_inner).push(channel);
        Ok(results)
    }

    /// The events before the first whose routing key was denied, or that one alone.
    fn select_batch<'a>(&self, events: &'a [Envelope]) -> &'a [Envelope] {
        let denied_keys = self.denied_routing_keys.lock().unwrap_or_else(PoisonError::into_inner);
        let is_denied = |event| self.settings.routing_key.render(event).is_ok_and(|key| denied_keys.contains(&key));
        let denied_index = if denied_keys.is_empty() { None } else { events.iter().position(is_denied) };
        denied_index.map_or(events, |index| &events[..index.max(1)])
    }

    fn record_permission(&self, event: &Envelope, is_denied: bool) {
        let Ok(key) = self.settings.routing_key.render(event) else { return };
        let mut denied_keys = self.denied_routing_keys.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_denied {
            denied_keys.remove(&key);
        } else if denied_keys.len() < MAX_DENIED_KEY_COUNT {
            denied_keys.insert(key);
        }
    }

    fn build_message(&self, event: &Envelope, frame_bytes: usize) -> Result<(ShortString, BasicProperties), SinkError> {
        let routing_key = self.settings.routing_key.render(event)?.into();
        let (mut headers, mut byte_count) = (FieldTable::default(), FRAME_OVERHEAD_BYTES);
        for (name, value) in Binding::AMQP.encode_headers(event) {
            byte_count += name.len() + value.len();
            headers.insert(name.into(), AMQPValue::LongString(value.into()));
        }
        // The broker would close the connection, which would look like an outage.
        if byte_count > frame_bytes {
            let problem = format!("its headers take {byte_count} bytes, and the broker's `frame_max` is {frame_bytes}");
            return Err(SinkError::Refused(problem.into()));
        }
        let properties = BasicProperties::default()
            .with_message_id(event.event_id().to_string().into())
            .with_content_type(CONTENT_TYPE.into())
            .with_delivery_mode(PERSISTENT)
            .with_headers(headers);
        Ok((routing_key, properties))
    }
}

#[async_trait]
impl EventSink for AmqpSink {
    fn name(&self) -> String {
        self.settings.name.clone()
    }

    async fn send(&self, events: &[Envelope]) -> Result<Vec<SendResult>, SinkError> {
        let connection = self.get_connection().await?;
        if events.is_empty() {
            // A round trip, since the connection may have been lost unnoticed.
            self.idle_channels.lock().unwrap_or_else(PoisonError::into_inner).clear();
        }
        let batch = self.select_batch(events);
        // Heartbeats close a dead connection. A blocked one is kept, because the broker would not notice a close.
        let outcome = timeout(BATCH_TIMEOUT, self.publish_batch(&connection, batch)).await;
        let outcome =
            outcome.map_err(|_| SinkError::Unavailable(format!("no confirm within {BATCH_TIMEOUT:?}").into()))?;
        let results = outcome.map_err(classify_error);
        let [event] = batch else { return results };
        self.record_permission(event, matches!(results, Err(SinkError::Failed(_))));
        // An error for the whole call would also apply to the events that were left out.
        results.or_else(|error| Ok(vec![Err(error)]))
    }
}

/// After an error no confirm is trusted, because the return that belongs to one may not have been seen.
async fn collect_results(
    events: &[Envelope],
    confirms: Vec<Result<PublisherConfirm, SinkError>>,
) -> lapin::Result<Vec<SendResult>> {
    let (mut results, mut returned_ids) = (Vec::with_capacity(confirms.len()), HashSet::new());
    for confirm in confirms {
        results.push(match confirm {
            Ok(confirm) => {
                let confirmation = confirm.await?;
                let is_ack = confirmation.is_ack();
                let returned = confirmation.take_message();
                returned_ids.extend(returned.and_then(|it| it.properties.message_id().clone()).map(String::from));
                is_ack.ok_or_else(|| SinkError::Failed("the broker sent a nack, as it does for a full queue".into()))
            }
            Err(error) => Err(error),
        });
    }
    for (event, result) in events.iter().zip(&mut results).filter(|_| !returned_ids.is_empty()) {
        if returned_ids.contains(&event.event_id().to_string()) {
            *result = Err(SinkError::Refused("the broker returned it as unroutable; bind a queue to its key".into()));
        }
    }
    Ok(results)
}

/// These errors close the channel, so they do not show which event of a batch caused them.
fn classify_error(error: lapin::Error) -> SinkError {
    let ErrorKind::ProtocolError(cause) = error.kind() else { return SinkError::Unavailable(error.into()) };
    match cause.kind() {
        // A message above the broker's `max_message_size`.
        AMQPErrorKind::Soft(AMQPSoftError::PRECONDITIONFAILED) => SinkError::Refused(error.into()),
        // No permission for one routing key.
        AMQPErrorKind::Soft(AMQPSoftError::ACCESSREFUSED)
            if cause.get_message().as_str().contains("access to topic") =>
        {
            SinkError::Failed(error.into())
        }
        _ => SinkError::Unavailable(error.into()),
    }
}
