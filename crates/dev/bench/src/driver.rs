//! Gives every run a scratch database and fresh processes, and interleaves the contenders round by round.

use crate::{
    AS_CONTENDER, Args,
    catalogue::{Entrant, Group, Store, Workload},
    comparison::Run,
    ours::REDIS_URL_VAR,
    report::number,
};
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use sendoff_bench_harness::{Figures, Job, Step};
use sendoff_test_support::{Postgres, Proxy, Redis, ScratchDatabase, psql};
use std::{
    cell::OnceCell,
    collections::BTreeMap,
    env, fs,
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

const POSTGRES_URL_VAR: &str = "SENDOFF_BENCH_POSTGRES_URL";
/// The directory with the peers' programs.
const PEERS_VAR: &str = "SENDOFF_BENCH_PEERS";
const ORDERS: &str = "CREATE TABLE orders (id bigserial PRIMARY KEY, customer bigint NOT NULL, total bigint NOT NULL)";
const SETTINGS: &str = "SELECT string_agg(name || '=' || current_setting(name), ', ') FROM pg_settings WHERE name IN \
    ('server_version', 'fsync', 'synchronous_commit', 'full_page_writes', 'shared_buffers', 'max_wal_size')";

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub struct Measured {
    /// The hardware and the settings.
    pub conditions: BTreeMap<&'static str, String>,
    pub runs: Vec<Run>,
}

/// Starts each server when it is first needed.
struct Driver<'a> {
    args: &'a Args,
    postgres: OnceCell<(String, Option<Postgres>)>,
    redis: OnceCell<(String, Option<Redis>)>,
}

pub fn measure(workloads: &[Workload], args: &Args) -> Result<Measured> {
    // An error, unlike the signal itself, lets destructors stop the servers.
    ctrlc::set_handler(|| INTERRUPTED.store(true, Relaxed))?;
    let driver = Driver { args, postgres: OnceCell::new(), redis: OnceCell::new() };
    let mut runs = Vec::new();
    for workload in workloads {
        for round in 1..=args.rounds.unwrap_or(if workload.group == Group::Long { 1 } else { 3 }) {
            let mut entrants: Vec<_> = workload.entrants.iter().collect();
            // So that no one always follows the same neighbour.
            if round % 2 == 0 {
                entrants.reverse();
            }
            for entrant in entrants {
                let outcome = driver.run(workload.store, entrant).map_err(|error| format!("{error:#}"));
                ensure!(!INTERRUPTED.load(Relaxed), "interrupted");
                let (error, figures) = (outcome.clone().err(), outcome.unwrap_or_default());
                let shown: String = figures.iter().map(|(name, &value)| format!(" {name}={}", number(value))).collect();
                eprintln!("{} {} #{round}: {}", workload.name, entrant.name, error.as_deref().unwrap_or(shown.trim()));
                let (workload, is_peer) = (workload.name.clone(), entrant.peer.is_some());
                runs.push(Run { workload, contender: entrant.name, is_peer, round, figures, error });
            }
        }
    }
    Ok(Measured { conditions: driver.conditions(), runs })
}

