//! The pages that hold Rust, as doctests. `tests/it/manual.rs` fails if one is missing.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    adapters: "docs/adapters.md",
    architecture: "docs/architecture.md",
    buses: "docs/buses.md",
    configuration: "docs/configuration.md",
    contributing: "docs/contributing.md",
    dashboard: "docs/dashboard.md",
    drivers: "docs/drivers.md",
    events: "docs/events.md",
    investigating: "docs/investigating.md",
    operations: "docs/operations.md",
    payload_versions: "docs/payload-versions.md",
    postgres: "docs/postgres.md",
    projections: "docs/projections.md",
    publishing: "docs/publishing.md",
    repositories: "docs/repositories.md",
    sensitive_data: "docs/sensitive-data.md",
    subscribing: "docs/subscribing.md",
    tenants: "docs/tenants.md",
    testing: "docs/testing.md",
}
