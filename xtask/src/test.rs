//! `cargo xtask test`: every test, those that need a server included.

use crate::{
    install::{ensure_faketime, ensure_installed, ensure_libpq, ensure_libssl},
    process::{cargo, exit_code, wait_for},
};
use anyhow::Result;
use sendoff_test_support::{
    AMQP_URL_VAR, AMQPS_URL_VAR, POSTGRES_URL_VAR, Postgres, Program, REDIS_URL_VAR, RabbitMq, Redis,
};
use std::{env, process::ExitCode};

/// No test crashes the shared server, so it need not be durable.
const SHARED_POSTGRES: [&str; 3] = ["fsync=off", "full_page_writes=off", "max_connections=400"];

#[derive(clap::Args)]
pub struct Args {
    /// Arguments for `cargo test`, such as `-p sendoff-postgres lease -- --nocapture`
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    cargo_args: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    // Even with both URLs given: a test that breaks a server starts its own.
    use Program::{ChromeDriver, Chromium, OpenSsl, PgBouncer};
    ensure_installed(&[Program::Postgres, Program::Redis, PgBouncer, Chromium, ChromeDriver, OpenSsl])?;
    ensure_faketime()?;
    ensure_libpq()?;
    ensure_libssl()?;

    let postgres = env::var_os(POSTGRES_URL_VAR).is_none().then(|| Postgres::start_with(&SHARED_POSTGRES));
    let redis = env::var_os(REDIS_URL_VAR).is_none().then(Redis::start);

    // clap drops a leading `--`, which here has a meaning.
    let leading_dashes = env::args().nth(2).filter(|first| first == "--");
    let given: Vec<_> = leading_dashes.into_iter().chain(args.cargo_args).collect();
    let arguments = test_arguments(&given);
    // RabbitMQ takes seconds to start, and only the sinks' tests use it.
    let has_sink_tests =
        arguments.iter().any(|&argument| argument == "--workspace" || argument.ends_with("sendoff-cli"));
    if has_sink_tests {
        ensure_installed(&[Program::Nats, Program::RabbitMq])?;
    }
    let rabbitmq = has_sink_tests.then(RabbitMq::start);
    let mut tests = cargo();
    tests.args(arguments);
    tests
        .envs(rabbitmq.iter().flat_map(|server| [(AMQP_URL_VAR, server.url()), (AMQPS_URL_VAR, server.get_tls_url())]));
    tests.envs(postgres.as_ref().map(|server| (POSTGRES_URL_VAR, server.url())));
    tests.envs(redis.as_ref().map(|server| (REDIS_URL_VAR, server.url())));
    Ok(exit_code(wait_for(&mut tests)?))
}

fn test_arguments(given: &[String]) -> Vec<&str> {
    let mut given = given.iter().map(String::as_str);
    let mut arguments = vec!["test", "--all-features"];
    arguments.extend(given.by_ref().take_while(|&argument| argument != "--"));
    // `--workspace` would override a choice of packages.
    if !arguments.iter().any(|argument| ["-p", "--package", "--workspace"].iter().any(|p| argument.starts_with(p))) {
        arguments.push("--workspace");
    }
    arguments.extend(["--", "--include-ignored"].into_iter().chain(given));
    arguments
}

#[cfg(test)]
mod tests {
    fn arguments(given: &str) -> String {
        super::test_arguments(&given.split_whitespace().map(String::from).collect::<Vec<_>>()).join(" ")
    }

    #[test]
    fn runs_the_workspace_unless_a_package_is_named() {
        assert_eq!(arguments(""), "test --all-features --workspace -- --include-ignored");
        assert_eq!(arguments("-p a b -- --exact"), "test --all-features -p a b -- --include-ignored --exact");
    }
}
