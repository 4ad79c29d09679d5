//! The rig does to its servers what the fault tests rely on.

use sendoff_test_support::{PgBouncer, Postgres, Proxy, Redis, ScratchDatabase, dump, postgres_url, psql, restore};
use std::{
    io::{BufRead, BufReader, ErrorKind, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

struct Client(BufReader<TcpStream>);

impl Client {
    fn to(url: &str) -> Self {
        Self(BufReader::new(TcpStream::connect(url.trim_start_matches("redis://")).unwrap()))
    }

    fn ask(&mut self, command: &str) -> std::io::Result<String> {
        self.0.get_mut().write_all(format!("{command}\r\n").as_bytes())?;
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(line.trim_end().to_owned())
    }

    fn is_ignored(&mut self) -> bool {
        self.0.get_ref().set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        self.ask("PING").is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn postgres_recovers_from_a_crash_at_the_same_url() {
    let mut postgres = Postgres::start_with(&["work_mem=5MB"]);
    let url = postgres.url();
    psql(&url, "create table t as select 7 as n");
    postgres.crash();
    postgres.restart_with(&["default_transaction_read_only=on"]);
    assert!(postgres.log().contains("automatic recovery"));
    assert_eq!(psql(&url, "table t; show work_mem; show transaction_read_only; show fsync"), "7\n5MB\non\non");
    postgres.restart();
    assert_eq!(psql(&url, "show transaction_read_only"), "off");
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn scratch_database_can_be_copied_pooled_and_dropped() {
    let (original, copy) = (ScratchDatabase::new(), ScratchDatabase::new());
    original.psql("create table t as select 'é' as a, 2 as b");
    restore(&copy.url(), &dump(&original.url()));
    let pool = PgBouncer::start(&copy.url());
    assert_eq!(psql(&pool.url(), "table t"), "é|2");
    let count = format!("select count(*) from pg_database where datname = '{}'", copy.name());
    drop(copy);
    assert_eq!(psql(&postgres_url(), &count), "0");
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn redis_keeps_data_through_a_kill_only_if_asked() {
    for (args, kept) in [(&[][..], ":0"), (&["--appendonly", "yes", "--appendfsync", "always"], ":1")] {
        let mut redis = Redis::start_with(args);
        assert_eq!(Client::to(&redis.url()).ask("SET k v").unwrap(), "+OK");
        redis.restart();
        assert_eq!(Client::to(&redis.url()).ask("EXISTS k").unwrap(), kept);
    }
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn proxy_delays_swallows_and_cuts() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis.url());
    let (mut marked, mut other) = (Client::to(&proxy.url()), Client::to(&proxy.url()));
    proxy.delay(Duration::from_millis(20));
    let start = Instant::now();
    assert_eq!(marked.ask("EXISTS marker").unwrap(), ":0");
    assert!(start.elapsed() >= Duration::from_millis(40));
    proxy.delay(Duration::ZERO);

    assert_eq!(proxy.black_hole_senders_of("marker"), 1);
    assert!(marked.is_ignored());
    assert_eq!(other.ask("PING").unwrap(), "+PONG");

    proxy.black_hole();
    assert!(other.is_ignored() && Client::to(&proxy.url()).is_ignored());
    proxy.heal();
    let mut fresh = Client::to(&proxy.url());
    assert_eq!(fresh.ask("PING").unwrap(), "+PONG");

    proxy.cut();
    assert_eq!(fresh.ask("PING").unwrap_or_default(), "");
}
