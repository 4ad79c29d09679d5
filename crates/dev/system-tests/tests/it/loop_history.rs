//! Restores under hand-written loops, and reads that must not register one.

use crate::{history::*, support::*};
use sendoff::{
    Entry, Error, StoreError,
    repositories::{EntryStatus, Marked, Outbox, Saved},
};
use std::assert_matches;

/// Marks everything pending as published, and returns the labels.
async fn drain(outbox: &Outbox) -> Result<Vec<String>> {
    let entries = outbox.get_pending_events(1000).await?;
    for entry in &entries {
        assert_eq!(outbox.mark_published(entry.id).await?, Marked::Done);
    }
    Ok(entries.iter().map(|entry| get_label(&entry.event)).collect())
}

/// The manual's checkpoint loop.
async fn export(sendoff: &Sendoff) -> Result<Vec<String>> {
    let after = sendoff.checkpoints().get_position("export").await?.unwrap_or(0);
    let entries = sendoff.outbox().read(after, 1000).await?;
    for entry in &entries {
        assert_eq!(sendoff.checkpoints().update_checkpoint("export", entry).await?, Saved::Done);
    }
    Ok(entries.iter().map(|entry| get_label(&entry.event)).collect())
}

on!(sqlite, postgres => loops_continue_from_the_restored_checkpoint);
async fn loops_continue_from_the_restored_checkpoint(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let run_both = async || anyhow::Ok([drain(&sendoff.outbox()).await?, export(&sendoff).await?]);
    publish(&sendoff, create_events(0..2)).await?;
    run_both().await?;
    let diverged = create_diverged_backup(db, &sendoff, create_events(100..115)).await?;
    publish(&sendoff, create_events(2..12)).await?;
    assert_eq!(run_both().await?, [create_labels(2..12), create_labels(2..12)]);
    // The second restore undoes only the progress.
    for _ in 0..2 {
        diverged.restore(db)?;
        assert_eq!(run_both().await?, [create_labels(100..115), create_labels(100..115)]);
    }
    Ok(())
}

on!(sqlite, postgres => ids_fetched_before_a_restore_mark_no_other_event);
async fn ids_fetched_before_a_restore_mark_no_other_event(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let outbox = sendoff.outbox();
    drain(&outbox).await?;
    let diverged = create_diverged_backup(db, &sendoff, create_events(100..105)).await?;
    publish(&sendoff, create_events(0..4)).await?;
    let stale = outbox.get_pending_events(10).await?;
    diverged.restore(db)?;

    assert_eq!(outbox.mark_published(stale[0].id).await?, Marked::Unknown);
    // Another task of the same drain has meanwhile fetched a part of the new events.
    assert_eq!(outbox.get_pending_events(1).await?.len(), 1);
    assert_eq!(outbox.mark_published(stale[1].id).await?, Marked::Unknown);
    assert_eq!(outbox.mark_failed(stale[2].id, "refused").await?, Marked::Unknown);
    let added = sendoff.dlq().add_failed_event("outbox", &Entry::from(&stale[3]), "refused").await;
    assert_matches!(added, Err(Error::Store(StoreError::HistoryChanged)));
    assert_eq!(drain(&outbox).await?, create_labels(100..105));
    Ok(())
}

on!(sqlite, postgres => positions_read_before_a_restore_skip_no_other_event);
async fn positions_read_before_a_restore_skip_no_other_event(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let (outbox, checkpoints) = (sendoff.outbox(), sendoff.checkpoints());
    assert_eq!(checkpoints.save_position("export", 0).await?, Saved::Done);
    let diverged = create_diverged_backup(db, &sendoff, create_events(100..105)).await?;
    publish(&sendoff, create_events(0..3)).await?;
    let stale = outbox.read(0, 10).await?;
    diverged.restore(db)?;

    assert_matches!(outbox.read(3, 10).await, Err(Error::Store(StoreError::HistoryChanged)));
    // A loop that ignores that error and reads on still cannot save.
    let later = outbox.read(3, 10).await?;
    for entry in stale.iter().chain(&later) {
        let saved = checkpoints.update_checkpoint("export", entry).await;
        assert_matches!(saved, Err(Error::Store(StoreError::HistoryChanged)));
    }
    assert_eq!(export(&sendoff).await?, create_labels(100..105));
    Ok(())
}

on!(every store => reading_a_drain_registers_nothing_and_takes_no_lease);
async fn reading_a_drain_registers_nothing_and_takes_no_lease(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let id = sendoff.outbox().add_event(build_event("first")).await?;
    let outbox = db.open().await?.outbox();
    assert_eq!(outbox.get_stats().await?.pending, 1);
    assert_eq!(outbox.get_entry(id).await?.map(|entry| entry.status), Some(EntryStatus::Pending));
    assert_eq!(outbox.cleanup_published(HOUR).await?, 0);
    assert_eq!(sendoff.checkpoints().get_all_checkpoints().await?, []);

    drain(&sendoff.outbox()).await?;
    let lanes = sendoff.store()?.list_consumers(None).await?.remove(0).lanes;
    assert_eq!(outbox.get_stats().await?.published, 1);
    assert_eq!(outbox.get_entry(id).await?.map(|entry| entry.status), Some(EntryStatus::Published));
    assert_eq!(sendoff.store()?.list_consumers(None).await?[0].lanes, lanes);
    Ok(())
}
