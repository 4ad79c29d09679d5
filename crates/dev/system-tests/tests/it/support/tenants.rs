//! Events of tenants, and a record of when their handlers run.

use super::{Arc, Db, Envelope, Result, get_label, wait_until};
use sendoff::{RunningWorker, Subscriber};
use std::{collections::HashMap, ops::Range, sync::Mutex, time::Instant};

/// This many [large](build_large_payload) events exceed a subscriber's window and its last page by at least 250.
pub const LARGE_BACKLOG_COUNT: usize = 900;
/// This many events exceed them however small they are.
pub const LONG_BACKLOG_COUNT: usize = 13_000;

/// A payload of 32 KiB whose label is `number`.
pub fn build_large_payload(number: usize) -> String {
    format!("\"{number} {}\"", "x".repeat(32 << 10))
}

/// Events of `tenant` whose labels are `numbers`, on `key_count` keys of its own. They have no key if that is 0.
pub fn build_tenant_events(tenant: &str, numbers: Range<usize>, key_count: usize) -> Vec<Envelope> {
    build_events(tenant, numbers, key_count, |number| number.to_string())
}

/// The same with large payloads.
pub fn build_large_events(tenant: &str, numbers: Range<usize>, key_count: usize) -> Vec<Envelope> {
    build_events(tenant, numbers, key_count, build_large_payload)
}

fn build_events(
    tenant: &str,
    numbers: Range<usize>,
    key_count: usize,
    build_payload: fn(usize) -> String,
) -> Vec<Envelope> {
    let build_event = |number: usize| {
        let payload = build_payload(number);
        let mut builder = Envelope::builder_raw("plain", &payload).tenant_id(tenant);
        if let Some(key_index) = number.checked_rem(key_count) {
            builder = builder.key(format!("{tenant}-{key_index}"));
        }
        builder.build().unwrap()
    };
    numbers.map(build_event).collect()
}

/// Asserts that `events` have the labels `0..count`, each once, and that those of each key are in ascending order.
#[track_caller]
pub fn assert_once_in_key_order(events: &[Envelope], count: usize) {
    let mut last_numbers = HashMap::new();
    let mut numbers = Vec::new();
    for event in events {
        let number: usize = get_label(event).parse().unwrap();
        let last_number = event.key().and_then(|key| last_numbers.insert(key, number));
        assert!(last_number < Some(number), "event {number} ran after {last_number:?} of its key");
        numbers.push(number);
    }
    numbers.sort_unstable();
    assert!(numbers.iter().copied().eq(0..count), "{} events ran, and not each of {count} once", numbers.len());
}

/// Starts a worker with a handle of its own, like that of another process.
pub async fn start_worker(db: &Db, subscriber: Subscriber) -> Result<RunningWorker> {
    Ok(db.open().await?.worker().subscribe(subscriber).start().await?)
}

/// Starts `worker_count` workers, and waits until they share the lanes.
pub async fn start_workers(db: &Db, subscriber: &Subscriber, worker_count: usize) -> Result<Vec<RunningWorker>> {
    let mut workers = Vec::new();
    for _ in 0..worker_count {
        workers.push(start_worker(db, subscriber.clone()).await?);
    }
    super::wait_until_balanced(&db.open().await?, worker_count).await?;
    Ok(workers)
}

/// The start of one event in a handler.
#[derive(Clone)]
pub struct Call {
    pub tenant: String,
    pub started_at: Instant,
    pub attempt: u32,
    /// The handlers that were running then, this one included.
    pub running_count: usize,
    /// Those of them that had an event of `tenant`.
    pub tenant_running_count: usize,
}

/// Clones share their records.
#[derive(Clone, Default)]
pub struct CallLog(Arc<Mutex<CallLogState>>);

#[derive(Default)]
struct CallLogState {
    calls: Vec<Call>,
    running_count: usize,
    tenant_running_counts: HashMap<String, usize>,
}

/// Counts a handler as running until it returns or is cancelled.
pub struct CallGuard {
    log: CallLog,
    tenants: Vec<String>,
}

impl CallLog {
    /// Records one call of a handler, which got `events`.
    pub fn record_call<'a>(&self, events: impl IntoIterator<Item = &'a Envelope>) -> CallGuard {
        let state = &mut *self.0.lock().unwrap();
        state.running_count += 1;
        let mut tenants = Vec::new();
        for event in events {
            let tenant = event.tenant_id().unwrap_or_default().to_owned();
            let tenant_running_count = state.tenant_running_counts.entry(tenant.clone()).or_default();
            if !tenants.contains(&tenant) {
                tenants.push(tenant.clone());
                *tenant_running_count += 1;
            }
            state.calls.push(Call {
                tenant,
                started_at: Instant::now(),
                attempt: sendoff::attempt().unwrap_or(1),
                running_count: state.running_count,
                tenant_running_count: *tenant_running_count,
            });
        }
        CallGuard { log: self.clone(), tenants }
    }

    /// The matching calls, in the order of their starts.
    pub fn list_calls(&self, matches: impl Fn(&Call) -> bool) -> Vec<Call> {
        self.0.lock().unwrap().calls.iter().filter(|call| matches(call)).cloned().collect()
    }

    pub fn count_calls(&self, matches: impl Fn(&Call) -> bool) -> usize {
        self.0.lock().unwrap().calls.iter().filter(|call| matches(call)).count()
    }

    /// Waits until at least `count` calls match.
    pub async fn wait_for_calls(&self, count: usize, matches: impl Fn(&Call) -> bool) -> Result<()> {
        let result = wait_until(&format!("{count} calls"), async || Ok(self.count_calls(&matches) >= count)).await;
        result.map_err(|error| error.context(format!("{} calls match", self.count_calls(&matches))))
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        let state = &mut *self.log.0.lock().unwrap();
        state.running_count -= 1;
        for tenant in &self.tenants {
            state.tenant_running_counts.entry(tenant.clone()).and_modify(|count| *count -= 1);
        }
    }
}
