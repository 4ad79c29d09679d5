//! What the admin API says of each delivery.

use crate::support::*;
use sendoff::{
    FailureFilter, Start, StoreError, TypeFilter,
    admin::{DeliveryState, EventQuery, ResetTo, Resolution, Retention, SkipReason},
};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// The state of each event at its first consumer, in the order of the log.
async fn list_states(sendoff: &Sendoff) -> Result<Vec<DeliveryState>> {
    let page = sendoff.admin().search_events(&EventQuery::default()).await?;
    Ok(page.events.iter().rev().map(|found| found.publication.deliveries[0].state).collect())
}

on!(every store => event_that_was_passed_is_skipped_with_the_reason);
async fn event_that_was_passed_is_skipped_with_the_reason(db: &Db) -> Result<()> {
    use {DeliveryState::*, SkipReason::*};
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let publish_both = async || publish(&sendoff, ["a", "b"].map(build_event_of_type)).await;
    let run_with_types = async |types: &[&str]| {
        sendoff
            .worker()
            .subscribe(probe.subscriber_from("main", Start::Now).types(types.iter().copied()))
            .run_until_idle()
            .await
    };
    publish_both().await?;
    run_with_types(&["a"]).await?;
    publish_both().await?;
    run_with_types(&["a"]).await?;
    publish_both().await?;
    run_with_types(&["a", "b"]).await?;
    publish_both().await?;
    sendoff.admin().reset("main", ResetTo::Now).await?;
    // A type that was handled, dropped and added again stays handled.
    sendoff.admin().set_types("main", TypeFilter::new(["a"])?).await?;
    run_with_types(&["a", "b"]).await?;
    let mut expected =
        [[Skipped(BeforeStart); 2], [Done, Skipped(TypeAddedLater)], [Done; 2], [Skipped(Reset); 2]].concat();
    assert_eq!(list_states(&sendoff).await?, expected);

    sendoff.admin().reset("main", ResetTo::Position(1)).await?;
    run_with_types(&["a", "b"]).await?;
    expected[1..].fill(Done);
    assert_eq!(list_states(&sendoff).await?, expected);

    sendoff.admin().remove("main").await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    assert_eq!(list_states(&sendoff).await?, [Done; 8]);
    Ok(())
}

on!(every store => reset_skips_only_what_a_running_worker_had_not_handled);
async fn reset_skips_only_what_a_running_worker_had_not_handled(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let is_commit_refused = Arc::new(AtomicBool::new(false));
    let is_refused = is_commit_refused.clone();
    let intercepted = intercept_store(&sendoff, move |method| match method {
        "commit_checkpoint" if is_refused.load(SeqCst) => Err(StoreError::Unavailable("injected".into())),
        _ => Ok(()),
    })?;
    let main = probe.main_with(async |event| match event.key() {
        Some("failing") => Err(sendoff::HandlerError::permanent("injected")),
        Some("running") => std::future::pending().await,
        _ => Ok(()),
    });
    let worker = intercepted.worker().subscribe(main).start().await?;
    worker.idle().await;
    is_commit_refused.store(true, SeqCst);
    publish(&sendoff, ["a", "failing", "running", "b"].map(|key| build_keyed_event(key, key))).await?;
    probe.wait_for(2).await?;
    sendoff.admin().reset("main", ResetTo::Now).await?;
    is_commit_refused.store(false, SeqCst);

    let (done, skipped) = (DeliveryState::Done, DeliveryState::Skipped(SkipReason::Reset));
    let is_expected = async || Ok(list_states(&sendoff).await? == [done, skipped, skipped, done]);
    wait_until("the worker records what it had handled", is_expected).await
}

