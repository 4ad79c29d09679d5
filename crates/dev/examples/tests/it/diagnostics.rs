//! What the compiler says about a wrong argument or attribute. `rustc` checks each program against the built libraries.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const PRELUDE: &str = "
    #![allow(unused)]
    use sendoff::{postgres::sqlx::PgPool, sqlite::rusqlite::Connection, *};";

fn list_directory(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path())
}

/// The output directories of a package's builds, which are `build/PACKAGE/HASH/out`.
fn list_output_directories(package_directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    list_directory(&package_directory).map(|build| build.join("out"))
}

/// The newest build of the `sendoff` library that has both drivers.
fn find_library(build_directory: &Path) -> PathBuf {
    let has_drivers = |library: &PathBuf| {
        let name = library.file_stem().unwrap().to_str().unwrap().trim_start_matches("lib");
        let sources = fs::read_to_string(library.with_file_name(format!("{name}.d"))).unwrap_or_default();
        sources.contains("postgres.rs") && sources.contains("sqlite.rs")
    };
    let files = list_output_directories(build_directory.join("sendoff")).flat_map(|output| list_directory(&output));
    let libraries = files.filter(|file| file.extension().is_some_and(|extension| extension == "rlib"));
    let library = libraries.filter(has_drivers).max_by_key(|library| library.metadata().unwrap().modified().unwrap());
    library.expect("the build directory has no `sendoff` library").with_extension("rmeta")
}

/// Compiles all of `cases` as one crate, and asserts that the error for each program has each of its texts.
#[track_caller]
fn assert_errors(cases: &[(&str, &[&str])]) {
    let executable = std::env::current_exe().unwrap();
    let build_directory = executable.ancestors().find(|directory| directory.ends_with("build")).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let programs: Vec<_> = cases.iter().map(|&(program, _)| program).collect();
    fs::write(directory.path().join("lib.rs"), format!("{PRELUDE}\n{}", programs.join("\n"))).unwrap();
    // In a file, because there are too many for a command line.
    let outputs = list_directory(build_directory).flat_map(list_output_directories);
    let search_paths: String = outputs.map(|output| format!("-Ldependency={}\n", output.display())).collect();
    fs::write(directory.path().join("arguments"), search_paths).unwrap();

    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc.current_dir(&directory).args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "@arguments"]);
    rustc.arg(format!("--extern=sendoff={}", find_library(build_directory).display()));
    let output = rustc.args(["--color=never", "--diagnostic-width=1000", "lib.rs"]).output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    for (index, (program, expected_texts)) in cases.iter().enumerate() {
        let location = format!("--> lib.rs:{}:", PRELUDE.lines().count() + index + 1);
        let is_expected =
            |error: &str| error.contains(&location) && expected_texts.iter().all(|text| error.contains(text));
        assert!(errors.split("\n\n").any(is_expected), "expected {expected_texts:?} for `{program}` in:\n{errors}");
    }
}

#[test]
fn wrong_argument_gets_a_message_that_says_what_to_pass() {
    assert_errors(&[
        (
            "fn pool(s: Sendoff, mut pool: PgPool, e: Envelope) { s.publish_on_commit(&mut pool, e); }",
            &["Pool<Postgres>` is not a transaction", "pass the transaction from `pool.begin().await?`"],
        ),
        (
            "fn blocking(s: Sendoff, mut db: Connection, e: Envelope) { s.publish_on_commit(&mut db, e); }",
            &["Connection` is not a transaction", "call the method whose name ends in `_blocking`"],
        ),
        (
            "fn unit(s: Sendoff, unit: UnitOfWork, e: Envelope) { s.publish_on_commit_blocking(&unit, e); }",
            &["is not a transaction of a blocking driver", "call the method without `_blocking`"],
        ),
        ("fn number(s: Sendoff) { s.publish(7u8); }", &["`u8` cannot be published", "derives `Payload`"]),
        ("fn parse(e: Envelope) { e.parse_payload::<u8>(); }", &["`u8` cannot be parsed", "#[derive(Payload"]),
        (
            r#"async fn f(_: u8) -> HandlerResult { Ok(()) } fn input() { Subscriber::from_fn("a", Start::Now, f); }"#,
            &["is not a handler", "where `T` is `Envelope` or derives `Payload`"],
        ),
        (
            r#"async fn g(_: PgPool, _: Envelope) -> HandlerResult { Ok(()) } fn state() { Subscriber::from_fn("a", Start::Now, g); }"#,
            &["is not a handler", "sendoff::with_state(state, handler)"],
        ),
        (
            r#"async fn h(_: &mut UnitOfWork, _: Envelope) -> HandlerResult { Ok(()) } fn bus() { BusSubscriber::from_fn("a", h); }"#,
            &["is not a handler", "a durable subscriber may take `&mut UnitOfWork`"],
        ),
    ]);
}

#[test]
fn wrong_attribute_gets_a_message_that_names_it() {
    assert_errors(&[
        ("#[derive(Payload)] struct A;", &["missing `#[payload(event_type"]),
        (r#"#[derive(Payload)] #[payload(name = "a")] struct B;"#, &["expected `event_type`, `version`"]),
        (r#"#[derive(Payload)] #[payload(event_type = "a", version = 0)] struct C;"#, &["from 1 to 2147483647"]),
        (
            r#"#[derive(Payload)] #[payload(event_type = "a")] struct D(#[payload(key)] u8, #[payload(key)] u8);"#,
            &["duplicate `key`"],
        ),
        ("#[derive(Payload)] enum E { Placed { order: u8 } }", &["a variant that holds one payload type"]),
        ("#[derive(Payload)] enum F { Placed(#[payload(key)] u8) }", &["put it on the variant's struct"]),
    ]);
}
