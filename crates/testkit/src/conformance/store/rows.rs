//! The rows that a lane's owner writes through `commit_checkpoint`.

use super::support::*;
use sendoff_core::{FailureState::*, *};

/// Statuses that together set and clear every field, with a distinct value in each.
fn build_varied_statuses() -> Vec<DeliveryStatus> {
    let full = DeliveryStatus {
        lane: 1,
        queue_slot: Some(QueueSlot { key: i64::MIN, sequence_number: i64::MAX }),
        state: Resolved,
        attempts: i32::MAX.cast_unsigned(),
        crashes: 70_000,
        replays: 80_000,
        error: Some(format!("it's \"é\"\n\\{}", "🦀".repeat(1000))),
        due_at: Some(from_unix_micros(1_000_000_000_000_001)),
        first_failed_at: Some(from_unix_micros(-2)),
        last_failed_at: Some(from_unix_micros(1_000_000_000_000_003)),
        resolved_at: Some(from_unix_micros(1_000_000_000_000_004)),
        resolved_by: Some("O'Neil".into()),
    };
    vec![
        full,
        DeliveryStatus::new(0),
        build_queued_status(Retrying, i64::MAX, i64::MIN + 1),
        build_queued_status(Held, 0, 0),
        build_status(Delayed, from_unix_micros(253_402_300_799_999_999)),
        build_dead_status(""),
    ]
}

pub(super) async fn every_kind_of_write_stores_the_status_as_given(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 2).await?;
    let [entry] = store.publish_entries().await?;
    let statuses = build_varied_statuses();
    let id = store.insert_row("billing", &entry, statuses[0].clone()).await?;
    let build_row = |status: &DeliveryStatus| Failure::new(id, lease.id.clone(), entry.clone(), status.clone());
    assert_eq!(lease.get_row(&entry).await?, build_row(&statuses[0]));

    for status in statuses.iter().rev() {
        lease.write_rows([build_upsert(&entry, status.clone())]).await?;
        assert_eq!(lease.get_row(&entry).await?, build_row(status), "`DeliveryWrite::Upsert`");
    }
    for status in statuses.iter().rev() {
        lease.write_rows([DeliveryWrite::Update(entry.id, status.clone())]).await?;
        assert_eq!(lease.get_row(&entry).await?, build_row(status), "`DeliveryWrite::Update`");
    }
    for status in statuses.iter().rev() {
        let update = build_conditional_update(&lease.get_row(&entry).await?, status.clone());
        assert_eq!(store.write_deliveries_if(&[update]).await?, [id]);
        assert_eq!(lease.get_row(&entry).await?, build_row(status), "`ConditionalWrite::Update`");
    }
    Ok(())
}

pub(super) async fn every_read_returns_complete_rows(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 2).await?;
    let statuses = build_varied_statuses();
    let entries = store.commit_and_read(&create_events(statuses.len())).await?;
    lease.write_rows(entries.iter().zip(&statuses).map(|(entry, status)| build_upsert(entry, status.clone()))).await?;

    let rows = lease.list_rows().await?;
    let (records, stored_entries): (Vec<_>, Vec<_>) = rows.iter().cloned().map(Failure::into_parts).unzip();
    assert_eq!(stored_entries, entries);
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.status.clone())), statuses);
    assert_eq!(store.list_delivery_records(&FailureFilter::any_state(), 10).await?, records);
    assert_eq!(lease.list_due_rows().await?, [rows[2].clone(), rows[0].clone()]);
    assert_eq!(lease.list_queue(i64::MIN, NO_LIMIT).await?, rows[..1]);
    assert_eq!(lease.list_queue(i64::MAX, NO_LIMIT).await?, rows[2..3]);
    assert_eq!(lease.list_rows().await?, rows, "a read changed a row");
    Ok(())
}

pub(super) async fn update_and_delete_ignore_a_missing_row(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let [first, second] = store.publish_entries().await?;
    for entry in [&first, &second] {
        store.insert_row("mail", entry, build_dead_status("failed")).await?;
    }
    let other_rows = store.list_all_rows().await?;
    lease
        .write_rows([DeliveryWrite::Update(first.id, DeliveryStatus::new(0)), DeliveryWrite::Delete(second.id)])
        .await?;
    assert_eq!(store.list_all_rows().await?, other_rows);
    Ok(())
}

pub(super) async fn delete_removes_one_row_and_its_id_is_not_reused(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let other = store.lease_consumer("mail", 1).await?;
    let event = create_event("published.twice");
    let entries = store.commit_and_read(&[event.clone(), event]).await?;
    for lease in [&other, &lease] {
        lease.write_rows(entries.iter().map(build_dead_upsert)).await?;
    }
    let deleted_id = lease.get_row(&entries[1]).await?.id;
    lease.write_rows([DeliveryWrite::Delete(entries[1].id)]).await?;
    assert_eq!(get_row_positions(&lease.list_rows().await?), [1]);
    assert_eq!(get_row_positions(&other.list_rows().await?), [1, 2]);
    lease.write_rows([build_dead_upsert(&entries[1])]).await?;
    assert!(lease.get_row(&entries[1]).await?.id > deleted_id);
    Ok(())
}

pub(super) async fn large_commit_assigns_row_ids_in_the_order_of_its_writes(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let mut entries = store.commit_and_read(&create_events(5000)).await?;
    entries.reverse();
    entries.rotate_left(1234);
    lease.write_rows(entries.iter().map(build_dead_upsert)).await?;
    assert!(get_row_positions(&lease.list_rows().await?) == get_positions(&entries), "ids are in another order");

    let status = build_status(Retrying, PAST);
    let build_write = |entry: &Entry| match entry.position % 3 {
        0 => DeliveryWrite::Delete(entry.id),
        1 => DeliveryWrite::Update(entry.id, status.clone()),
        _ => build_upsert(entry, status.clone()),
    };
    lease.write_rows(entries.iter().map(build_write)).await?;
    entries.retain(|entry| entry.position % 3 != 0);
    let rows = lease.list_rows().await?;
    assert!(get_row_positions(&rows) == get_positions(&entries), "an updated row changed its id");
    assert!(rows.iter().all(|row| row.state == Retrying));
    Ok(())
}

