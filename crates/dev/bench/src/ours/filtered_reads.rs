//! What a subscriber reads from the database when it needs only some types, or shares its lanes among workers.

use super::{contender::Ours, payloads::Document};
use anyhow::Result;
use sendoff::{Envelope, Start, Subscriber, admin::ResetTo};
use sendoff_bench_harness::{Event, Figures, Job, Tally, figures, settle};
use sendoff_test_support::Proxy;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use std::time::Instant;

const SUBSCRIBER: &str = "reader";

/// One subscriber drains the backlog.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FilteredReads {
    /// Each has its own connections, as in a process of its own.
    pub worker_count: usize,
    /// The events are documents of this many types, and the subscriber takes every type or only the first.
    pub document_types: Option<(u64, TypeSelection)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum TypeSelection {
    All,
    First,
}

impl FilteredReads {
    /// Drains twice, because the proxy that counts the bytes would add to the time.
    pub async fn run(self, ours: &Ours, job: &Job) -> Result<Figures> {
        let unused_tally = Tally::new(0, 1, None).leak();
        ours.sendoff.worker().subscribe(self.build_subscriber(unused_tally)).start().await?.stop().await;
        let seconds = self.drain_backlog(ours, &job.url, job.events).await?;
        let proxy = Proxy::start(&job.url);
        self.drain_backlog(ours, &proxy.url(), job.events).await?;
        Ok(figures([("seconds", seconds), ("received_mb", proxy.count_server_bytes() as f64 / 1e6)]))
    }

    /// The subscriber gets each event whose id is a multiple of this.
    fn get_id_step(self) -> u64 {
        if let Some((type_count, TypeSelection::First)) = self.document_types { type_count } else { 1 }
    }

    fn build_subscriber(self, tally: &'static Tally) -> Subscriber {
        let handle = move |event: Envelope| async move {
            let id = match self.document_types {
                Some(_) => event.decode::<Document<IgnoredAny>>()?.id,
                None => event.decode::<Event>()?.id,
            };
            tally.record(0, id / self.get_id_step());
            Ok(())
        };
        Subscriber::new(SUBSCRIBER, Start::Now, handle).types([if self.get_id_step() > 1 { "shop0.*" } else { "*" }])
    }

    /// Returns the seconds from resuming the subscriber until the store has its progress.
    async fn drain_backlog(self, ours: &Ours, url: &str, event_count: u64) -> Result<f64> {
        let (admin, tally) =
            (ours.sendoff.admin(), Tally::new(event_count.div_ceil(self.get_id_step()), 1, None).leak());
        admin.pause(SUBSCRIBER).await?;
        admin.reset(SUBSCRIBER, ResetTo::Beginning).await?;
        let mut workers = Vec::new();
        for _ in 0..self.worker_count {
            let sendoff = sendoff::connect(url).await?;
            workers.push((sendoff.worker().subscribe(self.build_subscriber(tally)).start().await?, sendoff));
        }
        let started_at = Instant::now();
        admin.resume(SUBSCRIBER).await?;
        let (_, acknowledged_at) = settle(ours, tally).await?;
        for (worker, sendoff) in workers {
            worker.stop().await;
            sendoff.close().await;
        }
        Ok((acknowledged_at - started_at).as_secs_f64())
    }
}
