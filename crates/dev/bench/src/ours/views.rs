//! What an operator looks at, through the library, the command line and the dashboard, beside a long log.

use super::{
    command_line,
    contender::Ours,
    operations::{publish_all, timed, until_dead},
};
use anyhow::{Context, Result, ensure};
use sendoff::{
    Envelope, FailureFilter, HandlerError, Start, Subscriber,
    admin::{EventQuery, Retention},
};
use sendoff_bench_harness::{Event, Figures, Job, drain, figures};
use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, Stdio},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

const TRACEBACK: &str = r#"Traceback (most recent call last):
  File "/srv/app/handlers/orders.py", line 41, in handle_event
    charge_order(event["payload"])
  File "/srv/app/billing/charges.py", line 118, in charge_order
    raise ValueError(f"order {order_id} was refused")
"#;

/// Drains a backlog, adds a dead letter for every hundred events, and times the first call of each view.
pub async fn drain_then_view(ours: &Ours, job: &Job) -> Result<Figures> {
    static REFUSALS: AtomicU64 = AtomicU64::new(0);
    let mut measured = drain(ours, job).await?;
    let (sendoff, dead) = (&ours.sendoff, job.events.div_ceil(100));
    let subscriber = Subscriber::new("broken", Start::Now, |event| async move {
        REFUSALS.fetch_add(1, Relaxed);
        Err(HandlerError::permanent(format!(
            "{TRACEBACK}ValueError: order {} was refused",
            event.decode::<Event>()?.id
        )))
    });
    let worker = sendoff.worker().subscribe(subscriber).start().await?;
    publish_all(ours, dead, |id| {
        Ok(Envelope::builder("order.refused", &Event::new(id)).key(format!("refused-{id}")).build()?)
    })
    .await?;
    until_dead(ours, dead, &REFUSALS).await?;
    worker.stop().await;
    // Status is dearest for a consumer with the whole log ahead of it.
    let _ = sendoff.checkpoints().save_position("laggard", 1).await?;

    let (admin, dlq, all) = (sendoff.admin(), sendoff.dlq(), FailureFilter::default());
    let middle = sendoff.outbox().read(job.events / 2, 1).await?.pop().context("the log is empty")?.event;
    let newest = format!("order {} was", dead - 1);
    let search = FailureFilter { error_contains: Some(newest.clone()), ..all.clone() };
    let (_, status_ms) = timed(admin.status()).await?;
    let (event, event_ms) = timed(admin.event(middle.event_id())).await?;
    let (page, list_ms) = timed(dlq.get_failed_events(&all, 50)).await?;
    let (found, search_ms) = timed(dlq.get_failed_events(&search, 50)).await?;
    let (counted, count_ms) = timed(dlq.count(&all)).await?;
    let answers = (event.is_some(), page.len() as u64, found.len(), counted);
    ensure!(answers == (true, dead.min(50), 1, dead), "look-up, list, search and count gave {answers:?}");

    let key = middle.key().context("the backlog has no keys")?;
    measured.extend(time_searches(ours, &middle, dead).await?);

    let id = middle.event_id().to_string();
    // The log may have pushed the executable out of the page cache, and reading it from disk is no part of a view.
    std::fs::read(command_line::sendoff(job, &[])?.get_program())?;
    let command =
        |arguments: &[&str], expected| time_until_output(&arguments.join(" "), expected, || run(job, arguments));
    let commands = [
        command(&["status"], "laggard")?,
        command(&["event", "show", &id], Event::TYPE)?,
        command(&["event", "list", "--key", key], Event::TYPE)?,
        command(&["dlq", "errors"], "was refused")?,
        command(&["dlq", "list", "--json", "--error", &newest], "was refused")?,
    ];
    let (first_id, cause) = (page[0].id, sendoff::admin::identify_cause(page[0].error.as_deref().unwrap_or_default()));
    let dashboard = Dashboard::start(job)?;
    let page = |path: &str, expected| time_until_output(&format!("/{path}"), expected, || dashboard.get(path));
    let pages = [
        page("", "laggard")?,
        page("subscribers", "laggard")?,
        page(&format!("event?id={id}"), Event::TYPE)?,
        page(&format!("dead-letters?error={}", newest.replace(' ', "+")), "was refused")?,
        page("dead-letters?error=absent", "Nothing here")?,
        page("subscriber?subscriber=laggard", "laggard")?,
        page("events", "order.refused")?,
        page("events?type=absent", "Events")?,
        page(&format!("events?key={key}"), Event::TYPE)?,
        page(&format!("key?key={key}"), Event::TYPE)?,
        page("errors", "was refused")?,
        page("dead-letters", "was refused")?,
        page(&format!("dead-letters?cause={cause}"), "was refused")?,
        page(&format!("dead-letter?id={first_id}"), "was refused")?,
        page("replay", "was refused")?,
        page(&format!("replay?cause={cause}"), "was refused")?,
        // By now the sampler has grouped the errors, which the first load of the overview does not wait for.
        page("overview", "Latest error")?,
    ];
    measured.extend(figures([
        ("status_ms", status_ms),
        ("event_ms", event_ms),
        ("list_ms", list_ms),
        ("search_ms", search_ms),
        ("count_ms", count_ms),
        ("command_ms", commands.into_iter().fold(0.0, f64::max)),
        ("page_ms", pages.into_iter().fold(0.0, f64::max)),
    ]));
    Ok(measured)
}

