use super::support::*;
use sendoff_core::{FailureState::*, *};

pub(super) async fn insert_needs_no_consumer_and_keeps_an_existing_row(store: TestStore) -> RuleResult {
    let [first, second] = store.publish_entries().await?;
    let id = store.insert_row("unregistered", &first, build_status(Resolved, None)).await?;
    let existing = Failure::new(id, parse_id("unregistered"), first.clone(), build_status(Resolved, None));
    let inserts = [("unregistered", &first), ("unregistered", &second), ("other", &first)]
        .map(|(subscriber, entry)| build_insert(subscriber, entry, build_dead_status("failed")));
    let written_ids = store.write_deliveries_if(&inserts).await?;

    let rows = store.list_all_rows().await?;
    assert_eq!((rows.len(), &rows[0]), (3, &existing));
    assert_eq!(collect_sorted(written_ids), [rows[1].id, rows[2].id]);
    assert!(store.list_consumers(None).await?.is_empty());
    assert!(store.write_deliveries_if(&[]).await?.is_empty());
    Ok(())
}

pub(super) async fn conditional_update_compares_state_attempts_replays_and_slot(store: TestStore) -> RuleResult {
    let [entry] = store.publish_entries().await?;
    store.insert_row("billing", &entry, build_queued_status(Dead, 7, 1)).await?;
    let row = store.list_all_rows().await?.remove(0);
    for stale in [
        Failure { id: row.id + 1, ..row.clone() },
        Failure { state: Retrying, ..row.clone() },
        Failure { attempts: 1, ..row.clone() },
        Failure { replays: 1, ..row.clone() },
        Failure { queue_slot: None, ..row.clone() },
        Failure { queue_slot: Some(QueueSlot { key: 8, sequence_number: 1 }), ..row.clone() },
        Failure { queue_slot: Some(QueueSlot { key: 7, sequence_number: 2 }), ..row.clone() },
    ] {
        let update = build_conditional_update(&stale, build_status(Resolved, None));
        assert!(store.write_deliveries_if(&[update]).await?.is_empty(), "the condition held for {stale:?}");
        assert_eq!(store.list_all_rows().await?, std::slice::from_ref(&row));
    }

    let equivalent = Failure { crashes: 3, error: Some("other".into()), due_at: Some(PAST), ..row.clone() };
    let unlink = build_conditional_update(&equivalent, build_status(Dead, None));
    assert_eq!(store.write_deliveries_if(&[unlink]).await?, [row.id], "other fields are no part of the condition");
    let update = build_conditional_update(&row, build_status(Resolved, None));
    assert!(store.write_deliveries_if(&[update]).await?.is_empty(), "the row has left its queue");
    Ok(())
}

pub(super) async fn failed_condition_skips_only_its_own_write(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let entries = store.publish_entries::<5>().await?;
    lease.write_rows(entries[..4].iter().map(build_dead_upsert)).await?;
    let rows = lease.list_rows().await?;
    let recreated_and_changed = [build_dead_upsert(&entries[0]), build_upsert(&entries[1], DeliveryStatus::new(0))];
    lease.write_rows([DeliveryWrite::Delete(entries[0].id), DeliveryWrite::Delete(entries[2].id)]).await?;
    lease.write_rows(recreated_and_changed).await?;

    let status = build_status(Retrying, PAST);
    let mut writes = Vec::from_iter(rows.iter().map(|row| build_conditional_update(row, status.clone())));
    writes.insert(1, build_insert("billing", &entries[4], status));
    let written_ids = collect_sorted(store.write_deliveries_if(&writes).await?);
    let due = lease.list_due_rows().await?;
    assert_eq!(get_row_positions(&due), [4, 5]);
    assert_eq!(written_ids, [due[0].id, due[1].id]);
    assert_eq!(lease.list_rows().await?.len(), 4);
    Ok(())
}

/// Four tasks write the same rows, two of them in reverse order. Each row must have exactly one writer.
async fn assert_one_writer_for_each_row(
    store: &TestStore,
    build_writes: impl Fn(DeliveryStatus) -> Vec<ConditionalWrite>,
) -> RuleResult {
    let ids_by_task = run_concurrently(store, 4, |store, task_index| {
        let by = task_index.to_string();
        let mut writes = build_writes(DeliveryStatus::new(0).apply(Transition::Resolve { by: &by }, PAST));
        if task_index % 2 == 1 {
            writes.reverse();
        }
        async move {
            let ids = store.write_deliveries_if(&writes).await?;
            Ok(Vec::from_iter(ids.into_iter().map(|id| (id, Some(by.clone())))))
        }
    });
    let reported = collect_sorted(ids_by_task.await?.concat());
    let stored = Vec::from_iter(store.list_all_rows().await?.into_iter().map(|row| (row.id, row.resolved_by)));
    assert_eq!(stored.len(), 40);
    assert_eq!(reported, stored);
    Ok(())
}

pub(super) async fn concurrent_inserts_create_each_row_once(store: TestStore) -> RuleResult {
    let entries = store.publish_entries::<40>().await?;
    assert_one_writer_for_each_row(&store, |status| {
        entries.iter().map(|entry| build_insert("billing", entry, status.clone())).collect()
    })
    .await
}

pub(super) async fn concurrent_conditional_updates_write_each_row_once(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    lease.write_rows(store.publish_entries::<40>().await?.iter().map(build_dead_upsert)).await?;
    let rows = lease.list_rows().await?;
    assert_one_writer_for_each_row(&store, |status| {
        rows.iter().map(|row| build_conditional_update(row, status.clone())).collect()
    })
    .await
}

pub(super) async fn conditional_update_never_overwrites_a_concurrent_commit(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [entry] = store.publish_entries().await?;
    lease.write_rows([build_dead_upsert(&entry)]).await?;
    let resolve = build_conditional_update(&lease.get_row(&entry).await?, build_status(Resolved, None));

    let commit = lease.build_commit(1, [DeliveryWrite::Update(entry.id, build_status(Retrying, PAST))]);
    let transaction = lease.begin_with_commit(&commit).await?;
    let operator = spawn_beside_transaction(async move { store.write_deliveries_if(&[resolve]).await }).await;
    transaction.commit().await?;
    operator.await??;
    assert_eq!(lease.get_row(&entry).await?.state, Retrying);
    Ok(())
}
