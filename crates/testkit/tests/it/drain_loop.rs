//! `DrainLoop` on the memory store.

use sendoff_core::{
    Envelope, Error, OutboxRepository,
    repositories::{DrainLoop, SendError},
};
use sendoff_memory::MemoryStore;
use std::{
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::{sync::oneshot, task::JoinHandle, time::timeout};

const MILLISECOND: Duration = Duration::from_millis(1);
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct BrokerState {
    /// How many further events it accepts before an outage starts; `None` for any number.
    remaining_capacity: Option<usize>,
    accepted: Vec<u64>,
    error_count: usize,
}

#[derive(Clone, Default)]
struct Broker(Arc<Mutex<BrokerState>>);

impl Broker {
    async fn send(&self, event: &Envelope) -> Result<(), SendError> {
        match event.event_type() {
            "hanging" => std::future::pending().await,
            "invalid" => return Err(SendError::permanent("the event is invalid")),
            _ => tokio::task::yield_now().await,
        }
        let mut state = self.0.lock().unwrap();
        if state.remaining_capacity == Some(0) || event.event_type() == "poison" {
            state.error_count += 1;
            return Err("connection reset".into());
        }
        state.remaining_capacity = state.remaining_capacity.map(|capacity| capacity - 1);
        state.accepted.push(event.decode()?);
        Ok(())
    }

    fn set_capacity(&self, capacity: Option<usize>) {
        self.0.lock().unwrap().remaining_capacity = capacity;
    }

    fn list_accepted(&self) -> Vec<u64> {
        let mut accepted = self.0.lock().unwrap().accepted.clone();
        accepted.sort();
        accepted
    }

    fn get_error_count(&self) -> usize {
        self.0.lock().unwrap().error_count
    }

    async fn wait_for_more_errors(&self, count: usize) {
        let expected = self.get_error_count() + count;
        wait_until(async || self.get_error_count() >= expected).await;
    }
}

struct RunningLoop {
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<Result<(), Error>>,
}

impl RunningLoop {
    async fn stop(self) {
        drop(self.shutdown);
        timeout(TIMEOUT, self.task).await.unwrap().unwrap().unwrap();
    }
}

#[derive(Default)]
struct Fixture {
    store: MemoryStore,
    broker: Broker,
}

impl Fixture {
    fn spawn_loop(&self, settings: DrainLoop) -> RunningLoop {
        let (store, broker) = (self.store.clone(), self.broker.clone());
        let (shutdown, signal) = oneshot::channel();
        let send = async move |event| broker.send(&event).await;
        RunningLoop { shutdown, task: tokio::spawn(async move { settings.run(&store, send, signal).await }) }
    }

    async fn add_events(&self, event_type: &str, numbers: std::ops::Range<u64>) {
        self.store
            .add_events(numbers.map(|number| Envelope::new(event_type, &number).unwrap()).collect())
            .await
            .unwrap();
    }

    /// Waits for these pending, published and failed counts.
    async fn wait_for_counts(&self, expected: [u64; 3]) {
        let get_counts =
            async || self.store.get_stats().await.map(|stats| [stats.pending, stats.published, stats.failed]);
        wait_until(async || get_counts().await.unwrap() == expected).await;
    }
}

async fn wait_until(condition: impl AsyncFn() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(MILLISECOND).await;
        }
    };
    timeout(TIMEOUT, poll).await.expect("the condition did not become true");
}

fn create_fast_settings() -> DrainLoop {
    let (min_backoff, max_backoff) = (MILLISECOND, 2 * MILLISECOND);
    DrainLoop { poll_interval: MILLISECOND, min_backoff, max_backoff, max_attempts: 3, ..DrainLoop::default() }
}

#[tokio::test]
async fn broker_outage_fails_no_entry_even_if_the_broker_briefly_recovers() {
    for count in [1, 200] {
        let fixture = Fixture::default();
        fixture.add_events("valid", 0..count).await;
        fixture.broker.set_capacity(Some(0));
        let running = fixture.spawn_loop(create_fast_settings());
        fixture.broker.wait_for_more_errors(10 * count as usize).await;
        fixture.broker.set_capacity(Some(count as usize / 200));
        fixture.broker.wait_for_more_errors(10 * count as usize).await;
        let stats = fixture.store.get_stats().await.unwrap();
        assert_eq!((stats.failed, stats.mean_retries), (0, 0.0));

        fixture.broker.set_capacity(None);
        fixture.wait_for_counts([0, count, 0]).await;
        running.stop().await;
        assert_eq!(fixture.broker.list_accepted(), Vec::from_iter(0..count));
    }
}

