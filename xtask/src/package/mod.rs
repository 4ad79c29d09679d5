//! `cargo xtask package`: uses the last commit as a stranger would, from its packages and from a git URL.

mod features;
mod project;
mod source;

use crate::process::{cargo, output_of, succeed, workspace_root};
use anyhow::{Result, ensure};
use project::Project;
use source::Source;
use std::{
    path::Path,
    process::{Command, ExitCode},
};

pub fn run() -> Result<ExitCode> {
    let outside = tempfile::tempdir()?;
    let [clone, packaged, from_git] = ["clone", "packaged", "git"].map(|name| outside.path().join(name));
    succeed(Command::new("git").args(["clone", "--quiet"]).arg(workspace_root()).arg(&clone))?;

    step("each feature brings only its own driver");
    features::check(&clone)?;

    step("every crate can be packaged");
    let packages = Source::packages(&clone, &packaged)?;
    let git = Source::git(&clone, &from_git)?;

    let readme = Project::of_readme(&clone)?;
    for source in [&packages, &git] {
        step(&format!("the README's program runs against {source}"));
        let printed = output_of(readme.write(source)?.arg("run"))?;
        ensure!(!printed.is_empty(), "the README's handler printed nothing, so no event reached it");
        print!("{printed}");
        step(&format!("the binary installs from {source}"));
        install(source)?;
    }
    for project in Project::with_own_drivers().into_iter().chain(Project::list_driver_snippets(&clone)?) {
        step(&format!("the project `{}` builds against {packages}", project.name));
        succeed(project.write(&packages)?.arg("check"))?;
    }
    step("all is well");
    Ok(ExitCode::SUCCESS)
}

fn install(source: &Source) -> Result<()> {
    let mut install = cargo_in(&source.directory);
    succeed(install.args(["install", "--debug", "--root", "."]).args(&source.install_arguments))?;
    for command in ["migrate", "status"] {
        let mut sendoff = Command::new(source.directory.join("bin/sendoff"));
        succeed(sendoff.current_dir(&source.directory).args([command, "--database", "sqlite://app.db"]))?;
    }
    Ok(())
}

/// All the builds share one target directory, which is kept so that the next run finds the dependencies built.
fn cargo_in(directory: &Path) -> Command {
    let mut cargo = cargo();
    cargo.current_dir(directory).env("CARGO_TARGET_DIR", workspace_root().join("target/outside"));
    cargo.envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0")]);
    cargo
}

fn step(claim: &str) {
    eprintln!("xtask: {claim}");
}
