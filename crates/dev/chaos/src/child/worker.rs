//! A subscriber of each kind, with handlers that sometimes fail, run slowly or pause a tenant.

use super::{
    App, CHANGED, Change, IMPORTED, import::pause_new_import, one_in, pause, retry_until_ok, transaction::query_unit,
};
use crate::{
    check::{AT_LEAST_ONCE, EXACTLY_ONCE, FOLLOW_UP, IMPORTERS},
    journal::{FAILED, PAUSED},
    limits::{SUBSCRIBER_LIMIT, TENANT_LIMIT, WORKER_CONCURRENCY},
    schedule::LEASE,
    sql::ENTITIES,
};
use rustix::process::{Signal, getpid, kill_process};
use sendoff::{
    Envelope, HandlerError, HandlerResult, Order, Rate, RetryPolicy, Start, Subscriber, UnitOfWork, admin::Retention,
};
use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

/// What the first transactional subscriber publishes for each change, and the last one handles.
const PROJECTED: &str = "entity.projected";
const TOUCH: &str = "do update set entity = excluded.entity";

pub(super) async fn run(app: &Arc<App>) {
    let [plain_id, batch_id, limited_id] = AT_LEAST_ONCE;
    let subscribers = [
        plain(app.clone(), plain_id),
        batch(app.clone(), batch_id),
        create_limited(app.clone(), limited_id),
        transactional(app.clone(), 0, Some(PROJECTED)),
        transactional_batch(app.clone(), 1),
        transactional_batch(app.clone(), 2).order(Order::Sequential),
        transactional(app.clone(), 3, None),
    ];
    let retry = RetryPolicy::default().backoff(Duration::from_millis(20)).max_backoff(Duration::from_millis(500));
    // Pruning right behind the slowest subscriber turns any event that it wrongly passed into a loss.
    let retention = Retention { events: Duration::ZERO, every: Duration::from_secs(2), ..Retention::default() };
    let mut worker = app.sendoff.worker().lease(LEASE).retention(retention);
    for subscriber in subscribers {
        let types = list_event_types(subscriber.id()).iter().copied();
        let subscriber = subscriber.types(types).retry(retry).concurrency(WORKER_CONCURRENCY);
        worker = worker.subscribe(subscriber.no_backfill("the checker compares"));
    }
    let running = retry_until_ok(|| worker.clone().start()).await;
    app.commands.stop.cancelled().await;
    running.stop().await;
}

fn list_event_types(subscriber: &str) -> &'static [&'static str] {
    match subscriber {
        FOLLOW_UP => &[PROJECTED],
        _ if IMPORTERS.contains(&subscriber) => &[CHANGED, IMPORTED],
        _ => &[CHANGED],
    }
}

fn create_limited(app: Arc<App>, id: &'static str) -> Subscriber {
    let subscriber = Subscriber::new(id, Start::Beginning, move |event| {
        let app = app.clone();
        async move {
            let change: Change = event.decode()?;
            let _call = app.call_journal.start_call(change.get_tenant());
            pause_new_import(id, change)?;
            pause(0..40).await;
            record(&app, id, change).await
        }
    });
    subscriber
        .rate_limit(Rate::per_second(SUBSCRIBER_LIMIT.starts_per_second))
        .global_concurrency(SUBSCRIBER_LIMIT.max_call_count)
        .tenant_rate_limit(Rate::per_second(TENANT_LIMIT.starts_per_second))
        .tenant_concurrency(TENANT_LIMIT.max_call_count)
}

fn plain(app: Arc<App>, id: &'static str) -> Subscriber {
    Subscriber::new(id, Start::Beginning, move |event| {
        let app = app.clone();
        async move { record(&app, id, event.decode()?).await }
    })
}

