use super::support::*;
use sendoff_core::{FailureState::*, *};

fn build_held_upsert(entry: &Entry, key: OrderingKey, sequence_number: i64) -> DeliveryWrite {
    build_upsert(entry, build_queued_status(Held, key, sequence_number))
}

async fn list_key_queues(store: &TestStore, lease: &Lease, lanes: &[Lane]) -> RuleResult<Vec<KeyQueue>> {
    let mut queues = store.list_key_queues(&lease.id, lanes).await?;
    queues.sort_by_key(|queue| queue.key);
    Ok(queues)
}

pub(super) async fn key_queue_summary_follows_sequence_numbers(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 3).await?;
    let [a, b, c, d, e, f] = store.publish_entries().await?;
    let writes = [
        build_held_upsert(&a, -7, 1 << 40),
        build_upsert(&b, build_queued_status(Dead, -7, -5)),
        build_held_upsert(&c, -7, 0),
        build_upsert(&d, DeliveryStatus { lane: 1, ..build_queued_status(Resolved, 8, 3) }),
        build_upsert(&e, DeliveryStatus { lane: 2, ..build_queued_status(Retrying, 9, 3) }),
        build_dead_upsert(&f),
    ];
    lease.write_rows(writes).await?;
    store.insert_row("mail", &a, build_queued_status(Retrying, -7, -9)).await?;

    let long =
        KeyQueue { lane: 0, key: -7, head_state: Dead, first_sequence_number: -5, last_sequence_number: 1 << 40 };
    let short = KeyQueue { lane: 1, key: 8, head_state: Resolved, first_sequence_number: 3, last_sequence_number: 3 };
    assert_eq!(list_key_queues(&store, &lease, &[1, 0]).await?, [long, short]);
    assert_eq!(list_key_queues(&store, &lease, &[]).await?, []);

    let unlinked = DeliveryStatus { lane: 1, ..build_status(Resolved, None) };
    lease.write_rows([DeliveryWrite::Delete(b.id), DeliveryWrite::Update(d.id, unlinked)]).await?;
    let shortened = KeyQueue { head_state: Held, first_sequence_number: 0, ..long };
    assert_eq!(list_key_queues(&store, &lease, &[0, 1]).await?, [shortened]);
    Ok(())
}

pub(super) async fn queued_rows_follow_each_cursor_in_turn(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let entries = store.publish_entries::<7>().await?;
    let slots = [(7, 10), (7, -3), (7, 2), (7, -8), (8, 2), (8, 1), (9, 1)];
    let build_write = |(entry, (key, sequence_number))| build_held_upsert(entry, key, sequence_number);
    lease.write_rows(entries.iter().zip(slots).map(build_write)).await?;
    store.insert_row("mail", &entries[0], build_queued_status(Held, 7, 1)).await?;

    for (cursors, rows_per_queue, count, expected) in [
        (&[(7, i64::MIN)][..], 10, 10, &[4, 2, 3, 1][..]),
        (&[(7, -3)], 10, 10, &[3, 1]),
        (&[(7, 10), (8, i64::MAX), (5, 0)], 10, 10, &[]),
        (&[(8, 0), (7, -8), (9, 0)], 2, 10, &[6, 5, 2, 3, 7]),
        (&[(9, 0), (7, -8), (8, 0)], 2, 4, &[7, 2, 3, 6]),
        (&[], 10, 10, &[]),
    ] {
        let cursors = Vec::from_iter(cursors.iter().map(|&(key, sequence_number)| QueueSlot { key, sequence_number }));
        let rows = store.list_queued(&lease.id, &cursors, rows_per_queue, Limit { count, ..NO_LIMIT }).await?;
        assert_eq!(get_row_positions(&rows), expected, "{cursors:?}");
    }
    Ok(())
}

pub(super) async fn one_call_reads_a_thousand_key_queues(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let entries = store.commit_and_read(&create_events(1100)).await?;
    lease.write_rows(entries.iter().zip(1..).map(|(entry, key)| build_held_upsert(entry, key, 1))).await?;
    assert_eq!(store.list_key_queues(&lease.id, &[0]).await?.len(), 1100);
    let cursors = Vec::from_iter((1..=1100).rev().map(|key| QueueSlot { key, sequence_number: 0 }));
    let rows = store.list_queued(&lease.id, &cursors, 1, NO_LIMIT).await?;
    assert_eq!(get_row_positions(&rows), Vec::from_iter((1..=1100).rev()));
    Ok(())
}

pub(super) async fn commit_may_reuse_a_queue_slot_that_it_frees(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [a, b, c, d] = store.publish_entries().await?;
    lease.write_rows([build_held_upsert(&a, 7, 1), build_held_upsert(&b, 7, 2)]).await?;
    let writes = [
        build_held_upsert(&c, 7, 1),
        build_held_upsert(&d, 7, 2),
        DeliveryWrite::Delete(a.id),
        DeliveryWrite::Update(b.id, build_dead_status("failed")),
    ];
    lease.write_rows(writes).await?;
    assert_eq!(get_row_positions(&lease.list_queue(7, NO_LIMIT).await?), [3, 4]);
    Ok(())
}

pub(super) async fn write_of_one_row_never_changes_another(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [held, a, b, c] = store.publish_entries().await?;
    let build_dead_head = |entry, sequence_number| build_upsert(entry, build_queued_status(Dead, 7, sequence_number));
    lease.write_rows([build_dead_head(&a, 1), build_dead_head(&b, 2), build_dead_head(&c, 3)]).await?;
    lease.write_rows([build_held_upsert(&held, 7, 4)]).await?;
    let expected = lease.get_row(&held).await?;

    lease.write_rows([DeliveryWrite::Delete(a.id)]).await?;
    assert_eq!(lease.get_row(&held).await?, expected);
    let resolve = build_conditional_update(&lease.get_row(&b).await?, build_status(Resolved, None));
    assert_eq!(store.write_deliveries_if(&[resolve]).await?.len(), 1);
    assert!(store.update_consumer(&lease.id, &build_reset(1)).await?);
    assert_eq!(lease.list_rows().await?, [expected]);

    let lease = store.claim_lanes("billing", lease.worker, &[0]).await?;
    lease.write_rows([build_dead_head(&a, 1)]).await?;
    lease.write_rows([DeliveryWrite::Delete(a.id)]).await?;
    assert_eq!(lease.list_due_rows().await?, [], "the store made the new head of the queue due");
    Ok(())
}
