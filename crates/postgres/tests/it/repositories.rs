sendoff_testkit::repository_conformance!(
    #[ignore = "needs PostgreSQL; run `cargo xtask test`"]
    crate::support::create_store
);
