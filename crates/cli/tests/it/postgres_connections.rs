//! URLs, TLS and libpq's environment. These run the binary, because only a new process has an environment of its own.

use crate::support::*;
use sendoff_test_support::*;
use std::{fs, os::unix::fs::PermissionsExt};

/// A server that accepts only TLS, with the certificate `server.crt`. `other.crt` is unrelated.
struct TlsServer {
    server: Postgres,
    port: String,
}

impl TlsServer {
    /// `authentication` is the method of `pg_hba.conf`.
    fn start(authentication: &str) -> Self {
        let mut server = Postgres::start();
        let port = psql(&server.url(), "show port");
        psql(&server.url(), "alter role postgres password 'hunter2:#'");
        let rule = format!("hostssl all all 127.0.0.1/32 {authentication}\n");
        fs::write(psql(&server.url(), "show hba_file"), rule).unwrap();
        server.create_certificate("server");
        server.create_certificate("other");
        server.restart_with(&[
            "ssl=on",
            "ssl_cert_file=../server.crt",
            "ssl_key_file=../server.key",
            "ssl_ca_file=../other.crt",
        ]);
        Self { server, port }
    }

    /// Runs `migrate` with every log enabled, in the server's directory, which is also `HOME`. The system's only root
    /// certificate is `other.crt`, unless `environment` sets `SSL_CERT_FILE`.
    fn run_migrate(&self, url: &str, environment: &[(&str, &str)]) -> Outcome {
        let (cli, directory) = (Cli::with_url(&url.replace("PORT", &self.port)), self.server.get_directory());
        let process = cli.start_with(&["migrate"], |command| {
            command.current_dir(directory).env("HOME", directory).env("RUST_LOG", "trace");
            command.env_remove("SSL_CERT_DIR").env("SSL_CERT_FILE", "other.crt").envs(environment.iter().copied())
        });
        let outcome = process.finish();
        assert!(!outcome.stderr.contains("hunter2"), "{}", outcome.stderr);
        outcome
    }

    /// `expected` is `Ok`, or a part of the error.
    #[track_caller]
    fn assert_outcome(&self, query: &str, environment: &[(&str, &str)], expected: Result<(), &str>) {
        let outcome = self.run_migrate(&format!("postgres://postgres@127.0.0.1:PORT/postgres?{query}"), environment);
        assert_eq!(outcome.code, Some(expected.is_err().into()), "{query} {environment:?}: {}", outcome.stderr);
        assert_contains(outcome.stderr.lines().last().unwrap(), &[expected.err().unwrap_or("up to date")]);
    }
}

