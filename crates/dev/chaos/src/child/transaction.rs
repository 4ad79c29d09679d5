//! One interface over both ways to publish: in a unit of work, and in the driver's own transaction.

use crate::sql::{self, Engine, Rows, query_postgres, query_sqlite};
use sendoff::{Envelope, Sendoff, UnitOfWork, postgres::PostgresUnit, sqlite::SqliteUnit};
use tokio::task::block_in_place;

pub enum Transaction {
    Owned(UnitOfWork, Engine),
    Joined(sql::Transaction),
}

pub async fn query_unit(unit: &mut UnitOfWork, engine: Engine, sql: String) -> anyhow::Result<Rows> {
    Ok(match engine {
        Engine::Postgres => query_postgres(unit.postgres()?, sql).await?,
        Engine::Sqlite => unit.sqlite(move |connection| query_sqlite(connection, &sql)).await?,
    })
}

impl Transaction {
    pub async fn query(&mut self, sql: String) -> anyhow::Result<Rows> {
        match self {
            Self::Owned(unit, engine) => query_unit(unit, *engine, sql).await,
            Self::Joined(transaction) => transaction.query(sql).await,
        }
    }

    pub async fn publish(&mut self, sendoff: &Sendoff, events: Vec<Envelope>) -> Result<(), sendoff::Error> {
        match self {
            Self::Owned(unit, _) => sendoff.publish_many_on_commit(unit, events).await,
            Self::Joined(sql::Transaction::Postgres(own)) => sendoff.publish_many_on_commit(own, events).await,
            Self::Joined(sql::Transaction::Sqlite(own)) => {
                block_in_place(|| sendoff.publish_many_on_commit_blocking(own, events))
            }
        }
    }

    pub async fn savepoint(&mut self) -> anyhow::Result<()> {
        match self {
            Self::Owned(unit, _) => Ok(unit.savepoint().await?),
            Self::Joined(own) => own.query("savepoint step".to_owned()).await.map(drop),
        }
    }

    pub async fn release_savepoint(&mut self) -> anyhow::Result<()> {
        match self {
            Self::Owned(unit, _) => Ok(unit.release_savepoint().await?),
            Self::Joined(own) => own.query("release step".to_owned()).await.map(drop),
        }
    }

    pub async fn rollback_savepoint(&mut self) -> anyhow::Result<()> {
        match self {
            Self::Owned(unit, _) => Ok(unit.rollback_savepoint().await?),
            Self::Joined(own) => own.query("rollback to step".to_owned()).await.map(drop),
        }
    }

    pub async fn commit(self) -> anyhow::Result<()> {
        match self {
            Self::Owned(unit, _) => Ok(unit.commit().await?),
            Self::Joined(own) => own.commit().await,
        }
    }
}
