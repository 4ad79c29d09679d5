//! The fixtures `format-N`: a log, two subscribers, and a delivery in each state.

use super::{is_writing_fixtures, load_fixtures, save_fixture};
use crate::support::*;
use sendoff::{
    Envelope, FailureFilter, FailureState, HandlerError, OffsetDateTime, RetryPolicy, Sendoff, Start, Subscriber, Uuid,
};
use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

// The events are known by number. These four are the ones that `mailer` did not simply handle.
const DEAD: u128 = 2;
const RETRYING: u128 = 4;
const RESOLVED: u128 = 6;
const DELAYED: u128 = 7;
/// What the subscribers were given before the fixture was taken.
const SEEN: [u128; 7] = [1, 2, 3, 4, 5, 6, 7];
/// What came afterwards, with one event published a second time.
const PENDING: [u128; 3] = [8, 9, 1];
/// On PostgreSQL it has no position yet, only a transaction id of the cluster that was dumped.
const UNSEALED: u128 = 10;

fn get_key(number: u128) -> &'static str {
    match number {
        DEAD | 3 | 9 => "dead",
        RETRYING | 5 | UNSEALED => "retrying",
        _ => "healthy",
    }
}

/// It has every field, so that each column is read back.
fn build_event(number: u128) -> Envelope {
    let time = |seconds| OffsetDateTime::from_unix_timestamp(seconds).unwrap() + Duration::from_micros(123_456);
    let event = Envelope::builder_raw("order.placed", EXACT).event_id(Uuid::from_u128(number)).key(get_key(number));
    let event = event.source("shop").timestamp(time(1_700_000_000)).schema_version(3).aggregate("order", "7");
    let event = event.tenant_id("acme").request_id("request-1");
    if number == DELAYED { event.deliver_at(time(200_000_000_000)) } else { event }.build().unwrap()
}

async fn publish(sendoff: &Sendoff, numbers: &[u128]) {
    sendoff.publish_many(numbers.iter().copied().map(build_event)).await.into_result().unwrap();
}

/// Runs both subscribers on what is due, and returns the events that each was called with, by key and then in order.
async fn run_subscribers(sendoff: &Sendoff, mail: fn(u128) -> Result<(), HandlerError>) -> [Vec<u128>; 2] {
    let calls = [(); 2].map(|()| Arc::new(Mutex::new(Vec::new())));
    let build_subscriber = |id, calls: &Arc<Mutex<Vec<u128>>>, get_result: fn(u128) -> Result<(), HandlerError>| {
        let calls = calls.clone();
        Subscriber::new(id, Start::Beginning, move |event| {
            calls.lock().unwrap().push(event.event_id().as_u128());
            std::future::ready(get_result(event.event_id().as_u128()))
        })
    };
    let retry_policy = RetryPolicy::default().backoff(Duration::from_secs(3600));
    let mailer = build_subscriber("mailer", &calls[1], mail).types(["order.*"]).deduplicate().retry(retry_policy);
    let worker = sendoff.worker().without_retention().subscribe(build_subscriber("audit", &calls[0], |_| Ok(())));
    worker.subscribe(mailer).run_due().await.unwrap();
    calls.map(|calls| {
        let mut calls = calls.lock().unwrap().clone();
        calls.sort_by_key(|&number| get_key(number));
        calls
    })
}

/// Fills an empty store, and saves it under the name of its format.
async fn write_fixture(cli: Cli) {
    let cli = cli.migrate();
    let sendoff = sendoff::builder(&cli.url).await.unwrap().name("fixture").trail().build().unwrap();
    publish(&sendoff, &SEEN).await;
    run_subscribers(&sendoff, |number| match number {
        DEAD | RESOLVED => Err(HandlerError::permanent("no such address")),
        RETRYING => Err(HandlerError::retry("timed out")),
        _ => Ok(()),
    })
    .await;
    let resolved = FailureFilter { event_id: Some(Uuid::from_u128(RESOLVED)), ..FailureFilter::default() };
    sendoff.dlq().resolve(&resolved, "ada").await.unwrap();
    publish(&sendoff, &PENDING).await;
    if cli.db().is_sqlite() {
        publish(&sendoff, &[UNSEALED]).await;
    }
    sendoff.close().await;

    // The retry is backdated, so that it is due whatever the reader's clock says.
    if cli.db().is_postgres() {
        let database = cli.db().scratch_database();
        let (id, key) = (Uuid::from_u128(UNSEALED), get_key(UNSEALED));
        database.psql(&format!("select sendoff.publish('order.placed', '1', key => '{key}', event_id => '{id}')"));
        database.psql("update sendoff.failure set due_at = 'epoch' where state = 'retrying'");
    } else {
        let file = cli.db().connect_sqlite().unwrap();
        file.execute("UPDATE sendoff_deliveries SET due_at = 0 WHERE state = 'retrying'", []).unwrap();
    }
    save_fixture(&cli, "format");
}

