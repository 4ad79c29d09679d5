//! Old and new code side by side, and subscribers that appear.

use crate::support::*;
use sendoff::Payload;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Number<const VERSION: u32>(usize);

impl<const VERSION: u32> Payload for Number<VERSION> {
    const EVENT_TYPE: &str = "number";
    const SCHEMA_VERSION: u32 = VERSION;
}

/// Runs `old` alone until it has passed `events` and pruned what it may, then `new` beside it.
async fn roll_out(db: &Db, old: Subscriber, new: Subscriber, events: Vec<Envelope>, got: &Probe) -> Result<()> {
    let (sendoff, count, old_id) = (db.open_migrated().await?, events.len(), old.id().to_owned());
    let new = db.open().await?.worker().subscribe(new.retry(fast_retries(1)));
    new.clone().run_until_idle().await?;
    let _old = sendoff.worker().subscribe(old.retry(fast_retries(1))).retention(zero_retention()).start().await?;
    publish(&sendoff, events).await?;
    let passed = async || Ok(sendoff.checkpoints().get_position(&old_id).await? == Some(count as u64));
    wait_until("the old process has passed them", passed).await?;
    sendoff.admin().maintain(&zero_retention()).await?;
    assert!(list_deliveries(&sendoff).await?.iter().all(|row| row.attempts == 0));

    let _new = new.start().await?;
    assert_once_in_order(&got.wait_for(count).await?, count);
    assert_eq!(list_dead_letters(&sendoff).await?, []);
    Ok(())
}

on!(every store => old_process_keeps_events_for_a_subscriber_that_it_lacks);
async fn old_process_keeps_events_for_a_subscriber_that_it_lacks(db: &Db) -> Result<()> {
    let (old, new) = (Probe::default(), Probe::default());
    roll_out(db, old.subscriber("other"), new.main(), build_numbered_events("plain", 0..200), &new).await
}

on!(every store => old_process_keeps_events_of_a_type_that_it_lacks);
async fn old_process_keeps_events_of_a_type_that_it_lacks(db: &Db) -> Result<()> {
    let probe = Probe::default();
    let events = [
        build_numbered_events("known", 0..50),
        build_numbered_events("added", 50..150),
        build_numbered_events("known", 150..200),
    ]
    .concat();
    let old = probe.main_with(async |event| if event.event_type() == "known" { Ok(()) } else { Err("what?".into()) });
    roll_out(db, old.types(["known"]), probe.main().types(["known", "added"]), events, &probe).await
}

on!(every store => old_process_keeps_payloads_of_a_newer_version);
async fn old_process_keeps_payloads_of_a_newer_version(db: &Db) -> Result<()> {
    let probe = Probe::default();
    let events = (0..200).map(|n| Envelope::of(&Number::<2>(n)).key((n % 97).to_string()).build().unwrap());
    let old = Subscriber::typed("main", Start::Beginning, async |_: Number<1>, _| Ok(()));
    let note = probe.record_successes(async |_| Ok(()));
    let new = Subscriber::typed("main", Start::Beginning, move |_: Number<2>, event| note(event));
    roll_out(db, old, new, events.collect(), &probe).await
}

// On SQLite, registering waits for the open transaction.
on!(memory, postgres => subscribers_registered_during_a_publish_both_get_it);
async fn subscribers_registered_during_a_publish_both_get_it(db: &Db) -> Result<()> {
    let (sendoff, all, recent) = (db.open_migrated().await?, Probe::default(), Probe::default());
    let run_worker = async || {
        let worker = db.open().await?.worker().subscribe(all.subscriber("all"));
        anyhow::Ok(worker.subscribe(recent.subscriber_from("recent", Start::Now)).run_until_idle().await?)
    };
    let mut open = sendoff.begin().await?;
    sendoff.publish_on_commit(&mut open, build_keyed_event("k", "open")).await?;
    publish(&sendoff, [build_keyed_event("k", "earlier")]).await?;
    run_worker().await?;
    open.commit().await?;
    run_worker().await?;
    publish(&sendoff, [build_keyed_event("k", "later")]).await?;
    run_worker().await?;
    assert_eq!(all.labels(), ["earlier", "open", "later"]);
    assert_eq!(recent.labels(), ["open", "later"]);
    Ok(())
}

/// The subscriber `main` of a program that knows `VERSION`. `calls` records every call of its handler.
fn build_versioned_subscriber<const VERSION: u32>(calls: &Probe) -> Subscriber {
    let handler = calls.record_calls(|event| Ok(event.parse_payload::<Number<VERSION>>().map(drop)?));
    Subscriber::new("main", Start::Beginning, handler)
}

