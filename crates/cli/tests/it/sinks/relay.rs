//! What the relay does with each outcome of a sink.

use crate::support::{Db, assert_contains};
use anyhow::Result;
use sendoff::{
    Envelope, FailureFilter, FailureState, RetryPolicy, Routing, Sendoff, Start, Subscriber,
    ports::{EventSink, Limit, SendResult, SinkError, async_trait},
};
use sendoff_test_harness::wait_until;
use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

type Script = dyn Fn(&Envelope) -> SendResult + Send + Sync;

/// Records the payloads of the events for which its script returns `Ok`.
struct ScriptedSink {
    script: Box<Script>,
    payloads: Mutex<Vec<String>>,
}

impl ScriptedSink {
    fn new(script: impl Fn(&Envelope) -> SendResult + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { script: Box::new(script), payloads: Mutex::default() })
    }

    fn list_payloads(&self) -> Vec<String> {
        self.payloads.lock().unwrap().clone()
    }
}

#[async_trait]
impl EventSink for ScriptedSink {
    fn name(&self) -> String {
        "scripted".to_owned()
    }

    async fn send(&self, events: &[Envelope]) -> Result<Vec<SendResult>, SinkError> {
        assert_eq!(events.iter().map(Envelope::key).collect::<HashSet<_>>().len(), events.len(), "a key is repeated");
        let send_event = |event: &Envelope| {
            (self.script)(event)?;
            self.payloads.lock().unwrap().push(event.decode().unwrap());
            Ok(())
        };
        Ok(events.iter().map(send_event).collect())
    }
}

/// A label such as `a1` is an event's payload, and its letter is the key and the type.
async fn publish_labels(labels: &[&str]) -> Result<Sendoff> {
    let sendoff = Db::memory().open_migrated().await?;
    let mut unit = sendoff.begin().await?;
    for label in labels {
        sendoff.publish_on_commit(&mut unit, Envelope::builder(&label[..1], label).key(&label[..1]).build()?).await?;
    }
    unit.commit().await?;
    Ok(sendoff)
}

/// One spent attempt makes a dead letter.
fn build_relay(id: &str, sink: &Arc<ScriptedSink>) -> Subscriber {
    Subscriber::relay(id, Start::Beginning, sink.clone()).retry(RetryPolicy::default().max_attempts(1))
}

async fn list_states(sendoff: &Sendoff) -> Result<Vec<FailureState>> {
    let rows =
        sendoff.store()?.list_deliveries(&FailureFilter::any_state(), Limit { count: 10, bytes: 1 << 20 }).await?;
    Ok(rows.iter().map(|row| row.state).collect())
}

#[tokio::test]
async fn refused_event_is_a_dead_letter_that_holds_only_its_key_in_its_relay() -> Result<()> {
    let sendoff = publish_labels(&["a1", "a2", "b1", "c1"]).await?;
    let strict = ScriptedSink::new(|event| (event.payload() != "\"a1\"").ok_or(SinkError::Refused("no".into())));
    let lenient = ScriptedSink::new(|_| Ok(()));
    let worker = sendoff.worker().subscribe(build_relay("strict", &strict).types(["a", "b"]));
    worker.subscribe(build_relay("lenient", &lenient).types(["a"])).run_until_idle().await?;
    assert_eq!(strict.list_payloads(), ["b1"]);
    assert_eq!(lenient.list_payloads(), ["a1", "a2"]);
    let states = list_states(&sendoff).await?;
    assert!(states.len() == 2 && states.contains(&FailureState::Dead) && states.contains(&FailureState::Held));
    Ok(())
}

#[tokio::test]
async fn failed_event_spends_no_attempt_and_delays_only_its_key() -> Result<()> {
    let sendoff = publish_labels(&["a1", "a2", "b1", "b2"]).await?;
    let is_repaired = Arc::new(AtomicBool::new(false));
    let shared = is_repaired.clone();
    let sink = ScriptedSink::new(move |event| {
        (event.payload() != "\"a1\"" || shared.load(SeqCst)).ok_or(SinkError::Failed("status 500".into()))
    });
    let worker = sendoff.worker().subscribe(build_relay("relay", &sink)).start().await?;
    wait_until("the other key", async || Ok(sink.list_payloads() == ["b1", "b2"])).await?;
    wait_until("a retry", async || Ok(list_states(&sendoff).await?.contains(&FailureState::Retrying))).await?;
    is_repaired.store(true, SeqCst);
    worker.idle().await;
    worker.stop().await;
    assert_eq!(sink.list_payloads(), ["b1", "b2", "a1", "a2"]);
    Ok(())
}

