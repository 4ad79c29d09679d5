//! Creating the tables.

use crate::support::*;
use sqlx::{AssertSqlSafe, Connection, migrate::Migrator};

async fn describe_schema(db: &Db) -> Result<Vec<String>> {
    if db.is_sqlite() {
        return db.query_column("select name || coalesce(sql, '') from sqlite_schema order by 1").await;
    }
    // The rest holds times, transaction ids and pg_dump's own random keys.
    let is_definition = |line: &&str| ["CREATE", "ALTER", "    "].iter().any(|start| line.starts_with(start));
    Ok(sendoff_test_support::dump(&db.url).lines().filter(is_definition).map(String::from).collect())
}

async fn expect_delivery(sendoff: &Sendoff) -> Result<()> {
    let probe = Probe::default();
    sendoff.worker().subscribe(probe.main()).run_until_idle().await?;
    assert_eq!(probe.labels(), ["first"]);
    Ok(())
}

on!(sqlite, postgres => racing_migrations_leave_one_correct_schema_though_one_is_killed);
async fn racing_migrations_leave_one_correct_schema_though_one_is_killed(db: &Db) -> Result<()> {
    let reference = if db.is_sqlite() { Db::sqlite() } else { Db::postgres() };
    reference.open().await?.migrate().await?;
    let script = Script::for_store(db, Role::Migrate);
    let mut nodes = futures_util::future::try_join_all((0..16).map(|_| Node::start(&script))).await?;
    nodes.iter_mut().for_each(Node::close_input);
    wait_until("one has reached the database", async || match db.url.strip_prefix("sqlite://") {
        Some(path) => Ok(std::fs::exists(path)?),
        None => {
            let working = "select from pg_stat_activity where datname = current_database() and backend_xid is not null";
            let begun = format!("select 1 where exists ({working}) or to_regnamespace('sendoff') is not null");
            Ok(!db.query_column(&begun).await?.is_empty())
        }
    })
    .await?;
    drop(nodes.remove(0));
    for node in &mut nodes {
        node.stop().await?;
    }
    assert_eq!(describe_schema(db).await?, describe_schema(&reference).await?);
    let sendoff = db.open().await?;
    publish(&sendoff, [build_event("first")]).await?;
    expect_delivery(&sendoff).await
}

on!(postgres => applications_sqlx_migrations_run_before_and_after_ours);
async fn applications_sqlx_migrations_run_before_and_after_ours(db: &Db) -> Result<()> {
    let (directory, sendoff) = (tempfile::tempdir()?, db.open().await?);
    for version in 1..=2 {
        std::fs::write(directory.path().join(format!("{version}_own.sql")), format!("create table own_{version} ()"))?;
        Migrator::new(directory.path()).await?.run(&mut db.connect_postgres().await?).await?;
        sendoff.migrate().await?;
    }
    assert_eq!(db.query_column("select version from _sqlx_migrations order by 1").await?, ["1", "2"]);
    publish(&sendoff, [build_event("first")]).await?;
    expect_delivery(&sendoff).await
}

on!(sqlite, postgres => transaction_that_applies_the_printed_schema_can_publish);
async fn transaction_that_applies_the_printed_schema_can_publish(db: &Db) -> Result<()> {
    let (sendoff, sql) = (db.open().await?, sendoff::migration_sql(&db.url)?);
    if db.is_postgres() {
        let mut connection = db.connect_postgres().await?;
        let mut transaction = connection.begin().await?;
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *transaction).await?;
        sendoff.publish_on_commit(&mut transaction, build_event("first")).await?;
        transaction.commit().await?;
    } else {
        let mut connection = db.connect_sqlite()?;
        let transaction = connection.transaction()?;
        transaction.execute_batch(&format!("pragma user_version = 41; {sql}"))?;
        sendoff.publish_on_commit_blocking(&transaction, build_event("first"))?;
        transaction.commit()?;
    }
    sendoff.migrate().await?;
    if db.is_sqlite() {
        // Migration tools for SQLite keep their version there.
        assert_eq!(db.query_column("select user_version || '' from pragma_user_version").await?, ["41"]);
    }
    expect_delivery(&sendoff).await
}
