//! New projects that depend on sendoff.

use super::{cargo_in, source::Source};
use anyhow::{Context, Result};
use std::{fs, path::Path, process::Command};

/// The oldest that the workspace's manifest accepts. The other builds get the newest.
const OLDEST_RUSQLITE: &str = "0.41";

pub struct Project {
    pub name: String,
    /// The lines under `[dependencies]`. Wherever they say that sendoff comes from, a [`Source`] is put in its place.
    dependencies: String,
    main: String,
}

impl Project {
    /// The README's first program, with its first dependency lines.
    pub fn of_readme(workspace: &Path) -> Result<Self> {
        let readme = fs::read_to_string(workspace.join("README.md"))?;
        let block = |language| first_block(&readme, language).with_context(|| format!("the README has no {language}"));
        Ok(Self { name: "readme".to_owned(), dependencies: block("toml")?, main: block("rust")? })
    }

    /// One for each section of the manual's page on drivers that has dependency lines and code.
    pub fn list_driver_snippets(workspace: &Path) -> Result<Vec<Self>> {
        let page = fs::read_to_string(workspace.join("docs/drivers.md"))?;
        let build_project = |section: &str| {
            let heading = section.lines().next()?.to_lowercase();
            Some(Self {
                name: format!("with-{}", heading.replace(' ', "-")),
                dependencies: format!("{}anyhow = \"1\"\n", first_block(section, "toml")?),
                main: format!("#![allow(dead_code)]\n{}\nfn main() {{}}\n", first_block(section, "rust")?),
            })
        };
        Ok(page.split("\n## ").skip(1).filter_map(build_project).collect())
    }

    /// Applications that hand sendoff a transaction of the driver that they depend on themselves.
    pub fn with_own_drivers() -> [Self; 3] {
        let project = |name: &str, driver: String, main: &str| Self {
            name: name.to_owned(),
            dependencies: format!(
                "sendoff = {{ path = \"\", features = [\"postgres\", \"sqlite\"] }}\n{driver}\n\
                 tokio = {{ version = \"1\", features = [\"macros\", \"rt\"] }}\n"
            ),
            main: main.to_owned(),
        };
        let sqlx = |features: &[&str]| {
            format!("sqlx = {{ version = \"0.9\", default-features = false, features = {features:?} }}")
        };
        let (on_sqlx, on_rusqlite) =
            (include_str!("../../projects/own_sqlx.rs"), include_str!("../../projects/own_rusqlite.rs"));
        [
            project("own-sqlx", sqlx(&["postgres", "runtime-tokio"]), on_sqlx),
            project("own-sqlx-with-sqlite", sqlx(&["postgres", "runtime-tokio", "sqlite"]), on_sqlx),
            project("own-rusqlite", format!("rusqlite = \"{OLDEST_RUSQLITE}\""), on_rusqlite),
        ]
    }

    /// Writes the project into an empty directory, and returns a cargo that runs there.
    pub fn write(&self, source: &Source) -> Result<Command> {
        let directory = source.directory.join(&self.name);
        fs::create_dir_all(directory.join("src"))?;
        let dependencies = with_sendoff_from(&self.dependencies, &source.dependency_keys)?;
        let manifest =
            format!("[package]\nname = {:?}\nedition = \"2024\"\n\n[dependencies]\n{dependencies}", self.name);
        fs::write(directory.join("Cargo.toml"), manifest)?;
        fs::write(directory.join("src/main.rs"), &self.main)?;
        Ok(cargo_in(&directory))
    }
}

fn first_block(markdown: &str, language: &str) -> Option<String> {
    let (_, fenced) = markdown.split_once(&format!("```{language}"))?;
    Some(fenced.split_once('\n')?.1.split_once("```")?.0.to_owned())
}

/// Replaces the first key of sendoff's inline table, such as `git = "…"`, with `keys`.
fn with_sendoff_from(dependencies: &str, keys: &str) -> Result<String> {
    let replaced = dependencies.split_once("sendoff = { ").and_then(|(before, table)| {
        let after = table.splitn(3, '"').nth(2)?;
        Some(format!("{before}sendoff = {{ {keys}{after}"))
    });
    replaced.context("write the dependency as `sendoff = { git = \"…\", … }`, with its source first")
}
