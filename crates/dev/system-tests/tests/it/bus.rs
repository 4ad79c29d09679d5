//! Subscribers on the in-process bus.

use crate::support::*;
use sendoff::{HandlerResult, best_effort, memory::MemoryBus};
use std::assert_matches;

async fn open_without_store() -> Result<App> {
    App::new(Sendoff::builder(), MemoryBus::new()).await
}

fn fail_on_bad(event: &Envelope) -> HandlerResult {
    if get_label(event) == "bad" { Err("no such mailbox".into()) } else { Ok(()) }
}

on!(alone => subscribers_get_their_types_in_order);
async fn subscribers_get_their_types_in_order() -> Result<()> {
    let (app, [exact, pattern, all]) = (open_without_store().await?, <[Probe; 3]>::default());
    let worker =
        app.worker().listen(exact.bus_subscriber("exact").types(["order.paid"])).listen(all.bus_subscriber("all"));
    let worker = worker.listen(pattern.bus_subscriber("pattern").types(["order.*"])).start().await?;
    let batch = ["order.placed", "orders.counted", "order.paid", "order.line.added", "user.left"];
    publish(&app, batch.map(build_event_of_type)).await?;
    worker.idle().await;
    assert_eq!(exact.labels(), ["order.paid"]);
    assert_eq!(pattern.labels(), ["order.placed", "order.paid", "order.line.added"]);
    assert_eq!(all.labels(), batch);
    Ok(())
}

on!(alone => unsubscribed_handler_gets_no_more);
async fn unsubscribed_handler_gets_no_more() -> Result<()> {
    let (app, [leaves, stays]) = (open_without_store().await?, <[Probe; 2]>::default());
    let mut worker =
        app.worker().listen(leaves.bus_subscriber("leaves")).listen(stays.bus_subscriber("stays")).start().await?;
    publish(&app, [build_event("before")]).await?;
    assert!(worker.unsubscribe("leaves").await?);
    assert!(!worker.unsubscribe("leaves").await?);
    publish(&app, [build_event("after")]).await?;
    worker.idle().await;
    assert_eq!(leaves.labels(), ["before"]);
    assert_eq!(stays.labels(), ["before", "after"]);
    Ok(())
}

on!(alone => error_or_panic_reaches_no_one_else);
async fn error_or_panic_reaches_no_one_else() -> Result<()> {
    let (app, [fails, panics, well]) = (open_without_store().await?, <[Probe; 3]>::default());
    let worker = app.worker().listen(best_effort("fails", fails.record_calls(fail_on_bad)));
    let worker = worker.listen(best_effort("panics", panics.record_calls(|_| panic!("a bug"))));
    let worker = worker.listen(well.bus_subscriber("well")).start().await?;
    let batch = [build_keyed_event("k", "bad"), build_keyed_event("k", "good")];
    assert_matches!(app.publish_many(batch.clone()).await, Published::Sent);
    worker.idle().await;
    assert_eq!([fails.labels(), panics.labels(), well.labels()], [["bad", "good"]; 3]);
    find_log_line(&batch[0], "panicked: a bug");
    assert!(app.bus()?.list_dead_letters(None, 10).await?.is_empty());
    Ok(())
}

on!(alone => best_effort_logs_metadata_values_only_on_request);
async fn best_effort_logs_metadata_values_only_on_request() -> Result<()> {
    let app = open_without_store().await?;
    let failing = |id| best_effort(id, async |_| Err("no such mailbox".into()));
    let worker = app.worker().listen(failing("discreet")).listen(failing("frank").log_metadata_values());
    let worker = worker.start().await?;
    let bad = Envelope::builder("bad", "the payload").metadata_value("token", "s3cret").request_id("req-7").build()?;
    publish(&app, [bad.clone()]).await?;
    worker.idle().await;
    for subscriber in ["discreet", "frank"] {
        let line = find_log_line(&bad, &format!("subscriber={subscriber}"));
        for part in [r#"event_type="bad""#, r#"request_id="req-7""#, "token", "no such mailbox"] {
            assert!(line.contains(part), "{part} is missing from {line}");
        }
        assert_eq!(line.contains("s3cret"), subscriber == "frank", "{line}");
        assert!(!line.contains("the payload"), "{line}");
    }
    Ok(())
}

on!(alone => failing_event_holds_its_key_until_it_is_a_dead_letter);
async fn failing_event_holds_its_key_until_it_is_a_dead_letter() -> Result<()> {
    let (app, probe) = (open_without_store().await?, Probe::default());
    let mail = BusSubscriber::new("mail", probe.record_calls(fail_on_bad)).retry(fast_retries(3));
    let worker = app.worker().listen(mail).start().await?;
    publish(&app, [build_keyed_event("k", "bad"), build_keyed_event("k", "next")]).await?;
    worker.idle().await;
    assert_eq!(probe.labels(), ["bad", "bad", "bad", "next"]);
    let dead = app.admin().bus_dead_letters(&FailureFilter::default(), None, 10).await?;
    let dead: Vec<_> = dead.iter().map(|it| (&*it.subscriber, it.attempts, &*it.error)).collect();
    assert_eq!(dead, [("mail", 3, "no such mailbox")]);
    Ok(())
}

on!(alone => replicas_share_a_subscribers_events);
async fn replicas_share_a_subscribers_events() -> Result<()> {
    let (app, probe) = (open_without_store().await?, Probe::default());
    let first = app.worker().listen(probe.bus_subscriber("mail")).start().await?;
    let _second = app.worker().listen(probe.bus_subscriber("mail")).start().await?;
    let sent: Vec<_> = (0..2000).map(|n| build_event(&format!("e{n:04}"))).collect();
    publish(&app, sent.clone()).await?;
    first.idle().await;
    assert_eq!(sorted(probe.labels()), get_labels(&sent));
    Ok(())
}

on!(alone => stop_drains_the_bus_past_a_deferred_event);
async fn stop_drains_the_bus_past_a_deferred_event() -> Result<()> {
    let (app, probe) = (open_without_store().await?, Probe::default());
    let defer = |event: &Envelope| fail_on_bad(event).map_err(|_| HandlerError::later(2 * HOUR));
    let worker = app.worker().listen(BusSubscriber::new("mail", probe.record_calls(defer))).grace(HOUR).start().await?;
    publish(&app, [build_event("bad")]).await?;
    probe.wait_for(1).await?;
    publish(&app, (0..3000).map(|_| build_event("good"))).await?;
    worker.stop().await;
    assert_eq!(probe.count(), 3001);
    Ok(())
}

#[tokio::test]
async fn memory_url_with_credentials_or_parameters_is_rejected() {
    for url in ["memory://app:hunter2@shop", "memory://shop?password=hunter2", "memory://#hunter2", "memory:hunter2"] {
        let error = sendoff::open_bus(url).await.err().expect(url).to_string();
        assert!(error.contains("memory://NAME") && !error.contains("hunter2"), "{error}");
    }
}