on!(every store => event_of_a_type_added_under_a_running_worker_stays_skipped);
async fn event_of_a_type_added_under_a_running_worker_stays_skipped(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let worker = sendoff.worker().subscribe(probe.main().types(["a"])).start().await?;
    publish(&sendoff, ["b", "a"].map(build_event_of_type)).await?;
    worker.idle().await;
    sendoff.admin().set_types("main", TypeFilter::new(["a", "b"])?).await?;
    publish(&sendoff, [build_event_of_type("a")]).await?;
    worker.idle().await;
    sendoff.admin().reset("main", ResetTo::Now).await?;
    publish(&sendoff, [build_event_of_type("a")]).await?;
    worker.idle().await;
    worker.stop().await;
    let (done, skipped) = (DeliveryState::Done, DeliveryState::Skipped(SkipReason::TypeAddedLater));
    assert_eq!(list_states(&sendoff).await?, [skipped, done, done, done]);
    Ok(())
}

on!(every store => discarded_letter_is_kept_until_its_event_is_pruned);
async fn discarded_letter_is_kept_until_its_event_is_pruned(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let run_main = async || sendoff.worker().subscribe(probe.main_failing_by_label()).run_until_idle().await;
    sendoff.worker().subscribe(probe.subscriber("lagging")).run_until_idle().await?;
    publish(&sendoff, [build_event("dead")]).await?;
    run_main().await?;
    sendoff.dlq().resolve(&FailureFilter::default(), "operator").await?;
    run_main().await?;
    let retention = Retention { resolved: Duration::from_millis(1), ..zero_retention() };
    tokio::time::sleep(2 * retention.resolved).await;
    assert_eq!(sendoff.admin().maintain(&retention).await?.resolved, 0);
    sendoff.admin().remove("lagging").await?;
    assert_eq!(sendoff.admin().maintain(&retention).await?.resolved, 1);
    Ok(())
}

on!(every store => discarded_letter_is_not_delivered_whatever_the_operators_name);
async fn discarded_letter_is_not_delivered_whatever_the_operators_name(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, ["a", "b"].map(|key| build_keyed_event(key, "dead"))).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_until_idle().await?;
    let filter_key = |key: &str| FailureFilter { key: Some(key.into()), ..FailureFilter::default() };
    sendoff.dlq().replay(&filter_key("a")).await?;
    sendoff.dlq().resolve(&filter_key("b"), "replay").await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    let expected = [Resolution::DeliveredAfterReplay, Resolution::Discarded].map(DeliveryState::Resolved);
    assert_eq!(list_states(&sendoff).await?, expected);
    Ok(())
}

on!(every store => latest_error_is_that_of_a_replay_from_the_middle);
async fn latest_error_is_that_of_a_replay_from_the_middle(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, (0..40).map(|number| build_keyed_event(&number.to_string(), "dead"))).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_until_idle().await?;
    let id = list_dead_letters(&sendoff).await?[20].id;
    sendoff.dlq().replay(&FailureFilter { ids: Some(vec![id]), ..FailureFilter::default() }).await?;
    let main = probe.main_with(async |_| Err(sendoff::HandlerError::permanent("another cause")));
    sendoff.worker().subscribe(main).run_until_idle().await?;

    let groups = sendoff.admin().group_errors(&FailureFilter::default()).await?;
    assert_eq!(Vec::from_iter(groups.iter().map(|group| (group.count, group.keys.count))), [(39, 39), (1, 1)]);
    assert_eq!((groups[1].latest_id, groups[1].excerpt.as_str()), (Some(id), "another cause"));
    assert!(groups[1].last_failed_at > groups[0].last_failed_at);
    Ok(())
}

on!(every store => pruned_event_is_skipped_by_a_later_subscriber);
async fn pruned_event_is_skipped_by_a_later_subscriber(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, [build_keyed_event("k", "dead")]).await?;
    sendoff.worker().subscribe(probe.main_failing_by_label()).run_until_idle().await?;
    sendoff.admin().maintain(&sendoff::admin::Retention { events: Duration::ZERO, ..<_>::default() }).await?;
    let worker = sendoff.worker().subscribe(probe.subscriber("beginning"));
    worker.subscribe(probe.subscriber_from("now", Start::Now)).run_until_idle().await?;

    let page = sendoff.admin().search_events(&EventQuery { key: Some("k".into()), ..EventQuery::default() }).await?;
    let states = page.events[0].publication.deliveries.iter().map(|delivery| delivery.state.as_str());
    assert_eq!(Vec::from_iter(states), ["skipped", "dead", "skipped"]);
    Ok(())
}
