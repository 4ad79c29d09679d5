//! Runs a [`Script`] until its input is closed, and reports on its output, a line at a time.

use anyhow::{Context, Result};
use rustix::process::{Signal, getpid, kill_process};
use sendoff::{
    BusSubscriber, Envelope, HandlerError, HandlerResult, OffsetDateTime, Sendoff, Start, Subscriber, UnitOfWork,
    admin::Retention,
};
use sendoff_system_tests::{Role, Script};
use sendoff_test_harness::{build_event, execute_in_unit, fast_retries, get_label, record_effect};
use std::{
    io,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread::{self, JoinHandle},
    time::Duration,
};
use tokio::time::sleep;

const POLL: Duration = Duration::from_millis(10);

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_env_filter("sendoff=info").with_ansi(false).without_time().init();
    let script: Script = serde_json::from_str(&std::env::args().nth(1).context("give a script, as JSON")?)?;
    let input = thread::spawn(|| drop(io::copy(&mut io::stdin(), &mut io::sink())));
    match script.role {
        Role::Migrate => {
            print_ready();
            input.join().ok();
            sendoff::connect(&script.url).await?.migrate().await?;
        }
        Role::Prune => {
            let admin = sendoff::connect(&script.url).await?.admin();
            print_ready();
            while !input.is_finished() {
                admin.maintain(&Retention { events: Duration::ZERO, ..Retention::default() }).await?;
                sleep(POLL).await;
            }
        }
        Role::Write => {
            let sendoff = sendoff::connect(&script.url).await?;
            for _ in 0..8 {
                tokio::spawn(write_labels(sendoff.clone()));
            }
            print_ready();
            input.join().ok();
        }
        _ => run_worker(&script, &input).await?,
    }
    Ok(())
}

async fn write_labels(sendoff: Sendoff) -> Result<()> {
    loop {
        let label = sendoff::Uuid::new_v4().to_string();
        let write = async |unit: &mut UnitOfWork| {
            record_effect(unit, &label).await?;
            anyhow::Ok(sendoff.publish_on_commit(unit, build_event(&label)).await?)
        };
        sendoff.transact(write).await?;
        println!("committed {label}");
    }
}

fn print_ready() {
    println!("ready {}", OffsetDateTime::now_utc().unix_timestamp());
}

async fn run_worker(script: &Script, input: &JoinHandle<()>) -> Result<()> {
    let builder = match script.role {
        Role::Listen => Sendoff::builder().bus(sendoff::open_bus(&script.url).await?),
        _ => sendoff::builder(&script.url).await?,
    };
    // All nodes share a name, so that only the fence can tell them apart.
    let sendoff = builder.name("node").build()?;
    let mut worker = match script.role {
        Role::Listen => sendoff.worker().listen(BusSubscriber::new("main", handle)),
        _ => sendoff.worker().subscribe(build_subscriber(script)),
    };
    if let Some(lease) = script.lease {
        worker = worker.lease(lease);
    }
    let running = worker.grace(Duration::from_secs(1)).start().await?;
    print_ready();
    let mut was_healthy = true;
    while !input.is_finished() {
        if running.problem().is_none() != was_healthy {
            was_healthy = !was_healthy;
            println!("{}", if was_healthy { "healthy" } else { "unhealthy" });
        }
        sleep(POLL).await;
    }
    running.stop().await;
    sendoff.close().await;
    Ok(())
}

fn build_subscriber(script: &Script) -> Subscriber {
    let subscriber = match script.role {
        Role::Count => Subscriber::new("main", Start::Beginning, count).timeout(Duration::from_secs(3600)),
        Role::Transact => Subscriber::transactional("main", Start::Beginning, |unit, event| {
            Box::pin(async move {
                execute_in_unit(unit, "update tally set n = n + 1").await?;
                record_effect(unit, get_label(&event)).await?;
                handle(event).await
            })
        }),
        _ => Subscriber::new("main", Start::Beginning, handle),
    };
    subscriber.retry(fast_retries(script.attempts.unwrap_or(25)))
}

async fn act_on_type(event: &Envelope) -> HandlerResult {
    match event.event_type() {
        "hang" => std::future::pending().await,
        // An abort would leave a core file, and `exit` would flush half of a line that another thread is printing.
        "crash" => {
            kill_process(getpid(), Signal::KILL)?;
            std::future::pending().await
        }
        "slow" => sleep(POLL).await,
        "flaky" if sendoff::attempt() == Some(1) => return Err(HandlerError::retry("not yet")),
        _ => {}
    }
    Ok(())
}

async fn handle(event: Envelope) -> HandlerResult {
    act_on_type(&event).await?;
    println!("handled {}", get_label(&event));
    Ok(())
}

async fn count(event: Envelope) -> HandlerResult {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    act_on_type(&event).await?;
    let count = COUNT.fetch_add(1, Relaxed) + 1;
    if count.is_multiple_of(1000) {
        println!("counted {count}");
    }
    Ok(())
}
