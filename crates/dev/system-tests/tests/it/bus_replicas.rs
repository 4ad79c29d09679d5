//! The order between the replicas of a bus subscriber. Dropping a `RunningWorker` is a crash.

use crate::support::*;
use sendoff::RunningWorker;
use std::{collections::HashSet, sync::Mutex};

const EVENTS_PER_STEP: usize = 600;

pub fn keep_first_occurrences(labels: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut seen = HashSet::new();
    labels.into_iter().filter(|label| seen.insert(label.clone())).collect()
}

pub async fn wait_for_distinct(probe: &Probe, count: usize) -> Result<()> {
    wait_until("the events are handled", async || Ok(keep_first_occurrences(probe.labels()).len() >= count)).await
}

/// Starts a replica whose handler fails its first attempt at every fiftieth event.
async fn start_replica(bus: &Bus, probe: &Probe) -> Result<RunningWorker> {
    let attempted = Mutex::new(HashSet::new());
    let handler = probe.record_successes(move |event| {
        let number: usize = get_label(&event).parse().unwrap();
        let fails = number.is_multiple_of(50) && attempted.lock().unwrap().insert(number);
        async move {
            sleep(Duration::from_millis(1)).await;
            if fails { Err("not yet".into()) } else { Ok(()) }
        }
    });
    let main = BusSubscriber::new("main", handler).concurrency(4).retry(fast_retries(10));
    Ok(bus.open().await?.worker().listen(main).start().await?)
}

on!(every bus => keys_stay_in_order_while_replicas_join_stop_and_crash);
async fn keys_stay_in_order_while_replicas_join_stop_and_crash(bus: &Bus) -> Result<()> {
    let (sendoff, probe) = (bus.open().await?, Probe::default());
    let mut replicas = vec![start_replica(bus, &probe).await?];
    for step in 0..4 {
        let first_number = step * EVENTS_PER_STEP;
        replicas.push(start_replica(bus, &probe).await?);
        // In small batches, so that every waiting replica is woken while others hold earlier events of the same keys.
        for start in (first_number..first_number + EVENTS_PER_STEP).step_by(20) {
            publish(&sendoff, build_numbered_events("plain", start..start + 20)).await?;
        }
        wait_for_distinct(&probe, first_number + EVENTS_PER_STEP / 4).await?;
        let departing = std::mem::take(&mut replicas);
        replicas.push(start_replica(bus, &probe).await?);
        for replica in departing {
            if step % 2 == 0 { replica.stop().await } else { drop(replica) }
        }
    }
    replicas[0].idle().await;
    assert_once_in_order(&keep_first_occurrences(probe.labels()), 4 * EVENTS_PER_STEP);
    Ok(())
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn keys_stay_in_order_while_partitions_change_replicas() {
    let bus = Bus::Redis(RedisStream::start("partitions=4&reclaim_after=1s"));
    run_scenario(keys_stay_in_order_while_replicas_join_stop_and_crash(&bus));
}

on!(every bus => unordered_replicas_handle_one_key_at_the_same_time);
async fn unordered_replicas_handle_one_key_at_the_same_time(bus: &Bus) -> Result<()> {
    let (sendoff, gate, probe) = (bus.open().await?, Gate::default(), Probe::default());
    let handler_gate = gate.clone();
    let blocked = BusSubscriber::new("main", move |_| handler_gate.clone().pass()).order(Order::Unordered);
    let _blocked = sendoff.worker().listen(blocked.timeout(HOUR)).start().await?;
    publish(&sendoff, [build_keyed_event("k", "first")]).await?;
    gate.wait_for_arrival().await?;
    let _other = sendoff.worker().listen(probe.bus_subscriber("main").order(Order::Unordered)).start().await?;
    // Either replica can get each of them.
    wait_until("the other replica handles the key", async || {
        publish(&sendoff, [build_keyed_event("k", "later")]).await?;
        Ok(probe.count() > 0)
    })
    .await
}
