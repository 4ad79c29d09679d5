use super::support::*;
use sendoff_core::*;

/// The positions of the rows that `filter` lists, after checking that the counts and the records agree.
async fn list_matching_positions(store: &TestStore, filter: FailureFilter) -> RuleResult<Vec<Position>> {
    let rows = store.list_deliveries(&filter, NO_LIMIT).await?;
    assert!(rows.is_sorted_by(|a, b| a.id < b.id), "rows are listed by id");
    let counted: u64 = store.count_deliveries(&filter).await?.iter().map(|count| count.rows).sum();
    assert_eq!(counted, rows.len() as u64, "counting and listing disagree on {filter:?}");
    let first_records = Vec::from_iter(rows.iter().take(3).map(|row| row.clone().into_parts().0));
    assert_eq!(store.list_delivery_ids(&filter, 3).await?, Vec::from_iter(rows.iter().take(3).map(|row| row.id)));
    assert_eq!(
        store.list_delivery_records(&filter, 3).await?,
        first_records,
        "records and rows disagree on {filter:?}"
    );
    Ok(get_row_positions(&rows))
}

pub(super) async fn rows_must_meet_every_condition_of_a_filter(store: TestStore) -> RuleResult {
    let (lease, [a, b, c, d]) = (store.lease_consumer("billing", 1).await?, store.publish_entries().await?);
    let first = store.insert_row(&lease.id, &a, build_dead_status("timeout")).await?;
    let second = store.insert_row("mail", &b, build_dead_status("refused")).await?;
    lease.write_rows([build_upsert(&c, build_dead_status("timeout").apply(Transition::Replay, PAST))]).await?;
    let fourth = store.insert_row(&lease.id, &d, build_dead_status("refused")).await?;

    let (dead, any) = (FailureFilter::default, FailureFilter::any_state);
    let billing = || FailureFilter { subscriber: Some(lease.id.clone()), ..any() };
    for (filter, expected) in [
        (dead(), vec![1, 2, 4]),
        (any(), vec![1, 2, 3, 4]),
        (billing(), vec![1, 3, 4]),
        (FailureFilter { states: vec![FailureState::Retrying, FailureState::Held], ..any() }, vec![3]),
        (FailureFilter { states: vec![], ..any() }, vec![]),
        (FailureFilter { ids: Some(vec![fourth, i64::MAX, first, first]), ..dead() }, vec![1, 4]),
        (FailureFilter { ids: Some(vec![first, second]), ..billing() }, vec![1]),
        (FailureFilter { ids: Some(vec![]), ..dead() }, vec![]),
        (FailureFilter { through: Some(3), ..billing() }, vec![1, 3]),
        (FailureFilter { after: Some(second), ..dead() }, vec![4]),
        (FailureFilter { outbox_ids: Some(vec![c.id, b.id]), ..any() }, vec![2, 3]),
        (FailureFilter { outbox_ids: Some(vec![a.id, b.id]), ids: Some(vec![second, fourth]), ..any() }, vec![2]),
        (FailureFilter { outbox_ids: Some(vec![]), ..any() }, vec![]),
        (FailureFilter { event_id: Some(c.event.event_id()), ..any() }, vec![3]),
        (FailureFilter { event_id: Some(c.event.event_id()), ..dead() }, vec![]),
        (FailureFilter { error_contains: Some("refused".into()), ..billing() }, vec![4]),
    ] {
        assert_eq!(list_matching_positions(&store, filter.clone()).await?, expected, "{filter:?}");
    }
    Ok(())
}

