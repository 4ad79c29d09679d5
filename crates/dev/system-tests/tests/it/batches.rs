//! Handlers that take many events at once.

use crate::support::*;
use sendoff::HandlerResult;
use std::collections::BTreeSet;

fn fail_number_7(event: &Envelope) -> HandlerResult {
    if get_label(event) == "7" { Err("unlucky".into()) } else { Ok(()) }
}

/// Of 300 [`numbered`] events, those that do not share a key with number 7.
fn list_unaffected_labels() -> Vec<String> {
    sorted((0..300).filter(|n| n % 97 != 7).map(|n| n.to_string()).collect())
}

const ROWS_OF_KEY_7: [&str; 4] = ["104 held 0", "201 held 0", "298 held 0", "7 dead 2"];

on!(every store => each_event_of_a_batch_has_its_own_result);
async fn each_event_of_a_batch_has_its_own_result(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, build_numbered_events("plain", 0..300)).await?;
    let (recorded, sizes) = (probe.clone(), tokio::sync::watch::Sender::new(0));
    let largest = sizes.subscribe();
    let main = Subscriber::batch("main", Start::Beginning, move |events| {
        assert_eq!(BTreeSet::from_iter(events.iter().map(Envelope::key)).len(), events.len(), "a key came twice");
        sizes.send_modify(|largest| *largest = events.len().max(*largest));
        let results = Vec::from_iter(events.into_iter().map(|it| fail_number_7(&it).map(|()| recorded.record(it))));
        async { Ok(results) }
    });
    sendoff.worker().subscribe(main.max_batch(40).retry(fast_retries(2))).run_until_idle().await?;
    assert_eq!(*largest.borrow(), 40);
    assert_eq!(sorted(probe.labels()), list_unaffected_labels());
    assert_eq!(describe_deliveries(&sendoff).await?, ROWS_OF_KEY_7);

    sendoff.dlq().replay(&FailureFilter::default()).await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    assert_once_in_order(&probe.labels(), 300);
    Ok(())
}

on!(every store => batch_that_fails_as_a_whole_spends_only_the_failing_events_attempt);
async fn batch_that_fails_as_a_whole_spends_only_the_failing_events_attempt(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, build_numbered_events("plain", 0..300)).await?;
    let recorded = probe.clone();
    let main = Subscriber::batch("main", Start::Beginning, move |events| {
        let result =
            events.iter().try_for_each(fail_number_7).map(|()| events.into_iter().for_each(|it| recorded.record(it)));
        async { result }
    });
    sendoff.worker().subscribe(main.whole_keys().retry(fast_retries(1))).run_until_idle().await?;
    assert_eq!(sorted(probe.labels()), list_unaffected_labels());
    assert_eq!(describe_deliveries(&sendoff).await?, ["104 held 0", "201 held 0", "298 held 0", "7 dead 1"]);
    Ok(())
}

on!(memory => wrong_number_of_results_is_a_failure_that_says_so);
async fn wrong_number_of_results_is_a_failure_that_says_so(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..3)).await?;
    let main = Subscriber::batch("main", Start::Beginning, async |_| Ok(Vec::<HandlerResult>::new()));
    sendoff.worker().subscribe(main.retry(fast_retries(1))).run_until_idle().await?;
    let errors = Vec::from_iter(list_dead_letters(&sendoff).await?.into_iter().filter_map(|row| row.error));
    assert_eq!(errors, ["the handler gave 0 results for 1 events"; 3]);
    Ok(())
}

on!(every store => transactional_batch_commits_without_its_failures);
async fn transactional_batch_commits_without_its_failures(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_numbered_events("plain", 0..300)).await?;
    let main = Subscriber::transactional_batch("main", Start::Beginning, |unit, events| {
        Box::pin(async move {
            for event in &events {
                record_effect(unit, get_label(event)).await?;
            }
            Ok(Vec::from_iter(events.iter().map(fail_number_7)))
        })
    });
    sendoff.worker().subscribe(main.retry(fast_retries(2))).run_until_idle().await?;
    assert_eq!(sorted(db.list_effects().await?), list_unaffected_labels());
    assert_eq!(describe_deliveries(&sendoff).await?, ROWS_OF_KEY_7);
    Ok(())
}

on!(every store => event_skipped_behind_its_keys_failure_is_no_duplicate);
async fn event_skipped_behind_its_keys_failure_is_no_duplicate(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, ["first", "second"].map(|label| build_keyed_event("k", label))).await?;
    let (recorded, failed) = (probe.clone(), std::sync::atomic::AtomicBool::new(false));
    let main = Subscriber::batch("main", Start::Beginning, move |events| {
        let mut results = vec![Ok(()); events.len()];
        if failed.swap(true, std::sync::atomic::Ordering::Relaxed) {
            events.into_iter().for_each(|event| recorded.record(event));
        } else {
            results[0] = Err("a blip".into());
        }
        async { Ok(results) }
    });
    sendoff.worker().subscribe(main.whole_keys().deduplicate().retry(fast_retries(2))).run_until_idle().await?;
    assert_eq!(probe.labels(), ["first", "second"]);
    Ok(())
}
