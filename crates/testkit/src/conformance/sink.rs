use super::{
    bus::build_edge_case_events,
    rule::{block_on, named_rules},
};
use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, join_all},
};
use sendoff_core::{Envelope, EventSink, SendResult, SinkError, SubscriberId, async_trait};
use std::time::Duration;
use tokio::time::{sleep, timeout};

const RULE_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Within every broker's default limit.
const MAX_PAYLOAD_BYTES: usize = 512 * 1024;

/// The server that a sink under test sends to, as seen by a client of its own.
#[async_trait(?Send)]
pub trait SinkDestination {
    /// Every event that it has acknowledged so far, with any duplicates.
    async fn list_events(&mut self) -> Vec<Envelope>;

    /// An event that it refuses, such as one that is too large.
    fn build_refused_event(&self) -> Envelope;

    /// Makes it unreachable, on open connections too.
    async fn interrupt(&mut self);

    /// Ends the interruption.
    async fn restore(&mut self);
}

/// Expands to one `#[test]` for each rule of [`EventSink`].
///
/// The argument is an async function that returns an `Arc` of a sink, and its new, empty [`SinkDestination`]. An
/// attribute before it, such as `#[ignore = "needs a server"]`, goes on every test. Each test brings its own Tokio
/// runtime.
#[macro_export]
macro_rules! sink_conformance {
    (#[$attribute:meta] $factory:expr) => {
        $crate::with_sink_rules!($crate::rule_tests, (SinkRule [#[$attribute]] $factory));
    };
    ($factory:expr) => {
        $crate::with_sink_rules!($crate::rule_tests, (SinkRule [] $factory));
    };
}

/// Hands `$callback` the name of every rule.
#[doc(hidden)]
#[macro_export]
macro_rules! with_sink_rules {
    ($callback:path, $arguments:tt) => {
        $callback! {
            @rules $arguments
            sink {
                name_is_stable_and_empty_batch_sends_nothing
                envelopes_arrive_unchanged
                concurrent_batches_lose_nothing
                refused_event_fails_alone
                outage_refuses_nothing_and_ends
            }
        }
    };
}

macro_rules! define_rules {
    (@rules () sink { $($rule:ident)* }) => {
        /// Every rule that [`sink_conformance!`](crate::sink_conformance) makes a test of.
        pub static SINK_RULES: &[SinkRule] =
            &[$(SinkRule { name: stringify!($rule), run: |sink, destination| $rule(sink, destination).boxed_local() },)*];
    };
}

with_sink_rules!(define_rules, ());

/// One requirement that every sink must meet.
pub struct SinkRule {
    name: &'static str,
    run: for<'a> fn(&'a dyn EventSink, &'a mut dyn SinkDestination) -> LocalBoxFuture<'a, ()>,
}

named_rules!(SinkRule in SINK_RULES);

impl SinkRule {
    /// Runs the rule on a sink from `factory`, in a runtime of its own.
    ///
    /// # Panics
    ///
    /// If the sink breaks the rule, or takes more than three minutes.
    pub fn check<D: SinkDestination>(&self, factory: impl AsyncFnOnce() -> (std::sync::Arc<dyn EventSink>, D)) {
        block_on(async {
            let (sink, mut destination) = factory().await;
            let outcome = timeout(RULE_TIMEOUT, (self.run)(&*sink, &mut destination)).await;
            assert!(outcome.is_ok(), "{}: no result within {RULE_TIMEOUT:?}", self.name);
        });
    }
}

async fn name_is_stable_and_empty_batch_sends_nothing(sink: &dyn EventSink, destination: &mut dyn SinkDestination) {
    let name = sink.name();
    SubscriberId::new(&name).expect("the name fits in a subscriber id");
    assert!(sink.send(&[]).await.unwrap().is_empty());
    assert_eq!(destination.list_events().await, []);
    assert_eq!(sink.name(), name);
}

async fn envelopes_arrive_unchanged(sink: &dyn EventSink, destination: &mut dyn SinkDestination) {
    let mut events = build_edge_case_events();
    events.retain(|event| event.size() <= MAX_PAYLOAD_BYTES);
    let large = Envelope::builder("a", &"x".repeat(MAX_PAYLOAD_BYTES));
    let special_text = " \"%41\\ é😀\r\nce-id: 1\t";
    events.push(large.source(special_text).key(special_text).tenant_id(special_text).build().unwrap());
    send_all(sink, &events).await.into_iter().for_each(Result::unwrap);
    assert_has_exactly(destination, events).await;
}

async fn concurrent_batches_lose_nothing(sink: &dyn EventSink, destination: &mut dyn SinkDestination) {
    let events = build_events(400);
    let results = join_all(events.chunks(100).map(|events| send_all(sink, events))).await;
    results.into_iter().flatten().for_each(Result::unwrap);
    assert_has_exactly(destination, events).await;
}

async fn refused_event_fails_alone(sink: &dyn EventSink, destination: &mut dyn SinkDestination) {
    let mut events = build_events(40);
    events.insert(20, destination.build_refused_event());
    let mut results = send_all(sink, &events).await;
    let refusal = results.remove(20);
    assert!(matches!(refusal, Err(SinkError::Refused(_))), "{refusal:?}");
    results.into_iter().for_each(Result::unwrap);
    events.remove(20);
    assert_has_exactly(destination, events).await;
}

async fn outage_refuses_nothing_and_ends(sink: &dyn EventSink, destination: &mut dyn SinkDestination) {
    let events = build_events(2);
    send_all(sink, &events[..1]).await.remove(0).unwrap();
    destination.interrupt().await;
    let (check, results) = tokio::join!(sink.send(&[]), send_all(sink, &events[1..]));
    assert!(matches!(check, Err(SinkError::Unavailable(_))), "an empty batch gave {check:?}");
    assert!(matches!(results[..], [Err(SinkError::Unavailable(_))]), "{results:?}");
    destination.restore().await;
    while let Err(error) = send_all(sink, &events[1..]).await.remove(0) {
        assert!(!matches!(error, SinkError::Refused(_)), "{error:?}");
        sleep(POLL_INTERVAL).await;
    }
    assert_has_exactly(destination, events).await;
}

fn build_events(count: usize) -> Vec<Envelope> {
    (0..count).map(|index| Envelope::builder("order.created", &index).key(index.to_string()).build().unwrap()).collect()
}

/// Sends as a relay does, and returns each event's first result of its own. Ends at an error for a whole batch.
async fn send_all(sink: &dyn EventSink, events: &[Envelope]) -> Vec<SendResult> {
    let (mut results, mut max_batch) = (Vec::new(), sink.get_batching().max_batch);
    while let Some(batch) = events[results.len()..].chunks(max_batch).next() {
        match sink.send(batch).await {
            Ok(sent) => {
                assert!((1..=batch.len()).contains(&sent.len()), "{} results for {} events", sent.len(), batch.len());
                results.extend(sent);
            }
            Err(SinkError::Refused(_)) if batch.len() > 1 => max_batch = 1,
            Err(error @ SinkError::Refused(_)) => results.push(Err(error)),
            Err(error) => {
                results.push(Err(error));
                break;
            }
        }
    }
    results
}

/// Duplicates are allowed.
async fn assert_has_exactly(destination: &mut dyn SinkDestination, mut expected: Vec<Envelope>) {
    let mut received = destination.list_events().await;
    received.sort_by_key(Envelope::event_id);
    received.dedup();
    expected.sort_by_key(Envelope::event_id);
    assert_eq!(received, expected);
}
