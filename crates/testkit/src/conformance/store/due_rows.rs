use super::support::*;
use sendoff_core::{FailureState::*, *};

fn build_retry(entry: &Entry, lane: Lane, due_at: OffsetDateTime) -> DeliveryWrite {
    build_upsert(entry, DeliveryStatus { lane, ..build_status(Retrying, due_at) })
}

/// The positions that `query` returns, and its `next_due_at`.
async fn list_due(store: &TestStore, query: DueQuery<'_>) -> RuleResult<(Vec<Position>, Option<OffsetDateTime>)> {
    let due = store.list_due(&query).await?;
    Ok((get_row_positions(&due.rows), due.next_due_at))
}

pub(super) async fn due_rows_are_sorted_by_due_time_and_then_by_position(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 2).await?;
    let [a, b, c, d, e] = store.publish_entries().await?;
    let now = store.get_time().await?;
    let writes = [
        build_retry(&a, 0, now),
        build_retry(&e, 0, now - HOUR),
        build_retry(&c, 1, now - HOUR),
        build_retry(&b, 0, now - HOUR),
        build_retry(&d, 1, now - HOUR * 2),
    ];
    lease.write_rows(writes).await?;
    let query = lease.build_due_query();
    assert_eq!(list_due(&store, query).await?, (vec![4, 2, 3, 5, 1], None));
    assert_eq!(list_due(&store, DueQuery { limit: Limit { count: 3, ..NO_LIMIT }, ..query }).await?.0, [4, 2, 3]);
    Ok(())
}

pub(super) async fn due_query_selects_its_subscriber_and_lanes(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 3).await?;
    let [a, b, c, d] = store.publish_entries().await?;
    let now = store.get_time().await?;
    lease.write_rows([build_retry(&a, 0, now), build_retry(&b, 1, now)]).await?;
    lease.write_rows([build_retry(&c, 1, now + HOUR), build_retry(&d, 2, now + HOUR * 2)]).await?;

    let query = lease.build_due_query();
    assert_eq!(list_due(&store, DueQuery { lanes: &[2, 0], ..query }).await?, (vec![1], Some(now + HOUR * 2)));
    assert_eq!(list_due(&store, DueQuery { lanes: &[], ..query }).await?, (vec![], None));
    let empty = store.list_due(&DueQuery { subscriber: &parse_id("mail"), ..query }).await?;
    assert_eq!((empty.rows, empty.next_due_at), (vec![], None));
    assert!((now..=store.get_time().await?).contains(&empty.now));
    Ok(())
}

pub(super) async fn due_query_separates_delayed_rows_from_all_others(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let now = store.get_time().await?;
    let statuses = [
        build_status(Delayed, PAST),
        build_status(Delayed, now + HOUR),
        build_queued_status(Resolved, 7, 1),
        build_queued_status(Retrying, 7, 2),
        DeliveryStatus { due_at: Some(PAST), ..build_queued_status(Held, 8, 1) },
        build_status(Retrying, now + HOUR * 2),
        build_queued_status(Held, 9, 1),
        build_status(Resolved, None),
        build_dead_status("failed"),
    ];
    let entries = store.publish_entries::<9>().await?;
    lease.write_rows(entries.iter().zip(statuses).map(|(entry, status)| build_upsert(entry, status))).await?;
    let query = lease.build_due_query();
    assert_eq!(list_due(&store, query).await?, (vec![3, 4, 5], Some(now + HOUR * 2)));
    assert_eq!(list_due(&store, DueQuery { is_delayed: true, ..query }).await?, (vec![1], Some(now + HOUR)));
    Ok(())
}

pub(super) async fn excluded_rows_count_for_neither_the_limit_nor_next_due_at(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let entries = store.publish_entries::<5>().await?;
    let future = store.get_time().await? + HOUR;
    let due_times = [PAST, PAST, PAST + HOUR, future, future + HOUR];
    lease.write_rows(entries.iter().zip(due_times).map(|(entry, due_at)| build_retry(entry, 0, due_at))).await?;

    let mut excluded = Vec::from_iter(-2000..0);
    excluded.extend([entries[0].id, entries[2].id, entries[3].id]);
    let query = DueQuery { excluded: &excluded, limit: Limit { count: 1, ..NO_LIMIT }, ..lease.build_due_query() };
    assert_eq!(list_due(&store, query).await?, (vec![2], Some(future + HOUR)));
    Ok(())
}

pub(super) async fn next_due_at_is_the_first_row_that_the_time_or_the_limit_left_out(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 2).await?;
    let [a, b, c] = store.publish_entries().await?;
    let future = store.get_time().await? + HOUR;
    lease.write_rows([build_retry(&a, 0, PAST), build_retry(&b, 1, PAST + HOUR), build_retry(&c, 0, future)]).await?;
    for (due_by, count, expected) in [
        (None, 1, (vec![1], Some(PAST + HOUR))),
        (None, 2, (vec![1, 2], Some(future))),
        (Some(PAST - HOUR), 10, (vec![], Some(PAST))),
        (Some(PAST), 10, (vec![1], Some(PAST + HOUR))),
        (Some(future + HOUR), 10, (vec![1, 2], Some(future))),
    ] {
        let query = DueQuery { due_by, limit: Limit { count, ..NO_LIMIT }, ..lease.build_due_query() };
        assert_eq!(list_due(&store, query).await?, expected, "due_by {due_by:?}, count {count}");
    }
    Ok(())
}

pub(super) async fn row_becomes_due_by_the_stores_clock(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [entry] = store.publish_entries().await?;
    let due_at = store.get_time().await? + CLOCK_TICK * 3;
    lease.write_rows([build_retry(&entry, 0, due_at)]).await?;
    wait_until("the row is due", || async {
        let due = store.list_due(&lease.build_due_query()).await?;
        let is_returned = !due.rows.is_empty();
        assert!(!is_returned || due_at <= due.now, "the row was returned before its `due_at`");
        assert_eq!(due.next_due_at, (!is_returned).then_some(due_at));
        Ok(is_returned)
    })
    .await
}
