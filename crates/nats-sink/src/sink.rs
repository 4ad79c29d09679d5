use crate::{
    ack_inbox::AckInbox,
    batch::{Batch, Outcome, RESPONSE_TIMEOUT},
    denials::Denials,
    settings::Settings,
    stream_lookup::{LOOKUP_SUBJECT, StreamLookup, find_stream},
    unanswered_subjects::UnansweredSubjects,
};
use async_nats::{
    Client,
    connection::State,
    jetstream::{Context, context::ContextBuilder},
};
use futures_util::future::join_all;
use sendoff_core::{Envelope, Error, EventSink, SendResult, SinkError, async_trait};
use sendoff_sink_common::build_sink_name;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::Mutex;

/// A connection that was denied a subject is replaced at this age, in case the permission has been given since.
const MAX_DENIAL_AGE: Duration = Duration::from_secs(60);
/// After this, a subject for which a lookup shows no stream is taken to have none.
const MAX_UNEXPLAINED_OUTAGE: Duration = Duration::from_secs(3600);
/// If a subject has a subscriber and no stream, nothing replies. Once that is known, a batch waits only this long for it.
const LOOKUP_DELAY: Duration = Duration::from_secs(1);

/// Publishes to JetStream, on the subject that a template gives. An event is sent when its stream acknowledges it.
pub struct NatsSink {
    settings: Settings,
    connection: Mutex<Option<Arc<Connection>>>,
    unanswered_subjects: UnansweredSubjects,
}

struct Connection {
    client: Client,
    context: Context,
    /// Reused, because a cluster passes each new subscription to every server.
    idle_inboxes: Mutex<Vec<AckInbox>>,
    denials: Denials,
    connected_at: Instant,
}

impl Connection {
    fn is_usable(&self) -> bool {
        self.client.connection_state() == State::Connected
            && (self.denials.is_empty() || self.connected_at.elapsed() < MAX_DENIAL_AGE)
    }

    async fn take_inbox(&self) -> Result<AckInbox, SinkError> {
        if let Some(inbox) = self.idle_inboxes.lock().await.pop() {
            return Ok(inbox);
        }
        AckInbox::subscribe(&self.client).await.map_err(|error| SinkError::Unavailable(error.into()))
    }

    /// Concurrently, so that the lookups share one timeout.
    async fn find_streams<'a>(&self, subjects: HashSet<&'a str>) -> HashMap<&'a str, StreamLookup> {
        let find = async |subject| (subject, find_stream(&self.context, &self.denials, subject).await);
        join_all(subjects.into_iter().map(find)).await.into_iter().collect()
    }
}

impl NatsSink {
    /// Takes `nats[+tls]://[USER:PASSWORD@|TOKEN@]HOST[:PORT][,…][?subject=TEMPLATE]`. It does not connect.
    pub fn new(url: &str) -> Result<Self, Error> {
        Ok(Self {
            settings: Settings::parse(url)?,
            connection: Mutex::default(),
            unanswered_subjects: UnansweredSubjects::default(),
        })
    }

    async fn get_connection(&self) -> Result<Arc<Connection>, SinkError> {
        let mut slot = self.connection.lock().await;
        slot.take_if(|connection| !connection.is_usable());
        if let Some(connection) = &*slot {
            return Ok(connection.clone());
        }
        let denials = Denials::default();
        let client = self.settings.connect(denials.clone()).await.map_err(SinkError::Unavailable)?;
        let context = ContextBuilder::new().timeout(RESPONSE_TIMEOUT).build(client.clone());
        let connection =
            Connection { client, context, idle_inboxes: Mutex::default(), denials, connected_at: Instant::now() };
        Ok(slot.insert(Arc::new(connection)).clone())
    }

