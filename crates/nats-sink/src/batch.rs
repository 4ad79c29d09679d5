//! Publishes one batch, and collects what the server says of each event.

use crate::{
    ack_inbox::{AckInbox, Reply},
    denials::Denials,
};
use async_nats::{
    Client, HeaderMap, HeaderName,
    client::PublishErrorKind,
    header::NATS_MESSAGE_ID,
    jetstream::{self, ErrorCode},
};
use sendoff_core::{Envelope, SendResult, SinkError};
use sendoff_sink_common::{Template, cloudevents::Binding};
use std::{pin::pin, time::Duration};
use tokio::time::{sleep, timeout};

pub(crate) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) enum Outcome {
    Known(SendResult),
    /// No stream is listening on the subject.
    NoResponders,
    /// It was published, and has had no reply.
    Unanswered,
}

impl Outcome {
    pub fn is_unanswered(&self) -> bool {
        matches!(self, Self::Unanswered)
    }
}

pub(crate) struct Batch<'a> {
    pub client: &'a Client,
    pub denials: &'a Denials,
    pub subject: &'a Template,
    pub events: &'a [Envelope],
}

impl Batch<'_> {
    /// An outcome for each event. An error is always [`SinkError::Unavailable`].
    pub async fn publish_events(&self, inbox: &mut AckInbox) -> Result<Vec<Outcome>, SinkError> {
        inbox.start_batch(self.events.len());
        let mut outcomes = Vec::with_capacity(self.events.len());
        for (index, event) in self.events.iter().enumerate() {
            outcomes.push(match self.publish_event(event, inbox.build_reply_subject(index)).await {
                Ok(()) => Outcome::Unanswered,
                Err(error @ SinkError::Unavailable(_)) => return Err(error),
                Err(error) => Outcome::Known(Err(error)),
            });
        }
        Ok(outcomes)
    }

    async fn publish_event(&self, event: &Envelope, reply_subject: String) -> SendResult {
        let (subject, payload) = (self.render_permitted_subject(event)?, event.payload().to_owned().into());
        let publish = self.client.publish_with_reply_and_headers(subject, reply_subject, build_headers(event), payload);
        let report_timeout =
            |_| SinkError::Unavailable(format!("the server has read nothing for {RESPONSE_TIMEOUT:?}").into());
        timeout(RESPONSE_TIMEOUT, publish).await.map_err(report_timeout)?.map_err(|error| match error.kind() {
            PublishErrorKind::MaxPayloadExceeded => SinkError::Refused(error.into()),
            _ => SinkError::Unavailable(error.into()),
        })
    }

    fn render_permitted_subject(&self, event: &Envelope) -> Result<String, SinkError> {
        let subject = self.subject.render(event)?;
        if self.denials.has_subject(&subject) {
            return Err(SinkError::Failed(format!("the user has no permission to publish to {subject:?}").into()));
        }
        Ok(subject)
    }

    /// Returns when no outcome is [`Outcome::Unanswered`], after a whole `interval` with no reply, or if the connection closes.
    pub async fn collect_replies(
        &self,
        inbox: &mut AckInbox,
        outcomes: &mut [Outcome],
        interval: Duration,
    ) -> Result<(), SinkError> {
        let (mut denials, mut timer) = (self.denials.watch_changes(), pin!(sleep(interval)));
        let (mut first_unanswered, mut has_new_reply) = (0, false);
        while let Some(offset) = outcomes[first_unanswered..].iter().position(Outcome::is_unanswered) {
            first_unanswered += offset;
            tokio::select! {
                biased;
                reply = inbox.receive_reply() => {
                    let Some((index, reply)) = reply else { break };
                    if !matches!(outcomes[index], Outcome::Known(_)) {
                        (outcomes[index], has_new_reply) = (convert_reply(reply), true);
                    }
                }
                Ok(()) = denials.changed() => self.apply_denials(outcomes)?,
                () = &mut timer => {
                    if !std::mem::take(&mut has_new_reply) {
                        break;
                    }
                    timer.set(sleep(interval));
                }
            }
        }
        Ok(())
    }

    fn apply_denials(&self, outcomes: &mut [Outcome]) -> Result<(), SinkError> {
        if let Some(inbox) = self.denials.get_inbox() {
            let problem = format!("the user may not subscribe to {inbox:?} for acknowledgements; see `inbox_prefix`");
            return Err(SinkError::Unavailable(problem.into()));
        }
        for (event, outcome) in self.events.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_unanswered()) {
            if let Err(denial) = self.render_permitted_subject(event) {
                *outcome = Outcome::Known(Err(denial));
            }
        }
        Ok(())
    }
}

fn build_headers(event: &Envelope) -> HeaderMap {
    let mut headers = HeaderMap::new();
    Binding::NATS.visit_headers(event, |name, value| headers.insert(HeaderName::from_static(name), value));
    headers.insert(NATS_MESSAGE_ID, event.event_id().to_string());
    headers
}

fn convert_reply(reply: Reply) -> Outcome {
    match reply {
        Reply::Stored => Outcome::Known(Ok(())),
        Reply::NotReplicated => {
            Outcome::Known(Err(SinkError::Failed("the stream knows the event's id, but has not stored it".into())))
        }
        Reply::Rejected(error) => Outcome::Known(Err(classify_rejection(error))),
        Reply::NoResponders => Outcome::NoResponders,
    }
}

fn classify_rejection(error: jetstream::Error) -> SinkError {
    match error.error_code() {
        ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM | ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM => {
            SinkError::Refused(error.into())
        }
        // Such as a full stream, or a full subject in it.
        _ => SinkError::Failed(error.into()),
    }
}
