//! The ambient request id.

use crate::support::*;
use sendoff::{request_id, with_request_id, with_request_id_blocking};
use std::assert_matches;

/// `LABEL:REQUEST` for each event, sorted.
fn describe_request_ids<'a>(events: impl IntoIterator<Item = &'a Envelope>) -> Vec<String> {
    let describe = |event: &Envelope| format!("{}:{}", event.event_type(), event.request_id().unwrap_or_default());
    sorted(events.into_iter().map(describe).collect())
}

async fn describe_stored_request_ids(sendoff: &Sendoff) -> Result<Vec<String>> {
    Ok(describe_request_ids(read_log(sendoff).await?.iter().map(|entry| &entry.event)))
}

on!(every store => id_is_captured_at_the_call_and_the_callers_own_wins);
async fn id_is_captured_at_the_call_and_the_callers_own_wins(db: &Db) -> Result<()> {
    for routing in ROUTINGS {
        let (app, probe) = (db.open_app(routing).await?, Probe::default());
        let worker = app.worker().listen(probe.bus_subscriber("probe")).start().await?;
        let mut unit = app.begin().await?;
        let own = Envelope::builder("b", &()).request_id("own").build()?;
        with_request_id("call", async { app.publish_many_on_commit(&mut unit, [build_event_of_type("a"), own]).await })
            .await?;
        app.publish_on_commit(&mut unit, build_event_of_type("c")).await?;
        with_request_id("commit", unit.commit()).await?;
        let polled_later = with_request_id_blocking("made", || app.publish(build_event_of_type("d")));
        with_request_id("polled", polled_later).await.into_result()?;
        with_request_id("wrapped", app.publish(build_event_of_type("e"))).await.into_result()?;
        let mut unit = app.begin().await?;
        with_request_id("wrapped", app.publish_on_commit(&mut unit, build_event_of_type("f"))).await?;
        with_request_id("wrapped", app.publish_committing(unit, build_event_of_type("g"))).await?;
        worker.idle().await;
        worker.stop().await;
        assert_eq!(
            describe_request_ids(&probe.events()),
            ["a:call", "b:own", "c:", "d:made", "e:wrapped", "f:wrapped", "g:wrapped"]
        );
    }
    Ok(())
}

#[tokio::test]
async fn scopes_nest_and_concurrent_requests_keep_their_own() {
    let request = async |id: &str| {
        let work = async {
            tokio::task::yield_now().await;
            [with_request_id("inner", async { request_id() }).await, request_id()].map(Option::unwrap)
        };
        with_request_id(id, work).await
    };
    let (a, b) = tokio::join!(request("a"), request("b"));
    assert_eq!([a, b], [["inner", "a"], ["inner", "b"]]);
    assert_eq!(request_id(), None);
}

on!(sqlite => blocking_code_has_a_scope_for_its_thread);
async fn blocking_code_has_a_scope_for_its_thread(db: &Db) -> Result<()> {
    let (sendoff, connection) = (db.open_migrated().await?, db.connect_sqlite()?);
    let handle = sendoff.clone();
    let request = std::thread::spawn(move || {
        with_request_id_blocking("thread", || {
            handle.publish_on_commit_blocking(&connection, build_event_of_type("inside"))
        })?;
        handle.publish_on_commit_blocking(&connection, build_event_of_type("outside"))
    });
    request.join().unwrap()?;
    assert_eq!(describe_stored_request_ids(&sendoff).await?, ["inside:thread", "outside:"]);
    Ok(())
}

on!(every store => follow_ups_inherit_the_id_through_every_kind_of_handler);
async fn follow_ups_inherit_the_id_through_every_kind_of_handler(db: &Db) -> Result<()> {
    let app = db.open_app(Routing::Outbox).await?;
    let publishing = |label: &'static str| {
        let sendoff = app.clone();
        move |_: Envelope| {
            let sendoff = sendoff.clone();
            async move { Ok(sendoff.publish(build_event_of_type(label)).await.into_result()?) }
        }
    };
    let in_unit = publishing("d");
    let worker = (app.worker())
        .subscribe(Subscriber::new("durable", Start::Beginning, publishing("b")).types(["a"]))
        .listen(BusSubscriber::new("bus", publishing("c")).types(["b"]))
        .subscribe(Subscriber::transactional("unit", Start::Beginning, move |_, e| Box::pin(in_unit(e))).types(["c"]));
    for id in ["1", "2"] {
        with_request_id(id, async { publish(&app, [build_event_of_type("a")]).await }).await?;
    }
    publish(&app, [build_event_of_type("a")]).await?;
    with_request_id("worker", worker.run_until_idle()).await?;
    assert_eq!(describe_stored_request_ids(&app).await?.join(" "), "a: a:1 a:2 b: b:1 b:2 c: c:1 c:2 d: d:1 d:2");
    Ok(())
}

on!(every store => task_spawned_by_a_transactional_handler_publishes_on_its_own);
async fn task_spawned_by_a_transactional_handler_publishes_on_its_own(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let (handle, committed) = (sendoff.clone(), Arc::new(tokio::sync::Notify::new()));
    let (signal, (spawned, mut tasks)) = (committed.clone(), tokio::sync::mpsc::unbounded_channel());
    let spawner = Subscriber::transactional("spawner", Start::Beginning, move |_, _| {
        let (sendoff, committed) = (handle.clone(), signal.clone());
        let task = tokio::spawn(with_request_id("task", async move {
            committed.notified().await;
            sendoff.publish(build_event_of_type("late")).await
        }));
        spawned.send(task).unwrap();
        Box::pin(async { Ok(()) })
    });
    publish(&sendoff, [build_event_of_type("first")]).await?;
    sendoff.worker().subscribe(spawner).run_until_idle().await?;
    committed.notify_one();
    assert_matches!(tasks.recv().await.unwrap().await?, Published::Stored);
    assert_eq!(describe_stored_request_ids(&sendoff).await?, ["first:", "late:task"]);
    Ok(())
}
