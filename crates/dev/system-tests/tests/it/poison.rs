//! Awkward payloads, and events that break their handlers.

use crate::support::*;
use sendoff::{BusSubscriber, HandlerResult, InvalidInput};
use std::assert_matches;

const EXACT: &str = concat!(
    r#"{"z":9007199254740993,"a":340282366920938463463374607431768211455,"#,
    r#""m":0.123456789012345678901234567890,"nul\u0000":"\u0000"}"#
);

on!(every store => nul_arrives_intact_or_is_refused_before_the_transaction_sees_it);
async fn nul_arrives_intact_or_is_refused_before_the_transaction_sees_it(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    for refused in [Envelope::new("a\0b", &1), Envelope::builder("plain", &1).key("a\0b").build()] {
        assert_matches!(refused, Err(InvalidInput::Malformed { .. }));
    }
    assert_matches!(Envelope::builder_raw("plain", "\"a\0b\"").build(), Err(InvalidInput::Json { .. }));

    let object = serde_json::json!({ "a\0b": "c\0d" });
    let events = [Envelope::builder("plain", &object).metadata(&object).key("k").build()?];
    let mut unit = sendoff.begin().await?;
    sendoff.publish_many_on_commit(&mut unit, events.clone()).await?;
    record_effect(&mut unit, "usable").await?;
    unit.commit().await?;
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    assert_eq!(probe.events(), events);
    assert_eq!(db.list_effects().await?, ["usable"]);
    Ok(())
}

async fn fail_with_huge_error(_: Envelope) -> HandlerResult {
    Err(format!("a\0b{}", "語".repeat(350_000)).into())
}

#[track_caller]
fn assert_clean(error: &str) {
    assert!(error.len() <= 4096 && error.starts_with("a\u{fffd}b語") && error.contains("語…語"), "{}", error.len());
}

on!(memory, sqlite, postgres + redis => huge_error_with_nul_is_stored_clean_and_short);
async fn huge_error_with_nul_is_stored_clean_and_short(db: &Db) -> Result<()> {
    let stream = RedisStream::start("");
    let sendoff = stream.open_with_store(db).await?;
    publish(&sendoff, [build_event("doomed")]).await?;
    let worker = sendoff
        .worker()
        .subscribe(Subscriber::new("main", Start::Beginning, fail_with_huge_error).retry(fast_retries(2)));
    worker.listen(BusSubscriber::new("main", fail_with_huge_error).retry(fast_retries(2))).run_until_idle().await?;
    assert_clean(list_dead_letters(&sendoff).await?[0].error.as_deref().unwrap_or_default());
    assert_clean(&sendoff.bus()?.list_dead_letters(None, 1).await?[0].error);
    Ok(())
}

on!(memory, sqlite, postgres + redis => json_is_unchanged_through_outbox_redis_dead_letters_and_replay);
async fn json_is_unchanged_through_outbox_redis_dead_letters_and_replay(db: &Db) -> Result<()> {
    let stream = RedisStream::start("");
    let sendoff = stream.open_with_store(db).await?;
    let metadata: &serde_json::value::RawValue = serde_json::from_str(EXACT)?;
    let sent = Envelope::builder_raw("plain", EXACT).metadata(metadata).build()?;
    assert_eq!((sent.payload(), sent.metadata()), (EXACT, EXACT));
    publish(&sendoff, [sent.clone()]).await?;

    let probe = Probe::default();
    let recorded = probe.clone();
    let refuse = move |event| {
        recorded.record(event);
        async { Err(HandlerError::permanent("no")) }
    };
    let worker = sendoff.worker().subscribe(Subscriber::new("main", Start::Beginning, refuse.clone()));
    worker.listen(BusSubscriber::new("main", refuse)).run_until_idle().await?;
    assert_eq!(list_dead_letters(&sendoff).await?[0].entry.event, sent);
    let on_bus = sendoff.bus()?.list_dead_letters(None, 1).await?.remove(0);
    assert_eq!(on_bus.event.as_ref(), Some(&sent));

    assert_eq!(sendoff.admin().maintain(&zero_retention()).await?.events, 1);
    sendoff.dlq().replay(&FailureFilter::default()).await?;
    sendoff.bus()?.replay(&[on_bus.id]).await?;
    sendoff.worker().subscribe(probe.main()).listen(probe.bus_subscriber("main")).run_until_idle().await?;
    assert_eq!(probe.events(), vec![sent; 4]);
    Ok(())
}