pub(super) async fn row_may_have_a_negative_outbox_id_and_position_zero(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let entries = [i64::MIN, -1].map(|id| Entry { id, position: 0, stored_at: PAST, event: create_event("external") });
    store.insert_row("billing", &entries[0], build_dead_status("failed")).await?;
    lease.write_rows([build_dead_upsert(&entries[1])]).await?;
    for entry in &entries {
        let filter = FailureFilter { outbox_ids: Some(vec![entry.id]), through: Some(0), ..FailureFilter::default() };
        let rows = store.list_deliveries(&filter, NO_LIMIT).await?;
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row.entry)), [entry]);
    }

    lease
        .write_rows([DeliveryWrite::Update(i64::MIN, build_status(Retrying, PAST)), DeliveryWrite::Delete(-1)])
        .await?;
    assert_eq!(lease.list_due_rows().await?, [lease.get_row(&entries[0]).await?]);
    assert_eq!(lease.list_rows().await?.len(), 1);
    assert_eq!(store.list_due(&DueQuery { excluded: &[i64::MIN], ..lease.build_due_query() }).await?.rows, []);
    assert_eq!(store.get_bounds().await?.head, 0, "a row adds nothing to the log");
    Ok(())
}

pub(super) async fn row_listings_respect_the_byte_limit_but_return_one_row(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let entries = store.commit_and_read(&create_large_events(12)).await?;
    let build_write = |(entry, sequence_number)| build_upsert(entry, build_queued_status(Retrying, 7, sequence_number));
    lease.write_rows(entries.iter().zip(0..).map(build_write)).await?;
    for (bytes, expected_counts) in [(0, 1..=1), (1, 1..=1), (25_000, 2..=4)] {
        let limit = Limit { bytes, ..NO_LIMIT };
        let due = store.list_due(&DueQuery { limit, ..lease.build_due_query() }).await?;
        assert_eq!(due.next_due_at, Some(PAST), "`next_due_at` covers the rows that {bytes} bytes left out");
        let queued = lease.list_queue(7, limit).await?;
        let listed = store.list_deliveries(&FailureFilter::any_state(), limit).await?;
        for (method, rows) in [("list_due", due.rows), ("list_queued", queued), ("list_deliveries", listed)] {
            let positions = get_row_positions(&rows);
            assert!(expected_counts.contains(&rows.len()), "`{method}` returned {positions:?} for {bytes} bytes");
            assert_eq!(positions, get_positions(&entries[..rows.len()]));
        }
    }
    Ok(())
}

pub(super) async fn maximum_limits_mean_no_limit(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let entries = store.publish_entries::<2>().await?;
    let build_write = |(entry, sequence_number)| build_upsert(entry, build_queued_status(Retrying, 7, sequence_number));
    lease.write_rows(entries.iter().zip(1..).map(build_write)).await?;

    let limit = Limit { count: usize::MAX, bytes: usize::MAX };
    let filter = FailureFilter { through: Some(Position::MAX), ..FailureFilter::any_state() };
    let cursor = QueueSlot { key: 7, sequence_number: 0 };
    assert_eq!(store.read_entries(0, Anchor::default(), limit).await?.entries, entries);
    assert_eq!(store.list_due(&DueQuery { limit, ..lease.build_due_query() }).await?.rows.len(), 2);
    assert_eq!(store.list_queued(&lease.id, &[cursor], usize::MAX, limit).await?.len(), 2);
    assert_eq!(store.list_deliveries(&filter, limit).await?.len(), 2);
    assert_eq!(store.list_delivery_records(&filter, usize::MAX).await?.len(), 2);
    Ok(())
}

pub(super) async fn rows_expire_by_resolved_at_unless_they_have_a_due_time(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let now = store.get_time().await?;
    let resolve_at = |time| build_dead_status("failed").apply(Transition::Resolve { by: "operator" }, time);
    let statuses = [
        build_queued_status(Resolved, 7, 1),
        build_dead_status("failed"),
        build_status(Retrying, PAST),
        resolve_at(now),
        resolve_at(now - HOUR * 2),
        resolve_at(now - HOUR * 3),
        resolve_at(now - HOUR * 4),
    ];
    let entries = store.publish_entries::<7>().await?;
    lease.write_rows(entries.iter().zip(statuses).map(|(entry, status)| build_upsert(entry, status))).await?;
    assert_eq!(store.delete_expired(Expirable::Inbox, Duration::ZERO, 10).await?, 0);
    assert_eq!(store.delete_expired(Expirable::Resolved, HOUR * 5, 10).await?, 0);
    assert_eq!(store.delete_expired(Expirable::Resolved, HOUR, 2).await?, 2);
    assert_eq!(store.delete_expired(Expirable::Resolved, HOUR, 10).await?, 1);
    assert_eq!(get_row_positions(&lease.list_rows().await?), [1, 2, 3, 4]);

    lease.write_rows([DeliveryWrite::Update(entries[0].id, build_status(Resolved, None))]).await?;
    assert_eq!(store.delete_expired(Expirable::Resolved, Duration::ZERO, 10).await?, 2);
    assert_eq!(get_row_positions(&lease.list_rows().await?), [2, 3]);
    Ok(())
}