fn batch(app: Arc<App>, id: &'static str) -> Subscriber {
    Subscriber::batch(id, Start::Beginning, move |events: Vec<Envelope>| {
        let app = app.clone();
        async move {
            let mut results = Vec::new();
            for event in &events {
                let change = event.decode()?;
                results.push(match inject_tenant_pause(&app, change) {
                    Ok(()) => record(&app, id, change).await,
                    paused => paused,
                });
            }
            Ok(results)
        }
    })
}

fn transactional(app: Arc<App>, number: usize, follow_up: Option<&'static str>) -> Subscriber {
    Subscriber::transactional(EXACTLY_ONCE[number], Start::Beginning, move |unit, event| {
        let app = app.clone();
        Box::pin(async move {
            let change: Change = event.decode()?;
            pause_new_import(EXACTLY_ONCE[number], change)?;
            if let Some(event_type) = follow_up.filter(|_| change.entity <= ENTITIES) {
                app.sendoff.publish_on_commit(unit, change.build_event(event_type)?).await?;
            }
            apply(&app, unit, number, &[change]).await?;
            inject_handler_fault(&app, change).await
        })
    })
}

fn transactional_batch(app: Arc<App>, number: usize) -> Subscriber {
    let subscriber = Subscriber::transactional_batch(EXACTLY_ONCE[number], Start::Beginning, move |unit, events| {
        let app = app.clone();
        Box::pin(async move {
            let changes = events.iter().map(Envelope::decode).collect::<Result<Vec<Change>, _>>()?;
            apply(&app, unit, number, &changes).await?;
            let mut results = Vec::new();
            for change in changes {
                results.push(inject_handler_fault(&app, change).await);
            }
            // A failure is sometimes pinned on its event, and sometimes on the whole batch.
            if one_in(2) {
                results.iter().cloned().collect::<HandlerResult>()?;
            }
            Ok(results)
        })
    });
    // Nearly every batch much larger than this would hold a failure.
    subscriber.max_batch(50)
}

/// It fails only before the effect, so every duplicate that the checker counts comes from a fault.
async fn record(app: &App, subscriber: &str, change: Change) -> HandlerResult {
    inject_handler_fault(app, change).await?;
    app.journal.record(subscriber, change.id);
    Ok(())
}

async fn apply(app: &App, unit: &mut UnitOfWork, subscriber: usize, changes: &[Change]) -> anyhow::Result<()> {
    let rows = |values: Vec<i64>| values.iter().map(|it| format!("({subscriber}, {it})")).collect::<Vec<_>>().join(",");
    let entities = BTreeSet::from_iter(changes.iter().map(|change| change.entity));
    let (entities, ids) = (rows(Vec::from_iter(entities)), rows(changes.iter().map(|change| change.id).collect()));
    for sql in [
        // Row locks that a frozen worker keeps, and that its successor needs.
        format!("insert into projection values {entities} on conflict (subscriber, entity) {TOUCH}"),
        format!("insert into effect (subscriber, change) values {ids}"),
    ] {
        query_unit(unit, app.database.engine(), sql).await?;
    }
    if app.commands.freeze.swap(false, Relaxed) {
        kill_process(getpid(), Signal::STOP)?;
        // Another thread may take the signal, and this one must not reach the commit first.
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// The first call in each process pauses, so that even the shortest run has a pause.
fn inject_tenant_pause(app: &App, change: Change) -> HandlerResult {
    static HAS_PAUSED: AtomicBool = AtomicBool::new(false);
    if HAS_PAUSED.swap(true, Relaxed) && !one_in(100) {
        return Ok(());
    }
    app.journal.record(PAUSED, change.id);
    Err(HandlerError::pause_tenant(Duration::from_millis(fastrand::u64(..1000))))
}

async fn inject_handler_fault(app: &App, change: Change) -> HandlerResult {
    if one_in(500) {
        pause(0..200).await;
    }
    if !one_in(100) {
        return Ok(());
    }
    app.journal.record(FAILED, change.id);
    Err(if one_in(4) { HandlerError::later(Duration::from_millis(50)) } else { HandlerError::retry("bad luck") })
}
