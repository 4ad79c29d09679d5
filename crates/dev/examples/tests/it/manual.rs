//! Keeps the README and the pages under `docs/` true. Their Rust is compiled by the doctests of `src/manual.rs`.

use sendoff_test_support::ScratchDatabase;
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

struct Page {
    /// From the root of the repository.
    path: String,
    prose: String,
    /// What follows each opening fence, and the code.
    blocks: Vec<(String, String)>,
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..")
}

impl Page {
    fn read(path: &str) -> Self {
        let mut page = Self { path: path.to_owned(), prose: String::new(), blocks: Vec::new() };
        for (index, part) in fs::read_to_string(root().join(path)).unwrap().split("```").enumerate() {
            if index % 2 == 0 {
                page.prose += part;
            } else {
                let (tag, code) = part.split_once('\n').unwrap();
                page.blocks.push((tag.to_owned(), code.to_owned()));
            }
        }
        page
    }

    fn all() -> Vec<Self> {
        let names = fs::read_dir(root().join("docs")).unwrap().map(|file| file.unwrap().file_name());
        let paths = names.map(|name| format!("docs/{}", name.display())).filter(|path| path.ends_with(".md"));
        paths.chain(["README.md".to_owned()]).map(|path| Self::read(&path)).collect()
    }

    fn code(&self, language: &str) -> impl Iterator<Item = &str> {
        self.blocks.iter().filter(move |(tag, _)| tag.starts_with(language)).map(|(_, code)| code.as_str())
    }

    fn links(&self) -> impl Iterator<Item = &str> {
        self.prose.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0)
    }

    fn has_anchor(&self, anchor: &str) -> bool {
        let headings = self.prose.lines().filter(|line| line.starts_with('#'));
        let slug = |heading: &str| heading.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        headings.map(|heading| slug(heading).trim().to_lowercase().replace(' ', "-")).any(|slug| slug == anchor)
    }
}

#[test]
fn every_rust_snippet_is_a_doctest() {
    const TAGS: [&str; 8] = ["rust", "rust,no_run", "sh", "sql", "toml", "json", "yaml", "text"];
    for page in Page::all() {
        let path = &page.path;
        for (tag, _) in &page.blocks {
            assert!(TAGS.contains(&tag.as_str()), "{path} has a block tagged {tag:?}; use one of {TAGS:?}");
        }
        for code in page.code("rust") {
            let included = include_str!("../../src/manual.rs").contains(&format!(": {path:?},"));
            assert!(included, "{path} holds Rust; add it to crates/dev/examples/src/manual.rs");
            assert!(!code.contains("test]"), "{path} has a test function, which a doctest would not compile");
        }
    }
}

#[test]
fn the_readme_program_handles_each_event_once_in_an_empty_directory() {
    let (_header, program) = include_str!("../../src/bin/quickstart.rs").split_once("\n\n").unwrap();
    assert_eq!(Page::read("README.md").code("rust").collect::<Vec<_>>(), [program]);
    assert!(program.lines().count() < 30);

    let directory = tempfile::tempdir().unwrap();
    for _ in 0..2 {
        let output = Command::new(env!("CARGO_BIN_EXE_quickstart")).current_dir(&directory).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(String::from_utf8_lossy(&output.stdout), "thank you for order 7\n");
    }
}

#[test]
fn every_link_leads_somewhere() {
    let mut broken = Vec::new();
    for page in Page::all() {
        for link in page.links().filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { page.path.clone().into() } else { Path::new(&page.path).with_file_name(file) };
            let has_anchor = || anchor.is_empty() || Page::read(target.to_str().unwrap()).has_anchor(anchor);
            if !(root().join(&target).exists() && has_anchor()) {
                broken.push(format!("{}: {link}", page.path));
            }
        }
    }
    assert!(broken.is_empty(), "broken links: {broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::read("README.md");
    for page in Page::all().iter().filter(|page| page.path != readme.path) {
        assert!(readme.links().any(|link| link == page.path), "the README does not link to {}", page.path);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn every_sql_snippet_runs() {
    let database = ScratchDatabase::new();
    let sendoff = sendoff::connect(&database.url()).await.unwrap();
    sendoff.migrate().await.unwrap();
    for page in Page::all() {
        for sql in page.code("sql") {
            database.psql(sql);
        }
    }
    assert_eq!(sendoff.admin().status().await.unwrap().outbox.head, 3, "the manual publishes three events from SQL");
}
