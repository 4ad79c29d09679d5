use super::support::*;
use futures_util::future::try_join_all;
use sendoff_core::{
    DLQRepository, Entry, Envelope, Failure, FailureFilter, FailureId, FailureState, TypeFilter, repositories::Marked,
};
use std::time::Duration;

async fn get_row(dlq: &dyn DLQRepository, id: FailureId) -> TestResult<Failure> {
    Ok(dlq.get_failed_event_by_id(id).await?.ok_or("`get_failed_event_by_id` returned `None` for an existing row")?)
}

/// Records one dead letter for each pair of a subscriber and an event type.
async fn add_dead_letters<const N: usize>(
    dlq: &dyn DLQRepository,
    pairs: [(&str, &str); N],
) -> TestResult<[FailureId; N]> {
    let mut ids = [0; N];
    for (id, (subscriber, event_type)) in ids.iter_mut().zip(pairs) {
        let entry = Envelope::new(event_type, &7)?.into();
        *id = dlq.add_failed_event(subscriber, &entry, &format!("{subscriber} timed out")).await?;
    }
    Ok(ids)
}

pub(super) async fn repeated_failure_counts_an_attempt_on_the_same_row(dlq: &dyn DLQRepository) -> TestResult {
    let entry = Entry::from(Envelope::builder("a", &7).key("k").build()?);
    let id = dlq.add_failed_event("import", &entry, "first").await?;
    let first = get_row(dlq, id).await?;
    assert_eq!((first.state, first.attempts, &first.entry.event), (FailureState::Dead, 1, &entry.event));

    let rebuilt = Envelope::builder("a", &7).key("k").event_id(entry.event.event_id()).build()?;
    assert_eq!(dlq.add_failed_event("import", &rebuilt.into(), "second").await?, id);
    let second = get_row(dlq, id).await?;
    assert_eq!((second.attempts, second.error.as_deref()), (2, Some("second")));
    assert_eq!(second.first_failed_at, first.first_failed_at);
    assert_ne!(dlq.add_failed_event("audit", &entry, "first").await?, id);
    Ok(())
}

pub(super) async fn distinct_events_never_share_a_row(dlq: &dyn DLQRepository) -> TestResult {
    let [first, second] = create_events(["a", "a"]);
    let same_id = Envelope::builder("a", &8).event_id(first.event_id()).build()?;
    let events = [first, second, same_id];
    for id in [0, 1, -1] {
        for event in &events {
            dlq.add_failed_event("import", &Entry { id, position: 1, ..event.clone().into() }, "invalid").await?;
        }
    }
    let rows = dlq.get_failed_events(&FailureFilter::default(), 10).await?;
    let expected = events.map(|event| (event, 3));
    assert_eq!(Vec::from_iter(rows.into_iter().map(|row| (row.entry.event, row.attempts))), expected);
    Ok(())
}

pub(super) async fn concurrent_failures_of_one_event_are_all_counted(dlq: &dyn DLQRepository) -> TestResult {
    let entry = Entry::from(Envelope::new("a", &7)?);
    let ids = try_join_all((0..6).map(|_| dlq.add_failed_event("import", &entry, "invalid"))).await?;
    assert_eq!(ids, [ids[0]; 6]);
    assert_eq!(get_row(dlq, ids[0]).await?.attempts, 6);
    Ok(())
}

