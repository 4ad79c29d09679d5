//! What a failing or dead event holds back, under each [`Order`].

use crate::support::*;
use sendoff::Error;
use std::assert_matches;

async fn publish_around(sendoff: &Sendoff, failing_label: &str) -> Result<()> {
    publish(
        sendoff,
        [
            build_keyed_event("j", "j1"),
            build_keyed_event("k", failing_label),
            build_keyed_event("k", "k2"),
            build_keyed_event("j", "j2"),
            build_keyed_event("k", "k3"),
        ],
    )
    .await
}

on!(every store => resolving_releases_the_key_in_order);
async fn resolving_releases_the_key_in_order(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish_around(&sendoff, "dead").await?;
    let worker = sendoff.worker().subscribe(probe.main_failing_by_label()).start().await?;
    worker.idle().await;
    assert_eq!(probe.labels(), ["j1", "j2"]);
    sendoff.dlq().resolve(&FailureFilter::default(), "ada").await?;
    worker.idle().await;
    assert_eq!(probe.labels(), ["j1", "j2", "k2", "k3"]);
    assert_eq!(describe_deliveries(&sendoff).await?, ["dead resolved 1"]);
    Ok(())
}

on!(every store => event_without_a_key_holds_nothing_back);
async fn event_without_a_key_holds_nothing_back(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, ["dead", "later", "a", "b"].map(build_event)).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label().lanes(1)).run_due().await?;
    assert_eq!(sorted(probe.labels()), ["a", "b"]);
    Ok(())
}

on!(every store => skip_dead_waits_for_retries_but_not_for_dead_letters);
async fn skip_dead_waits_for_retries_but_not_for_dead_letters(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, ["flaky", "broken", "dead", "last"].map(|label| build_keyed_event("k", label))).await?;
    let main = probe.main_with(async |event| match &*get_label(&event) {
        "flaky" if sendoff::attempt() < Some(3) => Err("not yet".into()),
        "broken" => Err("never".into()),
        "dead" => Err(HandlerError::permanent("no")),
        _ => Ok(()),
    });
    sendoff.worker().subscribe(main.order(Order::SkipDead).retry(fast_retries(3))).run_until_idle().await?;
    assert_eq!(probe.labels(), ["flaky", "last"]);
    assert_eq!(describe_deliveries(&sendoff).await?, ["broken dead 3", "dead dead 1"]);
    assert_eq!(get_subscriber_status(&sendoff, "main").await?.held_keys, 0);

    sendoff.dlq().replay(&FailureFilter::default()).await?;
    sendoff.worker().subscribe(probe.main().order(Order::SkipDead)).run_until_idle().await?;
    assert_eq!(sorted(probe.labels().split_off(2)), ["broken", "dead"]);
    Ok(())
}

on!(every store => unordered_events_of_one_key_wait_for_nothing);
async fn unordered_events_of_one_key_wait_for_nothing(db: &Db) -> Result<()> {
    let (sendoff, probe, gate) = (db.open_migrated().await?, Probe::default(), Gate::default());
    publish(&sendoff, ["dead", "later", "a"].map(|label| build_keyed_event("k", label))).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label().order(Order::Unordered)).run_due().await?;
    assert_eq!(probe.labels(), ["a"]);

    publish(&sendoff, ["b", "c", "d"].map(|label| build_keyed_event("k", label))).await?;
    let held = gate.clone();
    let main = probe.main_with(move |_| held.clone().pass()).order(Order::Unordered);
    let _worker = sendoff.worker().subscribe(main).start().await?;
    wait_until("all three run at once", async || Ok(gate.arrival_count() == 3)).await
}

on!(every store => sequential_follows_the_log_across_keys_and_workers);
async fn sequential_follows_the_log_across_keys_and_workers(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let main = probe.main_with(async |event| {
        tokio::task::yield_now().await;
        if event.decode::<usize>()? % 70 == 0 && sendoff::attempt() == Some(1) { Err("a blip".into()) } else { Ok(()) }
    });
    let main = main.order(Order::Sequential).retry(fast_retries(2));
    let first = sendoff.worker().subscribe(main.clone()).start().await?;
    publish(&sendoff, build_numbered_events("plain", 0..300)).await?;
    let second = db.open().await?.worker().subscribe(main).start().await?;
    probe.wait_for(100).await?;
    first.stop().await;
    second.idle().await;
    assert_eq!(probe.labels(), Vec::from_iter((0..300).map(|n| n.to_string())));
    Ok(())
}

on!(every store => sequential_halts_at_a_dead_letter_until_it_is_settled);
async fn sequential_halts_at_a_dead_letter_until_it_is_settled(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish_around(&sendoff, "dead").await?;
    let failing = sendoff.worker().subscribe(probe.main_failing_by_label().order(Order::Sequential));
    failing.clone().run_until_idle().await?;
    let restarted = failing.start().await?;
    restarted.idle().await;
    assert_eq!(probe.labels(), ["j1"]);
    assert_eq!(describe_deliveries(&sendoff).await?, ["dead dead 1"], "the rest waits in the log");
    assert_eq!(get_subscriber_status(&sendoff, "main").await?.pending, 3);

    publish(&sendoff, [build_event("dead-too"), build_event("last")]).await?;
    sendoff.dlq().resolve(&FailureFilter::default(), "ada").await?;
    restarted.idle().await;
    restarted.stop().await;
    assert_eq!(probe.labels(), ["j1", "k2", "j2", "k3"]);
    sendoff.dlq().replay(&FailureFilter::default()).await?;
    sendoff.worker().subscribe(probe.main().order(Order::Sequential)).run_until_idle().await?;
    assert_eq!(probe.labels()[4..], ["dead-too", "last"]);
    Ok(())
}

on!(every store => subscriber_with_lanes_cannot_turn_sequential);
async fn subscriber_with_lanes_cannot_turn_sequential(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    sendoff.worker().subscribe(probe.main()).run_due().await?;
    let refused = sendoff.worker().subscribe(probe.main().order(Order::Sequential)).run_due().await;
    assert_matches!(&refused, Err(Error::Misconfigured(why)) if why.contains("use a new id"));
    Ok(())
}