/// Fails each whole batch in which its inner sink would fail an event.
struct WholeBatchSink(Arc<ScriptedSink>);

#[async_trait]
impl EventSink for WholeBatchSink {
    fn name(&self) -> String {
        self.0.name()
    }

    async fn send(&self, events: &[Envelope]) -> Result<Vec<SendResult>, SinkError> {
        events.iter().try_for_each(&self.0.script)?;
        self.0.send(events).await
    }
}

#[tokio::test]
async fn failed_batch_is_split_so_that_other_keys_are_sent() -> Result<()> {
    let sendoff = publish_labels(&["a1", "b1"]).await?;
    let sink = ScriptedSink::new(|event| (event.payload() != "\"a1\"").ok_or(SinkError::Failed("denied".into())));
    let relay = Subscriber::relay("relay", Start::Beginning, Arc::new(WholeBatchSink(sink.clone())));
    let worker = sendoff.worker().subscribe(relay).start().await?;
    wait_until("the other key", async || Ok(sink.list_payloads() == ["b1"])).await?;
    wait_until("a retry", async || Ok(list_states(&sendoff).await? == [FailureState::Retrying])).await?;
    worker.stop().await;
    Ok(())
}

#[tokio::test]
async fn deferred_event_delays_only_its_key() -> Result<()> {
    let sendoff = publish_labels(&["a1", "b1", "b2"]).await?;
    let sink = ScriptedSink::new(|event| {
        let error = SinkError::Deferred { retry_after: Duration::from_secs(600), source: "status 500".into() };
        (event.payload() != "\"a1\"").ok_or(error)
    });
    let worker = sendoff.worker().subscribe(build_relay("relay", &sink)).start().await?;
    wait_until("the other key", async || Ok(sink.list_payloads() == ["b1", "b2"])).await?;
    worker.stop().await;
    let [row] = &sendoff.dlq().get_failed_events(&FailureFilter::any_state(), 9).await?[..] else {
        panic!("not one row")
    };
    assert_eq!((row.state, row.attempts, row.error.as_deref()), (FailureState::Retrying, 0, Some("status 500")));
    assert!(row.due_at > Some(sendoff::OffsetDateTime::now_utc() + Duration::from_secs(500)));
    Ok(())
}

#[tokio::test]
async fn throttled_sink_gets_no_call_before_retry_after() -> Result<()> {
    const RETRY_AFTER: Duration = Duration::from_millis(400);
    let sendoff = publish_labels(&["a1", "a2"]).await?;
    let call_times = Arc::new(Mutex::new(Vec::new()));
    let shared = call_times.clone();
    let sink = ScriptedSink::new(move |_| {
        let mut call_times = shared.lock().unwrap();
        call_times.push(Instant::now());
        (call_times.len() > 1).ok_or(SinkError::Throttled { retry_after: RETRY_AFTER, source: "status 429".into() })
    });
    sendoff.worker().subscribe(build_relay("relay", &sink)).run_until_idle().await?;
    assert_eq!(sink.list_payloads(), ["a1", "a2"]);
    let call_times = call_times.lock().unwrap();
    assert!(call_times[1] - call_times[0] >= RETRY_AFTER);
    Ok(())
}

#[tokio::test]
async fn routing_by_subscriber_keeps_a_relays_events_in_the_outbox() -> Result<()> {
    let (db, sink) = (Db::memory(), ScriptedSink::new(|_| Ok(())));
    let worker = db.open_migrated().await?.worker().subscribe(build_relay("relay", &sink));
    worker.clone().run_until_idle().await?;
    let publisher =
        db.builder().await?.bus(sendoff::open_bus("memory://").await?).routing(Routing::BySubscriber).build()?;
    publisher.publish_committing(publisher.begin().await?, Envelope::new("a", "a1")?).await?;
    worker.run_until_idle().await?;
    assert_eq!(sink.list_payloads(), ["a1"]);
    Ok(())
}

#[tokio::test]
async fn settings_that_break_a_guarantee_are_rejected() -> Result<()> {
    let (sendoff, relay) = (publish_labels(&[]).await?, build_relay("relay", &ScriptedSink::new(|_| Ok(()))));
    let cases = [
        (relay.clone().whole_keys(), "`whole_keys`"),
        (relay.clone().timeout(Duration::from_secs(5)), "`timeout` above 30s"),
        (relay.max_batch(1001), "limit of 1000"),
    ];
    for (relay, expected) in cases {
        assert_contains(
            &sendoff.worker().subscribe(relay).run_until_idle().await.unwrap_err().to_string(),
            &[expected],
        );
    }
    Ok(())
}