async fn invert(event: Envelope) -> HandlerResult {
    assert_ne!(event.decode::<u32>()?, 0, "zero has no inverse");
    Ok(())
}

on!(memory, sqlite, postgres + redis => undecodable_and_panicking_events_are_dead_lettered_with_their_bytes);
async fn undecodable_and_panicking_events_are_dead_lettered_with_their_bytes(db: &Db) -> Result<()> {
    let stream = RedisStream::start("");
    let (sendoff, durable, on_bus) = (stream.open_with_store(db).await?, Probe::default(), Probe::default());
    let payloads = ["1", r#"{ "not": "a number" }"#, "0", "2"];
    publish(&sendoff, payloads.map(|json| Envelope::builder_raw("plain", json).build().unwrap())).await?;
    let in_unit = Subscriber::transactional("in-unit", Start::Beginning, |unit, event| {
        Box::pin(async move {
            record_effect(unit, get_label(&event)).await?;
            invert(event).await
        })
    });
    let worker = sendoff.worker().subscribe(durable.main_with(invert).retry(fast_retries(2)));
    let listener = BusSubscriber::new("main", on_bus.record_successes(invert)).retry(fast_retries(2));
    worker.subscribe(in_unit.retry(fast_retries(2))).listen(listener).run_until_idle().await?;

    for handled in [durable.labels(), on_bus.labels(), db.list_effects().await?] {
        assert_eq!(sorted(handled), ["1", "2"]);
    }
    let in_store = list_dead_letters(&sendoff).await?.into_iter().map(|row| (Some(row.entry.event), row.attempts));
    let in_redis = sendoff.bus()?.list_dead_letters(None, 10).await?.into_iter().map(|it| (it.event, it.attempts));
    let dead_letters =
        in_store.chain(in_redis).map(|(event, attempts)| format!("{attempts} {}", event.unwrap().payload()));
    let expected = [[r#"1 { "not": "a number" }"#; 3], ["2 0"; 3]].concat();
    assert_eq!(sorted(dead_letters.collect()), expected);
    Ok(())
}

fn build_events_with_one_crash() -> Vec<Envelope> {
    [
        build_numbered_events("plain", 0..60),
        vec![build_typed_event("crash", "crashing")],
        build_numbered_events("plain", 60..99),
    ]
    .concat()
}

/// Restarts a node until one lives to see `done`, and checks that every harmless event was handled.
async fn restart_until(script: &Script, mut done: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let mut handled = std::collections::BTreeSet::new();
    for _ in 0..20 {
        let mut node = Node::start(script).await?;
        wait_until("the node dies or finishes", async || Ok(node.has_ended() || done().await?)).await?;
        let survived = node.exit().await?.success();
        handled.extend(node.get_lines("handled"));
        if survived {
            assert_eq!(handled.len(), 99);
            return Ok(());
        }
    }
    anyhow::bail!("the process is still dying")
}

async fn restart_past_crashing_event(db: &Db, script: Script) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, build_events_with_one_crash()).await?;
    restart_until(&Script { lease: Some(SECOND / 2), ..script }, async || is_finished(&sendoff).await).await?;
    let dead = list_dead_letters(&sendoff).await?;
    assert_eq!(dead.iter().map(|row| get_label(&row.entry.event)).collect::<Vec<_>>(), ["crashing"]);
    assert_eq!(dead[0].error.as_deref(), Some("the process died while it handled this event"));
    Ok(())
}

on!(sqlite, postgres => event_that_kills_the_process_is_dead_lettered_alone);
async fn event_that_kills_the_process_is_dead_lettered_alone(db: &Db) -> Result<()> {
    restart_past_crashing_event(db, Script::for_store(db, Role::Handle)).await
}

on!(sqlite, postgres => crashing_event_spends_no_attempt_and_loses_no_effect_of_other_events);
async fn crashing_event_spends_no_attempt_and_loses_no_effect_of_other_events(db: &Db) -> Result<()> {
    restart_past_crashing_event(db, Script { attempts: Some(1), ..Script::for_store(db, Role::Transact) }).await?;
    assert_once_in_order(&db.list_effects().await?, 99);
    Ok(())
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn bus_event_that_kills_the_process_is_dead_lettered_alone() {
    let stream = RedisStream::start("reclaim_after=300ms");
    run_scenario(async {
        let sendoff = stream.open().await?;
        publish(&sendoff, build_events_with_one_crash()).await?;
        let dead = async || anyhow::Ok(sendoff.bus()?.list_dead_letters(None, 100).await?);
        restart_until(
            &Script::for_bus(&stream),
            async || Ok(!dead().await?.is_empty() && stream.count_pending()? == 0),
        )
        .await?;
        assert_eq!(dead().await?.iter().flat_map(|it| &it.event).map(get_label).collect::<Vec<_>>(), ["crashing"]);
        Ok(())
    });
}

on!(memory, sqlite, postgres + redis => events_with_equal_payloads_are_retried_independently);
async fn events_with_equal_payloads_are_retried_independently(db: &Db) -> Result<()> {
    let stream = RedisStream::start("");
    let (sendoff, durable, on_bus) = (stream.open_with_store(db).await?, Probe::default(), Probe::default());
    let equal_events = [build_event("same"), build_event("same")];
    let failing = equal_events[0].event_id();
    let handler = move |event: Envelope| async move {
        if event.event_id() == failing && sendoff::attempt() < Some(3) { Err("not yet".into()) } else { Ok(()) }
    };
    publish(&sendoff, equal_events.clone()).await?;
    let worker = sendoff.worker().subscribe(durable.main_with(handler).retry(fast_retries(3)));
    worker
        .listen(BusSubscriber::new("main", on_bus.record_successes(handler)).retry(fast_retries(3)))
        .run_until_idle()
        .await?;
    for handled in [durable.events(), on_bus.events()] {
        assert!(handled.len() == 2 && equal_events.iter().all(|event| handled.contains(event)), "{handled:?}");
    }
    Ok(())
}

on!(every store => placeholder_of_an_invalid_event_is_one_dead_letter_for_each_subscriber);
async fn placeholder_of_an_invalid_event_is_one_dead_letter_for_each_subscriber(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let invalid = build_event("invalid");
    let placeholder = Envelope::from_parts(sendoff::ports::EnvelopeParts { schema_version: 0, ..invalid.parts() });
    publish(&sendoff, [build_event("before"), placeholder, build_event("after")]).await?;
    let batch_probe = probe.clone();
    let batch = Subscriber::batch("batch", Start::Beginning, move |events: Vec<Envelope>| {
        events.into_iter().for_each(|event| batch_probe.record(event));
        async { Ok(()) }
    });
    let transactional = Subscriber::transactional("transactional", Start::Beginning, |unit, event| {
        Box::pin(async move { Ok(record_effect(unit, get_label(&event)).await?) })
    });
    sendoff.worker().subscribe(probe.main()).subscribe(batch).subscribe(transactional).run_until_idle().await?;
    assert_eq!(sorted(probe.labels()), ["after", "after", "before", "before"]);
    assert_eq!(sorted(db.list_effects().await?), ["after", "before"]);
    assert_eq!(describe_deliveries(&sendoff).await?, ["invalid dead 1"; 3]);
    Ok(())
}
