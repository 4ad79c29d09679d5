//! The repositories of a `Sendoff` handle keep the contracts of their traits.

use sendoff_core::{Envelope, Error, OutboxRepository};
use sendoff_memory::MemoryStore;
use sendoff_runtime::Sendoff;

fn create_handle() -> Sendoff {
    Sendoff::new(MemoryStore::new())
}

mod outbox {
    sendoff_testkit::outbox_conformance!(async || (super::create_handle().outbox(), ()));
}

mod dlq {
    sendoff_testkit::dlq_conformance!(async || (super::create_handle().dlq(), ()));
}

mod checkpoints {
    sendoff_testkit::checkpoint_conformance!(async || {
        let sendoff = super::create_handle();
        (sendoff.checkpoints(), sendoff.outbox(), ())
    });
}

async fn drain_outbox(outbox: &dyn OutboxRepository) -> Result<(), Error> {
    outbox.add_event(Envelope::new("order.placed", &7)?).await?;
    for entry in outbox.get_pending_events(100).await? {
        let _ = outbox.mark_published(entry.id).await?;
    }
    let stats = outbox.get_stats().await?;
    assert_eq!((stats.pending, stats.published), (0, 1));
    Ok(())
}

#[tokio::test]
async fn one_function_drains_a_store_and_a_handle() -> Result<(), Error> {
    drain_outbox(&MemoryStore::new()).await?;
    drain_outbox(&create_handle().outbox()).await
}
