//! A store that depends only on `sendoff-core`, and implements only the required methods. It passes the conformance
//! suite: `cargo test -p sendoff-testkit --example custom_store`.
//!
//! All data is one value. A writer modifies a copy of it, and a commit replaces the original. Every query is a scan, so
//! read it for the contract and not for performance.

mod consumers;
mod deliveries;
mod event_log;
mod leases;
mod store;
mod transaction;

use sendoff_core::{Anchor, BoxError, Envelope, EventLog, Limit, Store, StoreError};
use store::PlainStore;

type Result<T, E = StoreError> = std::result::Result<T, E>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let store = PlainStore::default();
    store.append_events(&[Envelope::new("order.placed", &7)?]).await?;
    for entry in store.read_entries(0, Anchor::default(), Limit { count: 10, bytes: 1 << 20 }).await?.entries {
        println!("{}: {} {}", entry.position, entry.event.event_type(), entry.event.payload());
    }
    Ok(())
}

sendoff_testkit::store_conformance!(async || (PlainStore::default(), ()));