impl Driver<'_> {
    fn postgres(&self) -> &str {
        let start = || Postgres::start_with(&["shared_buffers=1GB", "max_wal_size=8GB", "max_connections=200"]);
        &self.postgres.get_or_init(|| given_or_started(POSTGRES_URL_VAR, start, Postgres::url)).0
    }

    fn redis(&self) -> &str {
        &self.redis.get_or_init(|| given_or_started(REDIS_URL_VAR, Redis::start, Redis::url)).0
    }

    fn run(&self, store: Store, entrant: &Entrant) -> Result<Figures> {
        let directory = tempfile::tempdir()?;
        let counting = || Postgres::start_with(&["shared_preload_libraries=pg_stat_statements"]);
        let own_server = (store == Store::CountingPostgres).then(counting);
        let database = (!matches!(store, Store::Sqlite | Store::Memory)).then(|| match &own_server {
            Some(server) => ScratchDatabase::on(&server.url()),
            None => ScratchDatabase::on(self.postgres()),
        });
        let proxy = database.as_ref().filter(|_| store == Store::DistantPostgres).map(|it| Proxy::start(&it.url()));
        proxy.iter().for_each(|proxy| proxy.delay(Duration::from_millis(1)));
        let url = match (&proxy, &database) {
            (Some(proxy), _) => proxy.url(),
            (_, Some(database)) => database.url(),
            _ if store == Store::Sqlite => format!("sqlite://{}/bench.db?mode=rwc", directory.path().display()),
            _ => "memory://".to_owned(),
        };
        let sql = |sql: &str| database.as_ref().map(|database| database.psql(sql));
        let wal = || sql("SELECT pg_current_wal_lsn() - '0/0'").and_then(|bytes| bytes.parse::<f64>().ok());
        let step = |step, wrap: Option<&str>| {
            let mut command = command(entrant, step, wrap)?;
            command.env(Job::URL_VAR, &url);
            command.envs((store == Store::PostgresAndRedis).then(|| (REDIS_URL_VAR, self.redis())));
            figures_of(&mut command).with_context(|| format!("in the step {step:?}"))
        };

        let mut figures = step(Step::Install, None)?;
        sql(&format!("{ORDERS}; CHECKPOINT"));
        let mut marks = [wal(), None, None];
        if entrant.job.step == Step::Drain {
            figures.extend(step(Step::Preload, None)?);
            marks[1] = wal();
            sql("ANALYZE");
            marks[2] = wal();
        }
        figures.extend(step(entrant.job.step, self.args.wrap.as_deref())?);
        if let ([Some(empty), Some(loaded), Some(analyzed)], Some(drained)) = (marks, wal()) {
            figures.insert("wal_bytes".into(), (loaded - empty + drained - analyzed) / entrant.job.events as f64);
        }
        Ok(figures)
    }

    fn conditions(&self) -> BTreeMap<&'static str, String> {
        let field = |file, name| {
            let text = fs::read_to_string(file).unwrap_or_default();
            let value = text.lines().find(|line| line.starts_with(name)).and_then(|line| line.split_once(':'));
            value.map_or("unknown".to_owned(), |(_, value)| value.trim().to_owned())
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let (cpu, memory) = (field("/proc/cpuinfo", "model name"), field("/proc/meminfo", "MemTotal"));
        let rounds = self.args.rounds.map_or("3 (1 for soak and backlog)".to_owned(), |rounds| rounds.to_string());
        let mut conditions = BTreeMap::from([
            ("Command", env::args().skip(1).fold("cargo xtask bench".to_owned(), |line, word| line + " " + &word)),
            ("Hardware", format!("{cores} cores of {cpu}, {memory} of memory, {}", env::consts::OS)),
            ("Rounds", format!("{rounds}, interleaved; medians; sizes × {}", self.args.scale)),
            ("SQLite", "WAL, synchronous=FULL".to_owned()),
            ("Settings", "256-byte JSON unless a row differs, decoded; pools of 20, or 68 for 64 writers".to_owned()),
        ]);
        conditions.extend(self.postgres.get().map(|(url, _)| ("PostgreSQL", psql(url, SETTINGS))));
        conditions
    }
}

fn given_or_started<S>(variable: &str, start: impl Fn() -> S, url: impl Fn(&S) -> String) -> (String, Option<S>) {
    env::var(variable).map(|url| (url, None)).unwrap_or_else(|_| {
        let server = start();
        (url(&server), Some(server))
    })
}

fn command(entrant: &Entrant, step: Step, wrap: Option<&str>) -> Result<Command> {
    let program = match entrant.peer {
        None => env::current_exe()?,
        Some(peer) => {
            let directory = env::var_os(PEERS_VAR).context("the peers are built by `cargo xtask bench --peers`")?;
            std::path::Path::new(&directory).join(peer.program)
        }
    };
    let mut words = wrap.unwrap_or_default().split_whitespace().map(AsRef::as_ref).chain([program.as_os_str()]);
    let mut command = Command::new(words.next().expect("there is at least the program"));
    let job = Job { step, setup: serde_json::to_value(&entrant.setup)?, ..entrant.job.clone() };
    command.args(words).arg(AS_CONTENDER).arg(serde_json::to_string(&job)?);
    Ok(command)
}

/// A contender prints one short line, so its pipe cannot fill while we wait.
fn figures_of(command: &mut Command) -> Result<Figures> {
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = spawned.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    while child.try_wait()?.is_none() {
        if INTERRUPTED.load(Relaxed) {
            kill_process(Pid::from_child(&child), Signal::TERM)?;
        }
        thread::sleep(Duration::from_millis(25));
    }
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "the contender failed ({}); its error is on stderr", output.status);
    serde_json::from_slice(&output.stdout).context("the contender printed no figures")
}