    async fn send_batch(&self, connection: &Connection, events: &[Envelope]) -> Result<Vec<SendResult>, SinkError> {
        let Connection { client, denials, .. } = connection;
        if events.is_empty() {
            client.flush().await.map_err(|error| SinkError::Unavailable(error.into()))?;
        }
        let mut inbox = connection.take_inbox().await?;
        let batch = Batch { client, denials, subject: &self.settings.subject, events };
        let mut outcomes = batch.publish_events(&mut inbox).await?;
        batch.collect_replies(&mut inbox, &mut outcomes, LOOKUP_DELAY).await?;

        let mut unresolved_subjects = HashMap::new();
        for (index, _) in outcomes.iter().enumerate().filter(|(_, outcome)| !matches!(outcome, Outcome::Known(_))) {
            unresolved_subjects.insert(index, batch.subject.render(&events[index])?);
        }
        let lookups = connection.find_streams(unresolved_subjects.values().map(String::as_str).collect()).await;
        // The replies that arrived during the lookups.
        batch.collect_replies(&mut inbox, &mut outcomes, Duration::ZERO).await?;
        for (&index, subject) in &unresolved_subjects {
            let is_reply_expected = match lookups[&**subject] {
                StreamLookup::Found(_) => true,
                StreamLookup::Failed(_) => false,
                _ => !self.unanswered_subjects.has_timed_out_recently(subject),
            };
            if !is_reply_expected && outcomes[index].is_unanswered() {
                outcomes[index] = Outcome::NoResponders;
            }
        }
        batch.collect_replies(&mut inbox, &mut outcomes, RESPONSE_TIMEOUT).await?;
        connection.idle_inboxes.lock().await.push(inbox);

        let sent = events.iter().zip(&outcomes).filter(|(_, outcome)| matches!(outcome, Outcome::Known(Ok(()))));
        self.unanswered_subjects.record_acks(sent.flat_map(|(event, _)| batch.subject.render(event)));
        let convert_outcome = |(index, outcome)| match outcome {
            Outcome::Known(result) => result,
            outcome => {
                let subject = &*unresolved_subjects[&index];
                Err(self.diagnose_subject(subject, &lookups[subject], &outcome))
            }
        };
        Ok(outcomes.into_iter().enumerate().map(convert_outcome).collect())
    }

    /// Why no stream acknowledged an event on `subject`.
    fn diagnose_subject(&self, subject: &str, lookup: &StreamLookup, outcome: &Outcome) -> SinkError {
        let problem = match lookup {
            StreamLookup::Failed(problem) => return SinkError::Unavailable(problem.as_str().into()),
            // The server responds, so other subjects may work.
            StreamLookup::Found(stream) if outcome.is_unanswered() => {
                let problem = format!("the stream {stream:?} sent no acknowledgement for {subject:?}");
                return SinkError::Failed(problem.into());
            }
            // It may be electing a leader.
            StreamLookup::Found(stream) => {
                return SinkError::Unavailable(format!("the stream {stream:?} does not respond").into());
            }
            StreamLookup::NotFound => format!("no JetStream stream has the subject {subject:?}"),
            StreamLookup::Disabled => format!("no stream acknowledged {subject:?}, and the account has no JetStream"),
            StreamLookup::Denied => {
                format!("no stream acknowledged {subject:?}, and the user may not ask {LOOKUP_SUBJECT} why")
            }
        };
        let duration = self.unanswered_subjects.record_failure(subject, outcome.is_unanswered());
        let may_be_outage = duration < MAX_UNEXPLAINED_OUTAGE || matches!(lookup, StreamLookup::Disabled);
        if may_be_outage { SinkError::Failed(problem.into()) } else { SinkError::Refused(problem.into()) }
    }
}

#[async_trait]
impl EventSink for NatsSink {
    /// Each account has its own subjects, so a hash of the login keeps relays to two of them from sharing their events.
    fn name(&self) -> String {
        let address = format!("nats://{}/{}", self.settings.url.servers.join(","), self.settings.subject);
        build_sink_name(&address, &self.settings.describe_login())
    }

    async fn send(&self, events: &[Envelope]) -> Result<Vec<SendResult>, SinkError> {
        let results = self.send_batch(&*self.get_connection().await?, events).await;
        let is_unavailable = |result: &SendResult| matches!(result, Err(SinkError::Unavailable(_)));
        if results.as_ref().ok().is_none_or(|results| results.iter().any(is_unavailable)) {
            // The connection may be dead without having closed.
            *self.connection.lock().await = None;
        }
        results
    }
}
