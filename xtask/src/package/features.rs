//! What each feature of the `sendoff` crate adds to a build.

use super::cargo_in;
use crate::process::output_of;
use anyhow::{Result, ensure};
use std::path::Path;

/// The crates that only some features may bring.
const OPTIONAL_CRATES: [&str; 17] = [
    "sqlx-postgres",
    "rusqlite",
    "sqlx-sqlite",
    "tokio-postgres",
    "deadpool-postgres",
    "diesel",
    "pq-sys",
    "sea-orm",
    "redis",
    "axum",
    "opentelemetry",
    "sendoff-sink-common",
    "rdkafka",
    "openssl-sys",
    "async-nats",
    "lapin",
    "reqwest",
];

/// Each feature, and those of [`OPTIONAL_CRATES`] that it brings.
const FEATURES: [(&str, &[&str]); 19] = [
    ("default", &[]),
    ("postgres", &["sqlx-postgres"]),
    ("sqlite", &["rusqlite"]),
    ("tokio-postgres", &["sqlx-postgres", "tokio-postgres"]),
    ("deadpool-postgres", &["sqlx-postgres", "tokio-postgres", "deadpool-postgres"]),
    ("diesel-async", &["sqlx-postgres", "tokio-postgres", "diesel"]),
    ("diesel-postgres", &["sqlx-postgres", "diesel", "pq-sys"]),
    ("diesel-sqlite", &["rusqlite", "diesel"]),
    ("sea-orm-postgres", &["sqlx-postgres", "sea-orm"]),
    ("sea-orm-sqlite", &["rusqlite", "sqlx-sqlite", "sea-orm"]),
    ("sqlx-sqlite", &["rusqlite", "sqlx-sqlite"]),
    ("redis", &["redis"]),
    ("dashboard", &["axum"]),
    ("opentelemetry", &["opentelemetry"]),
    ("cloudevents", &["sendoff-sink-common"]),
    ("kafka", &["sendoff-sink-common", "rdkafka", "openssl-sys"]),
    ("nats", &["sendoff-sink-common", "async-nats"]),
    ("amqp", &["sendoff-sink-common", "lapin"]),
    ("webhook", &["sendoff-sink-common", "reqwest"]),
];

pub fn check(workspace: &Path) -> Result<()> {
    for (feature, own) in FEATURES {
        let mut tree = cargo_in(workspace);
        tree.args(["tree", "-p", "sendoff", "--edges", "no-dev", "--prefix", "none", "--features", feature]);
        let tree = output_of(&mut tree)?;
        let is_built = |name: &&str| tree.lines().any(|line| line.split(' ').next() == Some(name));
        let found: Vec<_> = OPTIONAL_CRATES.into_iter().filter(is_built).collect();
        ensure!(found == own, "the feature `{feature}` brings {found:?}, and should bring {own:?}");
    }
    Ok(())
}