pub(super) async fn paging_visits_every_row_once(store: TestStore) -> RuleResult {
    let (entries, mut ids) = (store.publish_entries::<7>().await?, Vec::new());
    for (entry, name) in entries.iter().rev().zip(["mail", "billing"].into_iter().cycle()) {
        ids.push(store.insert_row(name, entry, build_dead_status("failed")).await?);
    }
    let mut filter = FailureFilter::default();
    for expected in ids.chunks(3) {
        let page = store.list_deliveries(&filter, Limit { count: 3, ..NO_LIMIT }).await?;
        assert_eq!(Vec::from_iter(page.iter().map(|row| row.id)), expected);
        filter.after = expected.last().copied();
    }
    assert_eq!(store.list_deliveries(&filter, NO_LIMIT).await?, []);
    let early = FailureFilter { through: Some(entries[1].position), ..FailureFilter::default() };
    assert_eq!(Vec::from_iter(store.list_deliveries(&early, NO_LIMIT).await?.iter().map(|row| row.id)), ids[5..]);
    Ok(())
}

pub(super) async fn error_text_is_matched_literally(store: TestStore) -> RuleResult {
    let errors = ["100% Full", "a_b", "axb", "it's \"quoted\"", "back\\slash", "É [a]* ?", "'; drop table x; --"];
    let (lease, entries) = (store.lease_consumer("billing", 1).await?, store.publish_entries::<8>().await?);
    for (entry, error) in entries.iter().zip(errors) {
        store.insert_row(&lease.id, entry, build_dead_status(error)).await?;
    }
    lease.write_rows([build_upsert(&entries[7], build_status(FailureState::Dead, None))]).await?;
    for (text, expected) in [
        ("%", &[1][..]),
        ("0% fULL", &[1]),
        ("a_b", &[2]),
        ("a.b", &[]),
        ("'s \"", &[4]),
        ("\\", &[5]),
        ("É [A]*", &[6]),
        ("é", &[]),
        ("?", &[6]),
        ("'; DROP", &[7]),
        ("", &[1, 2, 3, 4, 5, 6, 7]),
    ] {
        let filter = FailureFilter { error_contains: Some(text.into()), ..FailureFilter::default() };
        assert_eq!(list_matching_positions(&store, filter).await?, expected, "{text:?}");
    }
    Ok(())
}

pub(super) async fn type_patterns_are_matched_literally(store: TestStore) -> RuleResult {
    let names = ["a_b.x", "acb.x", "a_b", "a_b.x.y", "A_B.x", "a%.x", "it's.x", "a?[b]\\.x", "a_bc.x"];
    for entry in store.commit_and_read(&names.map(create_event)).await? {
        store.insert_row("billing", &entry, build_dead_status("failed")).await?;
    }
    for (patterns, expected) in [
        (&["a_b.*"][..], &[1, 4][..]),
        (&["a_b.x"], &[1]),
        (&["a%.*"], &[6]),
        (&["it's.*", "a_b"], &[3, 7]),
        (&["a?[b]\\.*"], &[8]),
        (&["*"], &[1, 2, 3, 4, 5, 6, 7, 8, 9]),
    ] {
        let filter = FailureFilter { types: Some(parse_types(patterns)), ..FailureFilter::default() };
        assert_eq!(list_matching_positions(&store, filter).await?, expected, "{patterns:?}");
    }
    Ok(())
}

pub(super) async fn age_filters_use_the_last_failure(store: TestStore) -> RuleResult {
    let [old, recent, never_failed] = store.publish_entries().await?;
    let now = store.get_time().await?;
    for (entry, age) in [(&old, HOUR * 3), (&recent, HOUR)] {
        let status = DeliveryStatus { last_failed_at: Some(now - age), ..build_dead_status("failed") };
        store.insert_row("billing", entry, status).await?;
    }
    store.insert_row("billing", &never_failed, build_status(FailureState::Dead, None)).await?;
    for (older_than, newer_than, expected) in [
        (Some(Duration::ZERO), None, vec![1, 2]),
        (Some(HOUR * 2), None, vec![1]),
        (None, Some(HOUR * 2), vec![2]),
        (None, Some(HOUR / 2), vec![]),
        (Some(HOUR * 2), Some(HOUR * 4), vec![1]),
    ] {
        let filter = FailureFilter { older_than, newer_than, ..FailureFilter::default() };
        assert_eq!(list_matching_positions(&store, filter.clone()).await?, expected, "{filter:?}");
    }
    Ok(())
}