#[tokio::test]
async fn entry_that_alone_keeps_failing_ends_as_failed() {
    let fixture = Fixture::default();
    fixture.add_events("poison", 0..1).await;
    fixture.add_events("valid", 1..3).await;
    let running = fixture.spawn_loop(create_fast_settings());
    fixture.wait_for_counts([0, 2, 1]).await;
    running.stop().await;
    let entry = fixture.store.get_entry(1).await.unwrap().unwrap();
    assert_eq!((entry.retry_count, entry.last_error.as_deref()), (2, Some("connection reset")));
}

#[tokio::test]
async fn failing_entries_beyond_one_batch_do_not_block_later_ones() {
    let fixture = Fixture::default();
    fixture.add_events("poison", 0..35).await;
    fixture.add_events("valid", 35..40).await;
    let running = fixture.spawn_loop(DrainLoop { batch_size: 10, ..create_fast_settings() });
    wait_until(async || fixture.broker.list_accepted() == [35, 36, 37, 38, 39]).await;
    // Further successes show that the broker is available, so every failing entry is eventually counted.
    wait_until(async || {
        fixture.add_events("valid", 0..1).await;
        fixture.store.get_stats().await.unwrap().failed == 35
    })
    .await;
    running.stop().await;
}

#[tokio::test]
async fn backoff_delays_retries_but_neither_new_entries_nor_shutdown() {
    let fixture = Fixture::default();
    fixture.add_events("poison", 0..1).await;
    let running = fixture.spawn_loop(DrainLoop {
        min_backoff: Duration::MAX,
        max_backoff: Duration::MAX,
        ..create_fast_settings()
    });
    fixture.broker.wait_for_more_errors(1).await;
    fixture.add_events("valid", 1..2).await;
    fixture.wait_for_counts([1, 1, 0]).await;
    running.stop().await;
    assert!(fixture.broker.get_error_count() <= 3);
}

#[tokio::test]
async fn permanent_error_fails_an_entry_at_once_and_a_hanging_send_times_out() {
    let fixture = Fixture::default();
    fixture.add_events("invalid", 0..1).await;
    let running = fixture.spawn_loop(DrainLoop { send_timeout: 20 * MILLISECOND, ..create_fast_settings() });
    fixture.wait_for_counts([0, 0, 1]).await;
    fixture.add_events("hanging", 1..2).await;
    fixture.add_events("valid", 2..3).await;
    fixture.wait_for_counts([0, 1, 2]).await;
    running.stop().await;
    assert!(fixture.store.get_entry(2).await.unwrap().unwrap().last_error.unwrap().contains("send_timeout"));
}

#[tokio::test]
async fn store_outage_after_a_send_does_not_repeat_it() {
    let Fixture { store, broker } = Fixture::default();
    store.add_event(Envelope::new("valid", &7).unwrap()).await.unwrap();
    let send = async |event| {
        store.set_available(false);
        broker.send(&event).await
    };
    // The loop polls this future again only after its first attempt to mark the entry has failed.
    let restore_store = async {
        wait_until(async || broker.list_accepted() == [7]).await;
        store.set_available(true);
        wait_until(async || store.get_stats().await.unwrap().published == 1).await;
    };
    create_fast_settings().run(&store, send, restore_store).await.unwrap();
    assert_eq!(broker.list_accepted(), [7]);
}

#[tokio::test]
async fn concurrent_loops_send_each_entry_once() {
    let fixture = Fixture::default();
    fixture.add_events("valid", 0..300).await;
    let loops = [(); 3].map(|()| fixture.spawn_loop(DrainLoop { batch_size: 7, ..create_fast_settings() }));
    fixture.wait_for_counts([0, 300, 0]).await;
    for running in loops {
        running.stop().await;
    }
    assert_eq!(fixture.broker.list_accepted(), Vec::from_iter(0..300));
}

#[tokio::test]
async fn zero_setting_is_refused_by_name() {
    let settings = DrainLoop { batch_size: 0, ..DrainLoop::default() };
    let error = settings.run(&MemoryStore::new(), async |_| Ok(()), async {}).await.unwrap_err();
    assert_eq!(error.to_string(), "`DrainLoop::batch_size` must be greater than zero");
}
