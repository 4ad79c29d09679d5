//! `sendoff publish` from a file, and `sendoff consume` into one.

use super::{contender::Ours, per_second};
use anyhow::{Context, Result, ensure};
use sendoff::Envelope;
use sendoff_bench_harness::{Event, Figures, Job, Tally, figures};
use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    process::Command,
    time::Instant,
};

/// The `sendoff` binary beside this one, on the job's store.
pub fn sendoff(job: &Job, arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?.with_file_name("sendoff"));
    command.args(arguments).env("DATABASE_URL", &job.url);
    Ok(command)
}

pub fn publish_and_consume(ours: &Ours, job: &Job) -> Result<Figures> {
    let directory = tempfile::tempdir()?;
    let mut input = BufWriter::new(File::create(directory.path().join("input"))?);
    for id in 0..job.events {
        let event = ours.event(id).build()?;
        writeln!(input, r#"{{"event_type":"{}","payload":{}}}"#, event.event_type(), event.payload())?;
    }
    input.flush()?;

    let output = directory.path().join("output");
    let rate_of = |arguments: &[&str]| {
        let mut command = sendoff(job, arguments)?;
        command.current_dir(&directory).stdout(File::create(&output)?);
        let start = Instant::now();
        let ran = command.output().context("cannot run `sendoff`, which `cargo xtask bench` builds")?;
        ensure!(ran.status.success(), "`sendoff {}` failed: {}", arguments[0], String::from_utf8_lossy(&ran.stderr));
        Ok(per_second(job.events, start, Instant::now()))
    };
    let published = rate_of(&["publish", "input"])?;
    let consumed = rate_of(&["consume", "bench", "--until-idle"])?;

    let tally = Tally::new(job.events, 1, None);
    for line in fs::read_to_string(&output)?.lines() {
        tally.record(0, serde_json::from_str::<Envelope>(line)?.decode::<Event>()?.id);
    }
    tally.verify()?;
    Ok(figures([("published_per_s", published), ("deliveries_per_s", consumed)]))
}
