use super::support::*;
use futures_util::future::try_join_all;
use sendoff_core::{CheckpointRepository, Error, LastEvent, OutboxRepository, TypeFilter, repositories::Saved};
use std::{assert_matches, time::Duration};

/// A checkpoint repository, and the outbox whose log its positions refer to.
pub(super) type Repositories<'a> = (&'a dyn CheckpointRepository, &'a dyn OutboxRepository);

pub(super) async fn checkpoint_shows_the_last_event_and_the_count(
    (checkpoints, outbox): Repositories<'_>,
) -> TestResult {
    let [a, b, c] = fill_log(outbox, ["a", "b", "c"]).await?;
    assert_eq!(checkpoints.get_checkpoint("search").await?, None);
    for entry in [&a, &b, &b] {
        assert_eq!(checkpoints.update_checkpoint("search", entry).await?, Saved::Done);
    }
    assert_eq!(checkpoints.update_checkpoint("search", &a).await?, Saved::Behind(b.position));
    let checkpoint = checkpoints.get_checkpoint("search").await?.ok_or("the saved checkpoint is missing")?;
    assert_eq!((checkpoint.position, checkpoint.events_processed), (b.position, 2));
    assert_eq!(checkpoint.last_event, Some(LastEvent::from(&b)));
    assert_eq!(outbox.read(checkpoint.position, 10).await?, [c]);

    assert_eq!(checkpoints.save_position("audit", 0).await?, Saved::Done);
    let all = checkpoints.get_all_checkpoints().await?;
    assert_eq!((all.len(), all[0].subscriber.as_str(), &all[1]), (2, "audit", &checkpoint));
    Ok(())
}

pub(super) async fn only_a_reset_moves_a_position_back((checkpoints, outbox): Repositories<'_>) -> TestResult {
    let [a, _, c] = fill_log(outbox, ["a", "b", "c"]).await?;
    assert!(!checkpoints.reset_checkpoint("search").await?);
    assert_eq!(checkpoints.update_checkpoint("search", &c).await?, Saved::Done);
    assert_eq!(checkpoints.save_position("search", a.position).await?, Saved::Behind(c.position));
    assert_eq!(checkpoints.save_position("search", c.position + 1).await?, Saved::Ahead(c.position));
    assert_eq!(checkpoints.get_position("search").await?, Some(c.position));

    assert!(checkpoints.reset_checkpoint("search").await?);
    let reset = checkpoints.get_checkpoint("search").await?.ok_or("the reset checkpoint is missing")?;
    assert_eq!((reset.position, reset.events_processed, reset.last_event), (0, 0, None));
    assert_eq!(checkpoints.save_position("search", a.position).await?, Saved::Done);
    Ok(())
}

pub(super) async fn source_position_is_independent_of_the_log((checkpoints, _): Repositories<'_>) -> TestResult {
    assert_eq!(checkpoints.get_source_position("import").await?, None);
    for position in [0, 5000, 5000, u64::MAX] {
        assert_eq!(checkpoints.save_source_position("import", position).await?, Saved::Done);
        assert_eq!(checkpoints.get_source_position("import").await?, Some(position));
    }
    assert_eq!(checkpoints.save_source_position("import", 7).await?, Saved::Behind(u64::MAX));
    assert_eq!(checkpoints.get_source_position("imp").await?, None);
    let [event] = create_events(["a"]);
    assert_matches!(checkpoints.update_checkpoint("import", &event.into()).await, Err(Error::Misconfigured(_)));
    assert_eq!(checkpoints.get_all_checkpoints().await?, []);

    assert!(checkpoints.reset_checkpoint("import").await?);
    assert_eq!(checkpoints.get_source_position("import").await?, None);
    Ok(())
}

pub(super) async fn concurrent_saves_keep_the_highest_position((checkpoints, outbox): Repositories<'_>) -> TestResult {
    let entries = fill_log(outbox, ["a"; 5]).await?;
    let positions = [1, 4, 0, 3, 2].map(|index| entries[index].position);
    try_join_all(positions.map(|position| checkpoints.save_position("search", position))).await?;
    try_join_all(positions.map(|position| checkpoints.save_source_position("import", position))).await?;
    let stored = [checkpoints.get_position("search").await?, checkpoints.get_source_position("import").await?];
    assert_eq!(stored, [Some(entries[4].position); 2]);
    Ok(())
}

pub(super) async fn lag_counts_unread_events_by_type((checkpoints, outbox): Repositories<'_>) -> TestResult {
    let [first, ..] = fill_log(outbox, ["order.placed", "order.paid", "user.left"]).await?;
    assert_eq!(checkpoints.get_lag_metrics("search", None).await?, None);
    assert_eq!(checkpoints.update_checkpoint("search", &first).await?, Saved::Done);
    for (pattern, expected_count) in [(None, 2), (Some("order.*"), 1), (Some("order.placed"), 0)] {
        let types = pattern.map(|pattern| TypeFilter::new([pattern])).transpose()?;
        let lag = checkpoints.get_lag_metrics("search", types.as_ref()).await?.ok_or("the lag is missing")?;
        assert_eq!((lag.events, lag.oldest.is_some()), (expected_count, expected_count > 0), "{pattern:?}");
    }
    Ok(())
}

pub(super) async fn stale_subscribers_have_unread_events((checkpoints, outbox): Repositories<'_>) -> TestResult {
    let [a, b] = fill_log(outbox, ["a", "b"]).await?;
    for (subscriber, entry) in [("behind", a), ("current", b)] {
        assert_eq!(checkpoints.update_checkpoint(subscriber, &entry).await?, Saved::Done);
    }
    let stale = checkpoints.get_stale_subscribers(Duration::ZERO).await?;
    assert_eq!(Vec::from_iter(stale.iter().map(|checkpoint| checkpoint.subscriber.as_str())), ["behind"]);
    assert_eq!(checkpoints.get_stale_subscribers(HOUR).await?, []);
    Ok(())
}