const SYSTEM_TRUSTS_SERVER: &[(&str, &str)] = &[("SSL_CERT_FILE", "server.crt")];

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn root_file_is_checked_in_every_mode_that_requires_tls_and_replaces_the_system_roots() {
    let server = TlsServer::start("trust");
    for mode in ["sslmode=require", "sslmode=verify-ca", "sslmode=verify-full", "ssl=true"] {
        server.assert_outcome(&format!("{mode}&sslrootcert=server.crt"), &[], Ok(()));
        for environment in [&[], SYSTEM_TRUSTS_SERVER] {
            for file in ["other.crt", "server.key", "missing.crt"] {
                server.assert_outcome(&format!("{mode}&sslrootcert={file}"), environment, Err("`sslrootcert`"));
            }
        }
    }
    server.assert_outcome("sslmode=require", &[("PGSSLROOTCERT", "other.crt")], Err("`sslrootcert`"));

    let directory = server.server.get_directory();
    fs::create_dir(directory.join(".postgresql")).unwrap();
    fs::copy(directory.join("other.crt"), directory.join(".postgresql/root.crt")).unwrap();
    server.assert_outcome("sslmode=require", SYSTEM_TRUSTS_SERVER, Err("root.crt"));
    server.assert_outcome("sslrootcert=system", SYSTEM_TRUSTS_SERVER, Ok(()));

    fs::write(directory.join(".postgresql/root.crl"), "").unwrap();
    server.assert_outcome("sslmode=verify-full&sslrootcert=server.crt", &[], Err("`sslcrl`"));
    server.assert_outcome("sslmode=prefer", &[], Ok(()));
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn password_keeps_its_plus_signs_and_no_character_of_it_is_printed() {
    let server = TlsServer::start("scram-sha-256");
    let url = format!("{}?password=hunter2%3A%23", server.server.url());
    psql(&url, "alter role postgres password 'hunter2+x'");
    server.assert_outcome("password=hunter2+x", &[], Ok(()));
    let outcome = server.run_migrate("postgres://postgres:a%F0%9F%98%80@127.0.0.1:PORT/postgres", &[]);
    assert!(outcome.stderr.contains("user name or password") && !outcome.stderr.contains('😀'), "{}", outcome.stderr);
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn host_name_is_verified_whenever_the_system_roots_are_trusted() {
    let server = TlsServer::start("trust");
    let other_name = "host=localhost&hostaddr=127.0.0.1";
    for query in ["sslmode=verify-ca", "sslmode=verify-full&ssl=true", "sslrootcert=system", "sslaccept=strict"] {
        server.assert_outcome(query, SYSTEM_TRUSTS_SERVER, Ok(()));
        server.assert_outcome(query, &[], Err("TLS with PostgreSQL"));
        server.assert_outcome(&format!("{query}&{other_name}"), SYSTEM_TRUSTS_SERVER, Err("not valid for name"));
    }
    server.assert_outcome("", &[("PGSSLROOTCERT", "system"), SYSTEM_TRUSTS_SERVER[0]], Ok(()));

    let query = format!("sslmode=verify-ca&sslrootcert=server.crt&{other_name}");
    server.assert_outcome(&query, &[], Err("`sslmode=verify-ca`"));
    server.assert_outcome(&query, SYSTEM_TRUSTS_SERVER, Ok(()));
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn client_certificate_is_sent_and_its_absence_is_named() {
    let server = TlsServer::start("trust clientcert=verify-ca");
    for mode in ["allow", "prefer", "verify-full&sslrootcert=server.crt"] {
        server.assert_outcome(&format!("sslmode={mode}&sslcert=other.crt&sslkey=other.key"), &[], Ok(()));
    }
    server.assert_outcome("sslcert=other.crt&sslkey=missing.key", &[], Err("cannot read `sslkey`"));
    server.assert_outcome("sslmode=require", &[], Err("`sslcert`"));
    server.assert_outcome("sslmode=disable", &[], Err("`sslmode`"));
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn request_for_protection_never_connects_to_a_server_without_tls() {
    let server = Postgres::start();
    for query in ["ssl=true", "requiressl=1", "sslmode=require", "sslrootcert=system", "sslaccept=strict"] {
        let error = Cli::with_url(&format!("{}?{query}", server.url())).fails(&["migrate"]);
        assert_contains(&error, &["does not support TLS"]);
    }
    for (variable, value, expected) in [
        ("PGSSLMODE", "require", "does not support TLS"),
        ("PGREQUIRESSL", "1", "does not support TLS"),
        ("PGSSLMODE", "verify_full", "PGSSLMODE"),
        ("PGCHANNELBINDING", "require", "PGCHANNELBINDING"),
        ("PGREQUIREAUTH", "scram-sha-256", "PGREQUIREAUTH"),
    ] {
        let cli = Cli::with_url(&server.url());
        let error = cli.start_with(&["migrate"], |command| command.env(variable, value)).finish().failed();
        assert_contains(&error, &[expected]);
    }
}

/// Each provider's parameters, on a local server.
#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn provider_urls_work_or_are_refused_by_parameter_name() {
    let server = TlsServer::start("scram-sha-256");
    for (query, expected) in [
        // RDS
        ("sslmode=verify-full&sslrootcert=./server.crt", Ok(())),
        // Neon
        ("sslmode=require&connect_timeout=15", Ok(())),
        ("sslmode=require&channel_binding=require", Err("`channel_binding`")),
        // Supabase
        ("sslmode=require&supa=hunter2", Ok(())),
        ("pgbouncer=true&connection_limit=1", Ok(())),
        // Prisma
        ("sslmode=require&pool=true&uselibpqcompat=true&pool_timeout=20&socket_timeout=5", Ok(())),
        ("schema=public", Err("`schema=public`")),
        ("sslpassword=hunter2&sslidentity=client.p12", Err("`sslpassword`")),
    ] {
        server.assert_outcome(query, &[("PGPASSWORD", "hunter2:#")], expected);
    }
    server.run_migrate("postgresql://postgres:hunter2:#@127.0.0.1:PORT/?sslmode=require", &[]).ok();
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn password_file_is_used_and_its_malformed_lines_are_not_logged() {
    let server = TlsServer::start("scram-sha-256");
    let path = server.server.get_directory().join(".pgpass");
    fs::write(&path, "hunter2\n*:*:*:hunter2\n*:*:*:app:wrong\n127.0.0.1:*:postgres:postgres:hunter2\\:#\n").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    server.assert_outcome("", &[], Ok(()));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    server.assert_outcome("", &[], Err("check the user and password"));
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn twenty_consumers_fit_in_the_default_max_connections() {
    let server = Postgres::start();
    let cli = Cli::with_url(&server.url()).migrate();
    let consumers = Vec::from_iter((0..20).map(|index| cli.start(&["consume", &format!("consumer-{index}")])));
    cli.publish(&build_event_lines("a", 0..100, 10));
    for consumer in &consumers {
        wait_until_blocking("every event to be printed", || consumer.stdout().lines().count() == 100);
    }
    let sql = "select count(*) - 1 from pg_stat_activity where backend_type = 'client backend'";
    let connection_count: usize = psql(&server.url(), sql).parse().unwrap();
    assert!(connection_count <= 20 * 4, "{connection_count} connections");
    assert!(!server.log().contains("too many clients"));
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
fn tail_behind_a_pooler_listens_at_the_listen_url() {
    let database = ScratchDatabase::new();
    let pooler = PgBouncer::start(&database.url());
    let cli = Cli::with_url(&pooler.url()).migrate();
    let _tail = cli.start(&["tail", "--listen-url", &database.url()]);
    let listening = "select from pg_stat_activity where datname = current_database() and query like 'LISTEN%'";
    let is_listening = || database.psql(&format!("select exists ({listening})")) == "t";
    sendoff_test_harness::wait_until_blocking("the command listens", is_listening);
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer; run `cargo xtask test`"]
fn unusable_listen_url_is_reported_without_its_password_and_events_still_arrive() {
    let server = Postgres::start();
    let pooler = PgBouncer::start(&server.url());
    let cli = Cli::with_url(&pooler.url()).migrate();
    let direct = server.url().trim_suffix("/postgres").to_owned();
    for (url, expected) in [
        (format!("{direct}/missing"), "does not exist"),
        (format!("{direct}/template1"), "must lead to the store's database"),
        (pooler.url(), "transaction mode"),
    ] {
        let url = url.replace("postgres@", "postgres:hunter2@");
        let tail =
            cli.start_with(&["tail"], |command| command.env("SENDOFF_LISTEN_URL", &url).env("RUST_LOG", "debug"));
        tail.wait_for_stderr_line("listening for new events");
        sendoff_test_harness::wait_until_blocking("a warning", || tail.stderr().contains("LISTEN failed on"));
        cli.publish(&build_event_lines("a", 0..1, 1));
        sendoff_test_harness::wait_until_blocking("the event is printed", || !tail.stdout().is_empty());
        let stderr = tail.interrupt().stderr;
        assert!(stderr.contains(expected) && !stderr.contains("hunter2"), "{stderr}");
    }
}
