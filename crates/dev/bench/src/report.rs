//! The table, in Markdown or in JSON.

use crate::{
    catalogue::Workload,
    comparison::{Comparison, Target},
    driver::Measured,
};
use anyhow::Result;
use serde_json::json;
use std::fmt::Write;

pub fn render(workloads: &[Workload], measured: &Measured, as_json: bool) -> Result<String> {
    let Measured { conditions, runs } = measured;
    let mut rows = Vec::new();
    for workload in workloads {
        let runs: Vec<_> = runs.iter().filter(|run| run.workload == workload.name).collect();
        rows.extend(workload.rows.iter().map(|row| row.compare(&runs)));
    }
    if as_json {
        let jobs = workloads.iter().flat_map(|workload| {
            (workload.entrants.iter())
                .map(|it| json!({ "workload": workload.name, "contender": it.name, "job": it.job, "setup": it.setup }))
        });
        let report = json!({ "conditions": conditions, "rows": rows, "runs": runs, "jobs": jobs.collect::<Vec<_>>() });
        return Ok(serde_json::to_string_pretty(&report)?);
    }
    let mut text = "| Workload | sendoff | Against | Ratio | Target | Result |\n|---|--:|--:|--:|--:|---|\n".to_owned();
    for row in &rows {
        writeln!(text, "| {} |", cells(row).join(" | "))?;
    }
    for (name, value) in conditions {
        write!(text, "\n- {name}: {value}")?;
    }
    for run in runs {
        if let Some(error) = &run.error {
            write!(text, "\n- **Failed**: {}, {}, round {}: {error}", run.workload, run.contender, run.round)?;
        }
    }
    Ok(text)
}

fn cells(row: &Comparison) -> [String; 6] {
    let amount = |value| format!("{}{}", number(value), unit(row.figure));
    let bound = |value| if row.compared { format!("{value}×") } else { amount(value) };
    [
        Some(row.title.to_owned()),
        row.sendoff.map(amount),
        row.rival.map(|(name, value)| format!("{} ({name})", amount(value))),
        row.ratio.map(|ratio| format!("{ratio:.2}×")),
        row.target.map(|target| match target {
            Target::AtLeast(least) => format!("≥ {}", bound(least)),
            Target::AtMost(most) => format!("≤ {}", bound(most)),
        }),
        row.met.map(|met| if met { "met" } else { "**missed**" }.to_owned()),
    ]
    .map(|cell| cell.unwrap_or_else(|| "–".to_owned()))
}

/// A figure's name ends in its unit.
fn unit(figure: &str) -> &'static str {
    let units = [("_per_s", "/s"), ("_ms", " ms"), ("_mib", " MiB"), ("_bytes", " B"), ("_percent", "%")];
    units.into_iter().find(|(suffix, _)| figure.ends_with(suffix)).map_or("", |(_, unit)| unit)
}

/// About three significant digits.
pub fn number(value: f64) -> String {
    match value {
        1e6.. => format!("{:.2}M", value / 1e6),
        1e5.. => format!("{:.0}k", value / 1e3),
        1e4.. => format!("{:.1}k", value / 1e3),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}