/// Completes the search index, and times each kind of search for `event`, and the grouping of the dead letters.
async fn time_searches(ours: &Ours, event: &Envelope, dead_count: u64) -> Result<Figures> {
    let admin = ours.sendoff.admin();
    let (_, indexing_ms) = timed(admin.maintain(&Retention::default())).await?;
    let mut measured = figures([("indexing_ms", indexing_ms)]);
    for (name, query) in [
        ("key_search_ms", EventQuery { key: event.key().map(str::to_owned), ..EventQuery::default() }),
        ("request_search_ms", EventQuery { request_id: event.request_id(), ..EventQuery::default() }),
        ("scan_ms", EventQuery { tenant_id: Some("absent".into()), ..EventQuery::default() }),
    ] {
        let (page, millis) = timed(admin.search_events(&query)).await?;
        let is_found = page.events.iter().any(|found| found.event == *event);
        ensure!(is_found == query.tenant_id.is_none(), "{query:?} found {} events", page.events.len());
        measured.extend(figures([(name, millis)]));
    }
    let (groups, errors_ms) = timed(admin.group_errors(&FailureFilter::default())).await?;
    ensure!(groups.len() == 1 && groups[0].count == dead_count, "the dead letters were grouped as {groups:?}");
    measured.extend(figures([("errors_ms", errors_ms)]));
    Ok(measured)
}

/// The milliseconds that it takes to get the text of `view`, which must hold `expected`.
fn time_until_output(view: &str, expected: &str, get_text: impl FnOnce() -> Result<String>) -> Result<f64> {
    let start = Instant::now();
    let text = get_text()?;
    let millis = start.elapsed().as_secs_f64() * 1e3;
    ensure!(text.contains(expected), "{view} lacks {expected:?}: {text}");
    eprintln!("{millis:7.1} ms  {view}");
    Ok(millis)
}

fn run(job: &Job, arguments: &[&str]) -> Result<String> {
    Ok(String::from_utf8(command_line::sendoff(job, arguments)?.output()?.stdout)?)
}

struct Dashboard {
    process: Child,
    address: String,
}

impl Dashboard {
    fn start(job: &Job) -> Result<Self> {
        let mut command = command_line::sendoff(job, &["dashboard", "--json", "--listen", "127.0.0.1:0"])?;
        let process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut dashboard = Self { process, address: String::new() };
        let mut line = String::new();
        BufReader::new(dashboard.process.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
        let said: serde_json::Value = serde_json::from_str(&line).context("the dashboard did not start")?;
        dashboard.address = url::Url::parse(said["url"].as_str().unwrap_or_default())?.authority().to_owned();
        Ok(dashboard)
    }

    fn get(&self, path: &str) -> Result<String> {
        let (mut stream, mut page) = (TcpStream::connect(&self.address)?, String::new());
        stream.write_all(format!("GET /{path} HTTP/1.0\r\nHost: {}\r\n\r\n", self.address).as_bytes())?;
        stream.read_to_string(&mut page)?;
        Ok(page)
    }
}

impl Drop for Dashboard {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
