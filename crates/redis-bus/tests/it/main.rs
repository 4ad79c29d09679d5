//! The Redis bus against real servers.

mod connections;
mod fixture;
mod format;
mod lag;
mod limits;
mod order;
mod partitions;
mod permissions;
mod recovery;
mod states;
mod stored_data;
mod topologies;
mod trimming;

mod conformance {
    sendoff_testkit::bus_conformance!(
        #[ignore = "needs Redis; run `cargo xtask test`"]
        crate::fixture::create_bus
    );
}