pub(super) async fn counts_are_grouped_by_subscriber_and_state(store: TestStore) -> RuleResult {
    use FailureState::{Dead, Held, Retrying};
    let lease = store.lease_consumer("billing", 1).await?;
    let [a] = store.publish_entries().await?;
    wait_for_clock_tick().await;
    let [b, c, d] = store.publish_entries().await?;
    let build_write = |entry, status, attempts| build_upsert(entry, DeliveryStatus { attempts, ..status });
    lease.write_rows([build_write(&a, build_queued_status(Retrying, 7, 1), 9), build_dead_upsert(&d)]).await?;
    let writes = [
        build_write(&a, build_status(Dead, None), 2_000_000_000),
        build_write(&b, build_queued_status(Dead, 7, 2), 1_000_000_000),
        build_write(&c, build_queued_status(Held, 7, 3), 0),
        DeliveryWrite::Delete(d.id),
    ];
    lease.write_rows(writes).await?;
    store.insert_row("mail", &d, build_dead_status("failed")).await?;

    let build_count = |name, state, rows, queued_count, attempts, oldest| FailureCount {
        subscriber: parse_id(name),
        state,
        rows,
        queued_count,
        attempts,
        oldest,
    };
    let expected = [
        build_count("billing", Held, 1, 1, 0, c.stored_at),
        build_count("billing", Dead, 2, 1, 3_000_000_000, a.stored_at),
        build_count("mail", Dead, 1, 0, 1, d.stored_at),
    ];
    // A store may answer the first from running totals, and must read the rows for the second.
    for types in [None, Some(parse_types(&["order.*"]))] {
        let mut counts = store.count_deliveries(&FailureFilter { types, ..FailureFilter::any_state() }).await?;
        counts.sort_by_key(|count| (count.subscriber.clone(), count.state));
        assert_eq!(counts, expected);
    }
    Ok(())
}

pub(super) async fn row_lag_starts_at_the_earliest_due_time(store: TestStore) -> RuleResult {
    let (lease, start) = (store.lease_consumer("billing", 1).await?, store.get_time().await?);
    let build_delayed = |name, due_at| Envelope::builder(name, &1).deliver_at(due_at).build();
    let [dead, resolved] = store.publish_entries().await?;
    let events = [build_delayed("retried", start + HOUR)?, build_delayed("reminder", start + HOUR * 2)?];
    let delayed = store.commit_and_read(&events).await?;
    wait_for_clock_tick().await;
    let held = store.commit_and_read(&[build_delayed("held", start - HOUR)?]).await?.remove(0);
    let reminder = build_upsert(&delayed[1], build_status(FailureState::Delayed, start + HOUR * 2));
    let resolved = build_upsert(&resolved, build_queued_status(FailureState::Resolved, 8, 1));
    lease.write_rows([build_dead_upsert(&dead), resolved, reminder]).await?;
    assert!(store.measure_row_lag(None, start + HOUR).await?.is_empty(), "none of the rows is lag");

    let retry = build_upsert(&delayed[0], build_status(FailureState::Retrying, start + HOUR * 4));
    lease.write_rows([retry, build_upsert(&held, build_queued_status(FailureState::Held, 7, 1))]).await?;
    for (patterns, now, overdue_count, earliest_due_at) in [
        (None, start + HOUR, 0, held.stored_at),
        (None, start + HOUR * 2, 1, held.stored_at),
        (Some(parse_types(&["retried", "reminder"])), start + HOUR * 3, 1, start + HOUR),
        (Some(parse_types(&["reminder"])), start + HOUR * 3, 1, start + HOUR * 2),
    ] {
        let lags = Vec::from_iter(store.measure_row_lag(patterns.as_ref(), now).await?);
        assert_eq!(lags, [(parse_id("billing"), RowLag { overdue_count, earliest_due_at })], "{patterns:?}");
    }
    Ok(())
}

