//! Installs missing programs with the machine's package manager.

use crate::process::wait_for;
use anyhow::{Context, Result, ensure};
use sendoff_test_support::Program;
use std::process::Command;

#[derive(Clone, Copy)]
enum Manager {
    Apt,
    Dnf,
    Brew,
}

/// Installs those of `programs` that are missing, saying so.
pub fn ensure_installed(programs: &[Program]) -> Result<()> {
    let find_missing = || programs.iter().copied().filter(|program| program.find().is_none()).collect::<Vec<_>>();
    let missing = find_missing();
    if missing.is_empty() {
        return Ok(());
    }
    let manager = Manager::to_install(&format!("{missing:?}"))?;
    manager.install(&missing.iter().map(|&program| manager.package(program)).collect::<Vec<_>>())?;
    let missing = find_missing();
    ensure!(missing.is_empty(), "{missing:?} cannot be found after the install; put them on PATH");
    Ok(())
}

/// Installs `faketime`, with which the fault tests give a worker a wrong clock, if it is missing.
pub fn ensure_faketime() -> Result<()> {
    if is_on_path("faketime") {
        return Ok(());
    }
    let manager = Manager::to_install("faketime")?;
    manager.install(&[if matches!(manager, Manager::Apt) { "faketime" } else { "libfaketime" }])
}

/// Installs libpq's development files, which Diesel links on PostgreSQL, if the linker does not find them.
pub fn ensure_libpq() -> Result<()> {
    ensure_library("pq", ["libpq-dev", "libpq-devel", "libpq"])
}

/// The same for OpenSSL, which librdkafka links.
pub fn ensure_libssl() -> Result<()> {
    ensure_library("ssl", ["libssl-dev", "openssl-devel", "openssl"])
}

fn ensure_library(name: &str, [apt, dnf, brew]: [&str; 3]) -> Result<()> {
    let link = Command::new("cc").args(["-shared", "-o", "/dev/null", &format!("-l{name}")]).output();
    if link.is_ok_and(|output| output.status.success()) {
        return Ok(());
    }
    let manager = Manager::to_install(&format!("lib{name}"))?;
    manager.install(&[match manager {
        Manager::Apt => apt,
        Manager::Dnf => dnf,
        Manager::Brew => brew,
    }])
}

fn is_on_path(program: &str) -> bool {
    Command::new(program).arg("--version").output().is_ok()
}

impl Manager {
    fn to_install(what: &str) -> Result<Self> {
        let found = [Self::Apt, Self::Dnf, Self::Brew].into_iter().find(|manager| is_on_path(manager.name()));
        found.with_context(|| format!("install {what} by hand: this machine has no apt-get, dnf or brew"))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Apt => "apt-get",
            Self::Dnf => "dnf",
            Self::Brew => "brew",
        }
    }

    fn package(self, program: Program) -> &'static str {
        let (apt, dnf, brew) = match program {
            Program::Postgres => ("postgresql", "postgresql-server", "postgresql@17"),
            Program::PgBouncer => ("pgbouncer", "pgbouncer", "pgbouncer"),
            // By file, because newer Fedora has Valkey in its place.
            Program::Redis => ("redis-server", "/usr/bin/redis-server", "redis"),
            Program::Nats => ("nats-server", "nats-server", "nats-server"),
            Program::RabbitMq | Program::ErlangPortMapper => ("rabbitmq-server", "rabbitmq-server", "rabbitmq"),
            Program::Chromium => ("chromium", "chromium", "google-chrome"),
            Program::ChromeDriver => ("chromium-driver", "chromedriver", "chromedriver"),
            Program::OpenSsl => ("openssl", "openssl", "openssl"),
            Program::ShellCheck => ("shellcheck", "ShellCheck", "shellcheck"),
        };
        match self {
            Self::Apt => apt,
            Self::Dnf => dnf,
            Self::Brew => brew,
        }
    }

    fn install(self, packages: &[&str]) -> Result<()> {
        eprintln!("xtask: installing {} with {}", packages.join(", "), self.name());
        let mut install = self.command();
        match self {
            Self::Apt => {
                // One unreachable source fails the update, while the install may still work.
                wait_for(self.command().args(["update", "-q"]))?;
                install.args(["install", "-qy", "--no-install-recommends"])
            }
            Self::Dnf => install.args(["install", "-y"]),
            Self::Brew => install.arg("install"),
        };
        ensure!(wait_for(install.args(packages))?.success(), "{} could not install {packages:?}", self.name());
        Ok(())
    }

    fn command(self) -> Command {
        let needs_sudo = !matches!(self, Self::Brew) && !rustix::process::geteuid().is_root();
        let mut command = Command::new(if needs_sudo { "sudo" } else { "env" });
        command.args(["DEBIAN_FRONTEND=noninteractive", self.name()]);
        command
    }
}