pub(super) async fn dead_letters_are_filtered_and_paged(dlq: &dyn DLQRepository) -> TestResult {
    let pairs = [("mail", "order.a"), ("audit", "order.b"), ("mail", "user.c"), ("mail", "user.d")];
    let ids @ [a, b, c, resolved] = add_dead_letters(dlq, pairs).await?;
    assert_eq!(dlq.mark_resolved(resolved, "ada").await?, Marked::Done);
    let dead = FailureFilter::default;
    for (filter, expected) in [
        (dead(), &[a, b, c][..]),
        (FailureFilter::any_state(), &ids),
        (FailureFilter { after: Some(b), ..dead() }, &[c]),
        (FailureFilter { subscriber: Some("mail".parse()?), ..dead() }, &[a, c]),
        (FailureFilter { types: Some(TypeFilter::new(["order.*"])?), ..dead() }, &[a, b]),
        (FailureFilter { error_contains: Some("AUDIT".into()), ..dead() }, &[b]),
        (FailureFilter { older_than: Some(HOUR), ..dead() }, &[]),
    ] {
        for limit in [0, 2, usize::MAX] {
            let found_ids = Vec::from_iter(dlq.get_failed_events(&filter, limit).await?.iter().map(|row| row.id));
            assert_eq!(found_ids, expected[..limit.min(expected.len())], "{filter:?}");
        }
        assert_eq!(dlq.count(&filter).await?, expected.len() as u64, "{filter:?}");
    }
    Ok(())
}

pub(super) async fn affected_subscribers_have_dead_or_retrying_rows(dlq: &dyn DLQRepository) -> TestResult {
    let [oldest, b, c, d] =
        add_dead_letters(dlq, [("mail", "a"), ("mail", "b"), ("audit", "c"), ("search", "d")]).await?;
    assert_eq!(
        [dlq.mark_retrying(b).await?, dlq.mark_retrying(c).await?, dlq.mark_resolved(d, "ada").await?],
        [Marked::Done; 3]
    );
    let stats = dlq.get_failure_stats().await?;
    assert_eq!([stats.dead, stats.retrying, stats.resolved, stats.affected_subscribers], [1, 2, 1, 2]);
    assert_eq!(stats.oldest_dead, Some(get_row(dlq, oldest).await?.entry.stored_at));
    assert_eq!(dlq.get_failure_counts().await?, [("mail".to_owned(), 1)].into());
    Ok(())
}

pub(super) async fn loop_resolves_a_replayed_dead_letter_or_fails_it_again(dlq: &dyn DLQRepository) -> TestResult {
    let [a, b, _] = add_dead_letters(dlq, [("import", "a"), ("import", "b"), ("other", "c")]).await?;
    assert_eq!(dlq.get_retrying_events("import", 10).await?, []);
    assert_eq!(dlq.replay(&FailureFilter::default()).await?, 3);
    assert_eq!(dlq.resolve(&FailureFilter::default(), "ada").await?, 0);
    let rows = dlq.get_retrying_events("import", 10).await?;
    assert_eq!(Vec::from_iter(rows.iter().map(|row| (row.id, row.attempts))), [(a, 0), (b, 0)]);

    assert_eq!(dlq.mark_resolved(a, "import").await?, Marked::Done);
    assert_eq!(dlq.add_failed_event("import", &rows[1].entry, "again").await?, b);
    assert_eq!(
        [get_row(dlq, a).await?.state, get_row(dlq, b).await?.state],
        [FailureState::Resolved, FailureState::Dead]
    );
    assert_eq!(dlq.get_retrying_events("import", 10).await?, []);
    Ok(())
}

pub(super) async fn resolved_row_is_final_and_expires_by_age(dlq: &dyn DLQRepository) -> TestResult {
    let [resolved, dead] = add_dead_letters(dlq, [("mail", "a"), ("audit", "b")]).await?;
    assert_eq!(
        dlq.resolve(&FailureFilter { subscriber: Some("mail".parse()?), ..FailureFilter::default() }, "ada").await?,
        1
    );
    for (id, expected) in [(resolved, Marked::Forbidden(FailureState::Resolved)), (-1, Marked::Unknown)] {
        assert_eq!([dlq.mark_retrying(id).await?, dlq.mark_resolved(id, "bob").await?], [expected; 2]);
    }
    assert_eq!(get_row(dlq, resolved).await?.resolved_by.as_deref(), Some("ada"));
    assert_eq!(dlq.delete_resolved_events(HOUR).await?, 0);
    assert_eq!(dlq.delete_resolved_events(Duration::ZERO).await?, 1);
    assert_eq!(dlq.get_failed_event_by_id(resolved).await?, None);
    assert_eq!(get_row(dlq, dead).await?.state, FailureState::Dead);
    Ok(())
}
