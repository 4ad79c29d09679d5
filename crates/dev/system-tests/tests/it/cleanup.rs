//! Cleaning up what a drain has published.

use crate::{
    outbox::{count_by_status, list_pending},
    support::*,
};

on!(every store => only_old_published_entries_are_deleted);
async fn only_old_published_entries_are_deleted(db: &Db) -> Result<()> {
    let outbox = db.open_migrated().await?.outbox();
    let ids = outbox.add_events(["failed", "retried", "published", "pending"].map(build_event)).await?;
    assert_eq!(outbox.mark_failed(ids[0], "too large").await?, Marked::Done);
    assert_eq!(outbox.increment_retry(ids[1], "busy").await?, Marked::Done);
    assert_eq!(outbox.mark_many_published(&ids[1..3]).await?, [Marked::Done; 2]);
    assert_eq!(outbox.cleanup_published(HOUR).await?, 0);
    assert_eq!(outbox.cleanup_published(Duration::ZERO).await?, 2);
    assert_eq!([outbox.get_entry(ids[1]).await?, outbox.get_entry(ids[2]).await?], [None, None]);
    assert_eq!(count_by_status(&outbox).await?, [1, 0, 1]);
    assert_eq!(outbox.requeue(ids[0]).await?, Marked::Done);
    assert_eq!(list_pending(&outbox, 10).await?, ["failed", "pending"]);
    Ok(())
}

on!(every store => entry_stays_while_another_consumer_needs_it);
async fn entry_stays_while_another_consumer_needs_it(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let (outbox, worker) = (sendoff.outbox(), sendoff.worker().subscribe(probe.subscriber("mail")));
    worker.clone().run_until_idle().await?;
    assert_eq!(outbox.mark_published(outbox.add_event(build_event("a")).await?).await?, Marked::Done);
    assert_eq!(outbox.cleanup_published(Duration::ZERO).await?, 0);
    worker.run_until_idle().await?;
    assert_eq!(outbox.cleanup_published(Duration::ZERO).await?, 1);
    assert_eq!(probe.labels(), ["a"]);

    outbox.add_event(build_event("b")).await?;
    let newcomer = outbox.drain("newcomer")?;
    assert_eq!(count_by_status(&newcomer).await?, [1, 0, 0]);
    assert_eq!(list_pending(&newcomer, 10).await?, ["b"]);
    Ok(())
}

on!(memory => age_counts_from_publication_however_the_entry_waited);
async fn age_counts_from_publication_however_the_entry_waited(db: &Db) -> Result<()> {
    let outbox = db.open_migrated().await?.outbox();
    for (claimed, cleaned_meanwhile) in [(false, false), (true, false), (true, true)] {
        let id = outbox.add_event(build_event("a")).await?;
        if claimed {
            outbox.claim_pending_events(1, 10 * HOUR).await?;
        }
        db.memory_store().advance_clock(5 * HOUR);
        if cleaned_meanwhile {
            assert_eq!(outbox.cleanup_published(HOUR).await?, 0);
        }
        assert_eq!(outbox.mark_published(id).await?, Marked::Done);
        assert_eq!(outbox.cleanup_published(HOUR).await?, 0);
        assert_eq!(count_by_status(&outbox).await?, [0, 1, 0]);
        db.memory_store().advance_clock(HOUR);
        assert_eq!(outbox.cleanup_published(HOUR).await?, 1);
    }
    Ok(())
}
