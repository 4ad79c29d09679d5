//! Changes entities and publishes each change, in transactions of every shape.

use super::{App, CHANGED, Change, Commands, import::publish_import, one_in, pause, transaction::Transaction};
use crate::{
    journal::{COMMITTED, HELD_OPEN, ROLLED_BACK},
    limits::SUBSCRIBER_LIMIT,
    sql::{BURST_ENTITIES, ENTITIES, Engine},
};
use sendoff::Sendoff;
use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use tokio::{sync::Notify, task::JoinSet};

/// These get half of the changes, so that their events follow each other closely enough to be overtaken.
const BUSY_ENTITIES: i64 = 8;
/// Beyond this lag the writers slow down, so that a run on a slow machine still settles soon.
const BACKLOG: u64 = 500;
const BURST_EVENT_COUNT: u64 = SUBSCRIBER_LIMIT.starts_per_second as u64 * 3 / 2;

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    Brisk,
    Lingering,
}

pub(super) async fn run(app: &Arc<App>) {
    let (mut writers, backlog) = (JoinSet::new(), Arc::new(AtomicBool::new(false)));
    for pace in [Pace::Brisk, Pace::Brisk, Pace::Brisk, Pace::Lingering] {
        writers.spawn(write(app.clone(), pace, backlog.clone()));
    }
    writers.spawn(serve_command(app.clone(), |commands| &commands.import, publish_import));
    writers.spawn(serve_command(app.clone(), |commands| &commands.burst, commit_burst));
    let watch_lag = async {
        loop {
            if let Ok(status) = app.sendoff.admin().status().await {
                backlog.store(status.subscribers.iter().any(|subscriber| subscriber.lag_events > BACKLOG), Relaxed);
            }
            pause(1000..3000).await;
        }
    };
    app.commands.stop.run_until_cancelled(watch_lag).await;
    writers.join_all().await;
}

/// Calls `publish` for each command, again if it fails, until the process stops.
async fn serve_command<F: Future<Output = anyhow::Result<()>>>(
    app: Arc<App>,
    select_command: fn(&Commands) -> &Notify,
    publish: fn(Arc<App>) -> F,
) {
    let command = select_command(&app.commands);
    while app.commands.stop.run_until_cancelled(command.notified()).await.is_some() {
        if let Err(error) = publish(app.clone()).await {
            tracing::info!("a commanded transaction failed: {error:#}");
            pause(100..200).await;
            command.notify_one();
        }
    }
}

async fn commit_burst(app: Arc<App>) -> anyhow::Result<()> {
    let mut transaction = Transaction::Joined(app.database.begin().await?);
    let ids = publish_burst(&app.sendoff, &mut transaction, BURST_EVENT_COUNT).await?;
    transaction.commit().await?;
    ids.into_iter().for_each(|id| app.journal.record(COMMITTED, id));
    Ok(())
}

async fn write(app: Arc<App>, pace: Pace, backlog: Arc<AtomicBool>) {
    loop {
        let rest = match (pace, app.database.engine()) {
            (Pace::Brisk, _) if backlog.load(Relaxed) => 2000..8000,
            (Pace::Brisk, _) => 0..150,
            // It stops every other writer, so it has to be rare, but even the shortest run needs one.
            (Pace::Lingering, Engine::Sqlite) if app.journal.has(HELD_OPEN) => 5000..60_000,
            (Pace::Lingering, _) => 0..1000,
        };
        if app.commands.stop.run_until_cancelled(pause(rest)).await.is_none() {
            return;
        }
        if let Err(error) = transact(&app, pace).await {
            tracing::info!("a transaction failed: {error:#}");
        }
    }
}

async fn transact(app: &App, pace: Pace) -> anyhow::Result<()> {
    let mut transaction = match fastrand::bool() {
        true => Transaction::Owned(app.sendoff.begin().await?, app.database.engine()),
        false => Transaction::Joined(app.database.begin().await?),
    };
    let entity = fastrand::i64(1..=if pace == Pace::Brisk && one_in(2) { BUSY_ENTITIES } else { ENTITIES });
    let mut kept = vec![publish_change(&app.sendoff, &mut transaction, entity).await?];
    while one_in(3) {
        transaction.savepoint().await?;
        let id = publish_change(&app.sendoff, &mut transaction, entity).await?;
        if one_in(2) {
            transaction.rollback_savepoint().await?;
            app.journal.record(ROLLED_BACK, id);
        } else {
            transaction.release_savepoint().await?;
            kept.push(id);
        }
    }
    if pace == Pace::Lingering {
        app.journal.record(HELD_OPEN, kept[0]);
        pause(1000..if app.database.engine() == Engine::Postgres { 4000 } else { 2000 }).await;
    }
    let outcome = if one_in(10) { ROLLED_BACK } else { transaction.commit().await.map(|()| COMMITTED)? };
    kept.iter().for_each(|&id| app.journal.record(outcome, id));
    Ok(())
}

/// Locks the entity, gives it its next version, and publishes that. Returns the id of the change.
async fn publish_change(sendoff: &Sendoff, transaction: &mut Transaction, entity: i64) -> anyhow::Result<i64> {
    let change = Change::new(entity);
    let id = change.id;
    transaction.query(format!("update entity set version = version + 1 where id = {entity}")).await?;
    transaction.query(format!("insert into change select {id}, id, version from entity where id = {entity}")).await?;
    transaction.publish(sendoff, vec![change.build_event(CHANGED)?]).await?;
    Ok(id)
}

/// Publishes `event_count` changes of [`BURST_ENTITIES`] in three statements. Returns their ids.
pub async fn publish_burst(
    sendoff: &Sendoff,
    transaction: &mut Transaction,
    event_count: u64,
) -> anyhow::Result<Vec<i64>> {
    let changes: Vec<_> = (0..event_count).map(|_| Change::new(fastrand::i64(BURST_ENTITIES))).collect();
    insert_changes(transaction, &changes, BURST_ENTITIES).await?;
    let events = changes.iter().map(|change| change.build_event(CHANGED)).collect::<Result<_, _>>()?;
    transaction.publish(sendoff, events).await?;
    Ok(changes.iter().map(|change| change.id).collect())
}

/// Locks `entities`, and inserts `changes` of them with increasing versions.
pub(super) async fn insert_changes(
    transaction: &mut Transaction,
    changes: &[Change],
    entities: RangeInclusive<i64>,
) -> anyhow::Result<()> {
    let (change_count, (first, last)) = (changes.len(), entities.into_inner());
    let update = format!("update entity set version = version + {change_count} where id between {first} and {last}");
    transaction.query(update).await?;
    let rows: Vec<_> = changes
        .iter()
        .zip(1..)
        .map(|(Change { id, entity, .. }, offset)| format!("({id}, {entity}, {offset})"))
        .collect();
    let insert = format!(
        "with burst (id, entity, version_offset) as (values {})
         insert into change select burst.id, entity.id, version - {change_count} + version_offset
         from burst join entity on entity.id = burst.entity",
        rows.join(",")
    );
    transaction.query(insert).await.map(drop)
}
