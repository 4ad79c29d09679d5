//! What an event adds to a transaction of each driver, against what it adds to one of sqlx.

use super::*;
use crate::{comparison::Target::AtMost, ours::Scenario};

pub fn list_workloads() -> Vec<Workload> {
    let on_postgres = ["tokio_postgres_us", "deadpool_us", "diesel_us", "diesel_async_us", "sea_orm_us"];
    vec![
        compare_drivers("drivers", Store::Postgres, "PostgreSQL", &on_postgres),
        compare_drivers("sqlite-drivers", Store::Sqlite, "SQLite", &["rusqlite_us", "diesel_us", "sea_orm_us"]),
    ]
}

fn compare_drivers(name: &str, store: Store, database: &str, figures: &[&'static str]) -> Workload {
    let job = Job { seconds: 8.0, ..small_transactions(1) };
    let workload =
        Workload::new(name, store).group(Group::Long).ours(SENDOFF, job, Setup::of(Scenario::DriverOverhead));
    figures.iter().fold(workload, |workload, figure| {
        let title = format!("{database}, time that an event adds with {}, against sqlx", figure.trim_suffix("_us"));
        workload.row(&title, SENDOFF, figure).against(Against::Figure("sqlx_us")).target(AtMost(1.1))
    })
}
