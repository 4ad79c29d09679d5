//! pgmq, installed as SQL, with a queue for each subscriber. It ships no worker, so the loop is ours.

use anyhow::Result;
use harness::{Contender, Event, Job, Tally, count, events, insert_order, postgres_pool, setting};
use pgmq::PGMQueueExt;
use sqlx09 as sqlx;
use std::{ops::Range, time::Duration};

struct Pgmq {
    pool: sqlx::PgPool,
    client: PGMQueueExt,
    queues: Vec<String>,
}

async fn consume(client: PGMQueueExt, queue: String, subscriber: usize, tally: &Tally) -> Result<()> {
    let (batch, poll) = (setting("PGMQ_BATCH", 1000), Duration::from_millis(setting("PGMQ_POLL_MS", 1)));
    loop {
        let messages = client.read_batch::<Event, serde_json::Value>(&queue, 30, batch).await?;
        if messages.is_empty() {
            tokio::time::sleep(poll).await;
            continue;
        }
        messages.iter().for_each(|message| tally.record(subscriber, message.message.id));
        let done: Vec<i64> = messages.iter().map(|message| message.msg_id).collect();
        client.delete_batch(&queue, &done).await?;
    }
}

impl Contender for Pgmq {
    async fn install(job: &Job) -> Result<()> {
        let Self { client, queues, .. } = Self::connect(job).await?;
        client.install_sql_from_embedded().await?;
        for queue in &queues {
            client.create(queue).await?;
        }
        Ok(())
    }

    async fn connect(job: &Job) -> Result<Self> {
        let pool = postgres_pool!(job);
        let queues = (0..job.subscribers).map(|number| format!("s{number}")).collect();
        Ok(Self { client: PGMQueueExt::new_with_pool(pool.clone()).await, pool, queues })
    }

    async fn write(&self, order: bool, ids: Range<u64>) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        if order {
            insert_order!(&mut *transaction);
        }
        let events = events(ids);
        for queue in &self.queues {
            match &events[..] {
                [event] => drop(self.client.send_with_cxn(queue, event, &mut *transaction).await?),
                events => drop(self.client.send_batch_with_cxn(queue, events, &mut *transaction).await?),
            }
        }
        Ok(transaction.commit().await?)
    }

    async fn stored(&self) -> Result<u64> {
        Ok(count!(&self.pool, "SELECT count(*) FROM pgmq.q_s0"))
    }

    async fn subscribe(&self, tally: &'static Tally) -> Result<()> {
        for (subscriber, queue) in self.queues.iter().enumerate() {
            let consumer = consume(self.client.clone(), queue.clone(), subscriber, tally);
            tokio::spawn(async move { consumer.await.expect("the consumer runs") });
        }
        Ok(())
    }

    async fn acknowledged(&self, _: u64) -> Result<bool> {
        for queue in &self.queues {
            let sql = sqlx::AssertSqlSafe(format!("SELECT EXISTS (SELECT FROM pgmq.q_{queue})"));
            if sqlx::query_scalar(sql).fetch_one(&self.pool).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn main() {
    harness::main::<Pgmq>()
}