on!(every store => too_new_event_moves_only_its_own_lane);
async fn too_new_event_moves_only_its_own_lane(db: &Db) -> Result<()> {
    let (sendoff, old_calls, new_calls) = (db.open_migrated().await?, <[Probe; 2]>::default(), Probe::default());
    let mut workers = Vec::new();
    for calls in &old_calls {
        workers.push(db.open().await?.worker().subscribe(build_versioned_subscriber::<1>(calls)).start().await?);
    }
    wait_until_balanced(&sendoff, 2).await?;
    let initial_lanes = get_main_consumer(&sendoff).await?.lanes;
    let list_moved_lanes = async || {
        let lanes = get_main_consumer(&sendoff).await?.lanes.into_iter().zip(&initial_lanes);
        anyhow::Ok(Vec::from_iter(lanes.filter(|(lane, initial)| lane.token != initial.token)))
    };

    publish(&sendoff, [Envelope::of(&Number::<2>(7)).key("k").build()?]).await?;
    wait_until("both workers have tried the event", async || Ok(old_calls.iter().all(|calls| calls.count() > 0)))
        .await?;
    wait_until("the lane is back with its first owner", async || {
        let moved_lanes = list_moved_lanes().await?;
        assert_eq!(moved_lanes.len(), 1, "other lanes changed their tokens");
        Ok(moved_lanes.iter().all(|(lane, initial)| lane.owner == initial.owner))
    })
    .await?;
    let tokens = get_lane_tokens(&sendoff).await?;
    let count_calls = || old_calls.iter().map(Probe::count).sum::<usize>();
    let earlier_count = count_calls();
    wait_until("the event is tried twice more", async || Ok(count_calls() >= earlier_count + 2)).await?;
    assert_eq!(get_lane_tokens(&sendoff).await?, tokens, "the lane is still moving");
    assert_eq!(describe_deliveries(&sendoff).await?, ["7 retrying 0"]);

    let _upgraded = db.open().await?.worker().subscribe(build_versioned_subscriber::<2>(&new_calls)).start().await?;
    assert_eq!(new_calls.wait_for(1).await?, ["7"]);
    wait_until("the row is deleted", async || Ok(list_deliveries(&sendoff).await?.is_empty())).await
}

on!(every store => running_handlers_finish_when_another_replica_adds_a_type);
async fn running_handlers_finish_when_another_replica_adds_a_type(db: &Db) -> Result<()> {
    let (sendoff, gate, [old, all]) = (db.open_migrated().await?, Gate::default(), <[Probe; 2]>::default());
    let handler_gate = gate.clone();
    let handler = all.record_successes(move |event| {
        let gate = handler_gate.clone();
        async move { if get_label(&event) == "99" { gate.pass().await } else { Ok(()) } }
    });
    let old_subscriber = old.main_with(handler).types(["known"]).timeout(HOUR);
    let _old_worker = sendoff.worker().subscribe(old_subscriber).grace(HOUR).start().await?;
    publish(&sendoff, build_numbered_events("known", 0..100)).await?;
    gate.wait_for_arrival().await?;
    old.wait_for(99).await?;

    let new_worker = db.open().await?.worker().subscribe(all.main().types(["known", "added"])).start().await?;
    wait_until("the old worker has seen the new type", async || {
        Ok(get_main_consumer(&sendoff).await?.workers.iter().any(|worker| worker.outdated))
    })
    .await?;
    publish(&sendoff, build_numbered_events("added", 100..200)).await?;
    gate.open();
    new_worker.idle().await;
    assert_eq!((old.count(), gate.arrival_count()), (100, 1), "the running handler was cancelled");
    assert_once_in_order(&all.labels(), 200);
    Ok(())
}

on!(every store => events_of_an_added_type_are_kept_by_a_replica_that_has_not_seen_the_change);
async fn events_of_an_added_type_are_kept_by_a_replica_that_has_not_seen_the_change(db: &Db) -> Result<()> {
    let (sendoff, [old, new]) = (db.open_migrated().await?, <[Probe; 2]>::default());
    let old_worker = sendoff.worker().subscribe(old.main().types(["known"])).start().await?;
    wait_until_balanced(&sendoff, 1).await?;
    let new_worker = db.open().await?.worker().subscribe(new.main().types(["known", "added"]));
    new_worker.clone().start().await?.stop().await;
    // The old worker's own handle publishes, so it can read these before its next look at the stored types.
    publish(&sendoff, build_numbered_events("added", 0..200)).await?;
    publish(&sendoff, [build_typed_event("known", "last")]).await?;
    old.wait_for(1).await?;
    old_worker.stop().await;

    new_worker.run_until_idle().await?;
    let added_events = new.events().into_iter().filter(|event| event.event_type() == "added").collect::<Vec<_>>();
    assert_once_in_order(&get_labels(&added_events), 200);
    assert!(old.events().iter().all(|event| event.event_type() == "known"));
    Ok(())
}
