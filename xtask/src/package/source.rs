//! The places that a user can get sendoff from.

use super::cargo_in;
use crate::process::{output_of, succeed, workspace_root};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::{
    fmt, fs,
    path::{Path, PathBuf},
    process::Command,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Every package has to carry these, as they are at the top of the workspace.
const SHARED_FILES: [&str; 3] = ["README.md", "LICENSE-APACHE", "LICENSE-MIT"];

pub struct Source {
    name: &'static str,
    /// Where the projects that use this source go.
    pub directory: PathBuf,
    /// What says in a dependency's inline table where the crate comes from.
    pub dependency_keys: String,
    /// What tells `cargo install` the same.
    pub install_arguments: Vec<String>,
}

impl Source {
    /// Packages the workspace. In `directory` and below it, the unpacked crates then stand in for the registry's.
    pub fn packages(workspace: &Path, directory: &Path) -> Result<Self> {
        // The builds that follow are the verification.
        let mut package = cargo_in(workspace);
        package.args(["package", "--workspace", "--no-verify", "--quiet", "--target-dir", "target"]);
        // Cargo would package these too, and fail because they depend on each other by path alone.
        for name in list_unpublished_crates(workspace)? {
            package.args(["--exclude", &name]);
        }
        succeed(&mut package)?;

        fs::create_dir_all(directory.join(".cargo"))?;
        let mut patches = "[patch.crates-io]\n".to_owned();
        for file in fs::read_dir(workspace.join("target/package"))? {
            let file = file?;
            let file_name = file.file_name().display().to_string();
            let Some(name) = file_name.strip_suffix(&format!("-{VERSION}.crate")) else { continue };
            // With the archive's fixed times, an earlier run's build would look fresh.
            succeed(Command::new("tar").arg("-xmzf").arg(file.path()).current_dir(directory))?;
            let unpacked = directory.join(format!("{name}-{VERSION}"));
            for shared in SHARED_FILES {
                let packaged = fs::read(unpacked.join(shared)).with_context(|| format!("{name} lacks {shared}"))?;
                ensure!(packaged == fs::read(workspace.join(shared))?, "{name} has another {shared}");
            }
            patches += &format!("{name} = {{ path = {unpacked:?} }}\n");
        }
        fs::write(directory.join(".cargo/config.toml"), patches)?;
        Ok(Self {
            name: "the packages",
            directory: directory.to_owned(),
            dependency_keys: format!("version = \"{VERSION}\""),
            install_arguments: vec!["--path".to_owned(), format!("sendoff-cli-{VERSION}")],
        })
    }

    /// The commit that `clone` is at. The URL is the checkout's, because cargo keeps a copy for each URL for good.
    pub fn git(clone: &Path, directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory)?;
        let url = format!("file://{}", workspace_root().canonicalize()?.display());
        let commit = output_of(Command::new("git").args(["rev-parse", "HEAD"]).current_dir(clone))?;
        let commit = commit.trim();
        Ok(Self {
            name: "a git URL",
            directory: directory.to_owned(),
            dependency_keys: format!("git = {url:?}, rev = {commit:?}"),
            install_arguments: ["--git", &url, "--rev", commit, "sendoff-cli"].map(String::from).into(),
        })
    }
}

/// The names of the workspace's crates with `publish = false`.
fn list_unpublished_crates(workspace: &Path) -> Result<Vec<String>> {
    let output = output_of(cargo_in(workspace).args(["metadata", "--no-deps", "--format-version", "1"]))?;
    let metadata: Value = serde_json::from_str(&output)?;
    let packages = metadata["packages"].as_array().context("`cargo metadata` printed no `packages`")?;
    let unpublished = packages.iter().filter(|package| package["publish"].as_array().is_some_and(Vec::is_empty));
    Ok(unpublished.filter_map(|package| package["name"].as_str()).map(str::to_owned).collect())
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
