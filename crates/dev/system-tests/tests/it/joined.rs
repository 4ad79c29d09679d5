//! Publishing in a driver's own transaction, which takes the outbox whatever the routing.

use crate::support::*;
use sendoff::postgres::sqlx::{self, PgPool};

on!(postgres => sqlx_transaction_decides_for_its_events);
async fn sqlx_transaction_decides_for_its_events(db: &Db) -> Result<()> {
    let pool = PgPool::connect(&db.url).await?;
    for (round, routing) in ROUTINGS.into_iter().enumerate() {
        let app = db.open_app(routing).await?;
        for commit in [false, true] {
            let (sendoff, mut transaction) = (app.clone(), pool.begin().await?);
            let request = tokio::spawn(async move {
                sqlx::query("insert into effect (label) values ('order')").execute(&mut *transaction).await?;
                sendoff.publish_on_commit(&mut transaction, build_event("a")).await?;
                sendoff.publish_many_on_commit(&mut transaction, []).await?;
                sendoff.publish_many_on_commit(&mut transaction, ["b", "c"].map(build_event)).await?;
                sendoff.outbox().add_event_in(&mut transaction, build_event("d")).await?;
                anyhow::Ok(transaction)
            });
            let transaction = request.await??;
            assert_eq!(read_log_labels(&app).await?.concat(), "abcd".repeat(round));
            if commit { transaction.commit().await? } else { transaction.rollback().await? }
        }
        assert_eq!(read_log_labels(&app).await?.concat(), "abcd".repeat(round + 1));
        assert_eq!(db.list_effects().await?.len(), round + 1);
        assert_eq!(app.take_sent().await?, NO_LABELS);
    }
    Ok(())
}

on!(sqlite => rusqlite_transaction_decides_for_its_events);
async fn rusqlite_transaction_decides_for_its_events(db: &Db) -> Result<()> {
    for (round, routing) in ROUTINGS.into_iter().enumerate() {
        let app = db.open_app(routing).await?;
        for commit in [false, true] {
            let (sendoff, mut connection) = (app.clone(), db.connect_sqlite()?);
            // A thread with no async runtime.
            let request = std::thread::spawn(move || {
                let transaction = connection.transaction()?;
                transaction.execute("insert into effect (label) values ('order')", [])?;
                sendoff.publish_on_commit_blocking(&transaction, build_event("a"))?;
                sendoff.publish_many_on_commit_blocking(&transaction, [])?;
                sendoff.publish_many_on_commit_blocking(&transaction, ["b", "c"].map(build_event))?;
                sendoff.outbox().add_events_blocking(&transaction, [build_event("d")])?;
                anyhow::Ok(if commit { transaction.commit() } else { transaction.rollback() }?)
            });
            request.join().unwrap()?;
        }
        assert_eq!(read_log_labels(&app).await?.concat(), "abcd".repeat(round + 1));
        assert_eq!(db.list_effects().await?.len(), round + 1);
        assert_eq!(app.take_sent().await?, NO_LABELS);
    }
    Ok(())
}

on!(sqlite => transaction_of_another_database_is_refused);
async fn transaction_of_another_database_is_refused(db: &Db) -> Result<()> {
    let elsewhere = Db::memory().open_migrated().await?;
    let error =
        elsewhere.publish_on_commit_blocking(&db.connect_sqlite()?.transaction()?, build_event("lost")).unwrap_err();
    assert!(error.to_string().contains("another kind of database"), "{error}");
    assert_eq!(read_log_labels(&elsewhere).await?, NO_LABELS);
    Ok(())
}
