//! The time from the publishing transaction to the handler, under a light and steady load.

use crate::{Contender, Figures, Job, Step, Tally, figures, settle, tally::now_nanos};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::{process::Stdio, sync::Arc, time::Duration};
use tokio::{
    process::Command,
    time::{Instant, sleep, sleep_until},
};

/// These take the first second, whatever the job's rate.
const WARM_UP_EVENTS: u32 = 200;

/// When a transaction began and when its commit returned, in Unix nanoseconds.
#[derive(Serialize, Deserialize)]
pub(crate) struct TransactionTimes {
    began_at: u64,
    committed_at: u64,
}

/// Measures latency for the job's seconds: over the whole run, and in its first and last minute (or half).
pub async fn latency<C: Contender>(contender: &Arc<C>, job: &Job) -> Result<Figures> {
    let events = u64::from(WARM_UP_EVENTS) + ((f64::from(job.events_per_second) * job.seconds) as u64).max(2);
    let tally = Tally::new(events, 1, None).timed().leak();
    contender.subscribe(tally).await?;
    // Several systems return before they listen, and offer nothing to wait on.
    sleep(Duration::from_millis(300)).await;
    let producer_job = Job { step: Step::Produce, events, ..job.clone() };
    let transactions = match job.step {
        Step::LatencyApart => produce_apart(&producer_job).await?,
        _ => produce(contender, &producer_job).await?,
    };
    settle(&**contender, tally).await?;
    let measure_from = |get_start: fn(&TransactionTimes) -> u64| -> Vec<f64> {
        let waits = transactions.iter().map(get_start).zip(tally.handled_at()).skip(WARM_UP_EVENTS as usize);
        waits.map(|(start, handled_at)| handled_at.saturating_sub(start) as f64 / 1e6).collect()
    };
    let (millis, commit_millis) = (measure_from(|times| times.began_at), measure_from(|times| times.committed_at));
    let minute = (60 * job.events_per_second as usize).min(millis.len() / 2);
    Ok(figures([
        ("p50_ms", percentile(&millis, 50)),
        ("p99_ms", percentile(&millis, 99)),
        ("commit_p50_ms", percentile(&commit_millis, 50)),
        ("commit_p99_ms", percentile(&commit_millis, 99)),
        ("first_minute_p50_ms", percentile(&millis[..minute], 50)),
        ("last_minute_p50_ms", percentile(&millis[millis.len() - minute..], 50)),
        ("first_minute_p99_ms", percentile(&millis[..minute], 99)),
        ("last_minute_p99_ms", percentile(&millis[millis.len() - minute..], 99)),
        ("duplicates", tally.duplicates() as f64),
    ]))
}

/// Publishes the job's events on a schedule that a slow commit does not hold up.
pub(crate) async fn produce<C: Contender>(contender: &Arc<C>, job: &Job) -> Result<Vec<TransactionTimes>> {
    let mut due_at = Instant::now();
    let mut transactions = Vec::new();
    for id in 0..job.events {
        due_at +=
            Duration::from_secs(1) / if id < WARM_UP_EVENTS.into() { WARM_UP_EVENTS } else { job.events_per_second };
        sleep_until(due_at).await;
        let contender = contender.clone();
        transactions.push(tokio::spawn(async move {
            let began_at = now_nanos();
            contender.write(true, id..id + 1).await.map(|()| TransactionTimes { began_at, committed_at: now_nanos() })
        }));
    }
    let mut times = Vec::new();
    for transaction in transactions {
        times.push(transaction.await??);
    }
    // A notifier that coalesces has yet to announce the last commit.
    sleep(Duration::from_millis(200)).await;
    Ok(times)
}

/// Runs `job` in a second process, from which no shortcut in memory reaches the subscriber.
async fn produce_apart(job: &Job) -> Result<Vec<TransactionTimes>> {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    arguments.pop();
    let mut producer = Command::new(std::env::current_exe()?);
    producer.args(arguments).arg(serde_json::to_string(job)?).stdout(Stdio::piped()).kill_on_drop(true);
    let output = producer.spawn()?.wait_with_output().await?;
    ensure!(output.status.success(), "the publishing process failed");
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// The value that `percent` of `values` lie below, interpolated between neighbours. Panics if there are none.
pub fn percentile(values: &[f64], percent: u8) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() - 1) as f64 * f64::from(percent) / 100.0;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}