async fn assert_stored_data(sendoff: &Sendoff) {
    let status = sendoff.admin().status().await.unwrap();
    let counts = status.subscribers.iter().map(|it| {
        (&*it.id, it.position, it.processed, it.pending, [it.retrying, it.dead, it.held, it.held_keys, it.delayed])
    });
    assert_eq!(Vec::from_iter(counts), [("audit", 7, 6, 4, [0, 0, 0, 0, 1]), ("mailer", 7, 1, 4, [1, 1, 2, 2, 1])]);

    let mut log = Vec::from_iter(sendoff.outbox().read(0, 100).await.unwrap().into_iter().map(|entry| entry.event));
    assert_eq!(log.pop().unwrap().event_id().as_u128(), UNSEALED);
    assert_eq!(log, Vec::from_iter(SEEN.into_iter().chain(PENDING).map(build_event)));

    let of_mailer = FailureFilter { subscriber: Some("mailer".parse().unwrap()), ..FailureFilter::any_state() };
    let mut rows = sendoff.dlq().get_failed_events(&of_mailer, 100).await.unwrap();
    rows.sort_by_key(|row| row.entry.position);
    let rows = rows.iter().map(|row| {
        (row.entry.event.clone(), row.state, row.attempts, row.error.as_deref(), row.resolved_by.as_deref())
    });
    let expected = [
        (build_event(DEAD), FailureState::Dead, 1, Some("no such address"), None),
        (build_event(3), FailureState::Held, 0, None, None),
        (build_event(RETRYING), FailureState::Retrying, 1, Some("timed out"), None),
        (build_event(5), FailureState::Held, 0, None, None),
        (build_event(RESOLVED), FailureState::Resolved, 1, Some("no such address"), Some("ada")),
        (build_event(DELAYED), FailureState::Delayed, 0, None, None),
    ];
    assert_eq!(Vec::from_iter(rows), expected);

    let trail = sendoff.store().unwrap().list_trail(Uuid::from_u128(DEAD), 100).await.unwrap();
    assert!(trail.iter().any(|record| record.error.as_deref() == Some("no such address")), "{trail:?}");
}

async fn assert_worker_finishes(sendoff: &Sendoff) {
    publish(sendoff, &[11]).await;
    // `mailer` knows event 1 from its inbox, and keeps event 9 behind the dead letter of its key.
    assert_eq!(
        run_subscribers(sendoff, |_| Ok(())).await,
        [vec![9, 8, 1, 11, UNSEALED], vec![8, 11, RETRYING, 5, UNSEALED]]
    );
    assert_eq!(sendoff.dlq().replay(&FailureFilter::default()).await.unwrap(), 1);
    assert_eq!(run_subscribers(sendoff, |_| Ok(())).await, [vec![], vec![DEAD, 3, 9]]);
    for it in sendoff.admin().status().await.unwrap().subscribers {
        assert_eq!((it.position, it.lag_events, it.dead, it.delayed), (12, 0, 0, 1), "{}", it.id);
    }
}

async fn assert_formats_open(create_db: fn() -> Db) {
    if is_writing_fixtures() {
        write_fixture(Cli::with_db(create_db())).await;
    }
    for cli in load_fixtures(create_db, "format", 1) {
        let sendoff = sendoff::connect(&cli.url).await.unwrap();
        sendoff.migrate().await.unwrap();
        assert_stored_data(&sendoff).await;
        let finished = tokio::time::timeout(std::time::Duration::from_secs(120), assert_worker_finishes(&sendoff));
        finished.await.expect("the worker cannot finish; has the schema changed with no migration?");
        sendoff.close().await;
    }
}

#[tokio::test]
async fn every_format_opens_whole_on_sqlite() {
    assert_formats_open(Db::sqlite).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn every_format_opens_whole_on_postgres() {
    assert_formats_open(Db::postgres).await;
}