pub(super) async fn event_fields_select_rows_and_entries(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 1).await?;
    let build_event = |event_type, key: &str, tenant_id: &str| {
        Envelope::builder(event_type, &1).key(key).tenant_id(tenant_id).metadata_value("request_id", key).build()
    };
    let events = [build_event("a.x", "k%", "t1")?, build_event("a.y", "K%", "t2")?, build_event("b", "k%", "t2")?];
    store.append_events(&events).await?;
    let head = store.get_bounds().await?.head;
    let entries = store.read_entries(0, Anchor::default(), NO_LIMIT).await?.entries;
    // The last row may refer to the log.
    let statuses = [build_dead_status("first"), build_dead_status("second"), DeliveryStatus::new(0)];
    lease.write_rows(entries.iter().zip(statuses).map(|(entry, status)| build_upsert(entry, status))).await?;

    let to_text = |text: &str| Some(text.to_owned());
    for (filter, expected) in [
        (EventFilter::default(), vec![1, 2, 3]),
        (EventFilter { key: to_text("k%"), ..EventFilter::default() }, vec![1, 3]),
        (EventFilter { key: to_text("k"), ..EventFilter::default() }, vec![]),
        (EventFilter { tenant_id: to_text("t2"), ..EventFilter::default() }, vec![2, 3]),
        (
            EventFilter { tenant_id: to_text("t2"), types: Some(TypeFilter::new(["a.*"])?), ..EventFilter::default() },
            vec![2],
        ),
        (EventFilter { metadata_contains: to_text("k%"), ..EventFilter::default() }, vec![1, 3]),
    ] {
        let expected_ids = Vec::from_iter(expected.iter().map(|&position| entries[position as usize - 1].id));
        assert_eq!(store.find_matching_ids(0, head, &filter).await?, expected_ids, "{filter:?}");
        let EventFilter { key, tenant_id, types, metadata_contains } = filter;
        let filter = FailureFilter { key, tenant_id, types, metadata_contains, ..FailureFilter::any_state() };
        let mut positions = list_matching_positions(&store, filter).await?;
        positions.sort_unstable();
        assert_eq!(positions, expected);
    }
    assert_eq!(store.find_matching_ids(1, 2, &EventFilter::default()).await?, [entries[1].id]);
    let expected_terms = SearchTerms { position: 2, key: to_text("K%"), request_id: to_text("K%") };
    assert_eq!(store.list_search_terms(1, 2).await?, [expected_terms]);

    let (sender, receiver) = std::sync::mpsc::channel();
    let visitor = move |record: ErrorRecord<'_>| {
        let _ = sender.send(format!("{} {} {:?} {:?}", record.subscriber, record.error, record.key, record.tenant_id));
    };
    let filter = FailureFilter { tenant_id: to_text("t2"), ..FailureFilter::any_state() };
    store.visit_errors(&filter, std::sync::Arc::new(visitor)).await?;
    assert_eq!(Vec::from_iter(receiver.try_iter()), [r#"billing second Some("K%") Some("t2")"#]);
    Ok(())
}

pub(super) async fn resolved_rows_are_selected_by_their_outcome(store: TestStore) -> RuleResult {
    let [a, b, c] = store.publish_entries().await?;
    let resolve = |by| build_dead_status("timeout").apply(Transition::Resolve { by }, PAST);
    store.insert_row("billing", &a, resolve(DeliveryStatus::RESOLVED_BY_REPLAY)).await?;
    store.insert_row("billing", &b, resolve("ada")).await?;
    store.insert_row("billing", &c, build_dead_status("timeout")).await?;
    for (is_delivered, expected) in [(true, [1]), (false, [2])] {
        let filter = FailureFilter { is_delivered: Some(is_delivered), ..FailureFilter::any_state() };
        assert_eq!(list_matching_positions(&store, filter).await?, expected);
    }
    Ok(())
}
