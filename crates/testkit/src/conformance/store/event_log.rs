use super::support::*;
use sendoff_core::*;

pub(super) async fn new_log_is_empty(store: TestStore) -> RuleResult {
    assert_eq!(store.get_bounds().await?, Bounds { pruned: 0, head: 0 });
    assert_eq!(store.read_entries(0, Anchor::default(), NO_LIMIT).await?.entries, []);
    assert_eq!(store.read_headers(0, 10).await?, []);
    assert_eq!(store.find_position_before(store.get_time().await?).await?, 0);
    Ok(())
}

pub(super) async fn commits_get_dense_positions_in_order(store: TestStore) -> RuleResult {
    let (events, mut ids) = (create_events(1200), Vec::new());
    for batch in [&events[..1], &events[1..4], &events[4..]] {
        ids.extend(store.commit_events(batch).await?);
    }
    assert_eq!(store.get_bounds().await?, Bounds { pruned: 0, head: 1200 });
    let entries = store.read_entries_after(0).await?;
    assert_eq!(get_positions(&entries), Vec::from_iter(1..=1200));
    assert_eq!(Vec::from_iter(entries.iter().map(|entry| entry.id)), ids);
    assert_eq!(store.read_events().await?, events);
    Ok(())
}

pub(super) async fn read_starts_after_the_position_and_respects_the_count(store: TestStore) -> RuleResult {
    store.publish_entries::<3>().await?;
    let all = [store.read_entries_after(0).await?, store.commit_and_read(&create_events(3)).await?].concat();
    for after in 0..6 {
        let page = store.read_entries(after as u64, Anchor::default(), Limit { count: 2, ..NO_LIMIT }).await?.entries;
        assert!((1..=2).contains(&page.len()) && all[after..].starts_with(&page), "after {after}: {page:?}");
    }
    assert_eq!(store.read_entries(6, Anchor::default(), NO_LIMIT).await?.entries, []);
    assert_eq!(store.read_entries(1_000_000, Anchor::default(), NO_LIMIT).await?.entries, []);
    Ok(())
}

pub(super) async fn read_respects_the_byte_limit_but_returns_one_entry(store: TestStore) -> RuleResult {
    store.commit_and_read(&create_large_events(12)).await?;
    assert_eq!(
        get_positions(&store.read_entries(0, Anchor::default(), Limit { bytes: 1, ..NO_LIMIT }).await?.entries),
        [1]
    );
    let page =
        get_positions(&store.read_entries(2, Anchor::default(), Limit { bytes: 25_000, ..NO_LIMIT }).await?.entries);
    assert!(!page.is_empty() && [3, 4, 5, 6].starts_with(&page), "25 kB of 10 kB events gave {page:?}");
    Ok(())
}

pub(super) async fn entries_and_pages_carry_the_stores_time(store: TestStore) -> RuleResult {
    let before = store.get_time().await?;
    store.commit_and_read(&[Envelope::builder("order.placed", &1).timestamp(before - HOUR).build()?]).await?;
    wait_for_clock_tick().await;
    let read_start = store.get_time().await?;
    let page = store.read_entries(0, Anchor::default(), NO_LIMIT).await?;
    assert!((before..read_start).contains(&page.entries[0].stored_at));
    assert!((read_start..=store.get_time().await?).contains(&page.now));
    Ok(())
}

pub(super) async fn headers_agree_with_entries(store: TestStore) -> RuleResult {
    let keyed =
        Envelope::builder("order.paid", &1).key("order-1").deliver_at(store.get_time().await? + HOUR).build()?;
    let entries = store.commit_and_read(&[create_event("a"), keyed, create_event("b"), create_event("c")]).await?;
    assert_eq!(store.read_headers(1, 2).await?, Vec::from_iter(entries[1..3].iter().map(Header::from)));
    assert_eq!(store.read_headers(4, 2).await?, []);
    Ok(())
}

pub(super) async fn find_headers_filters_by_range_and_type(store: TestStore) -> RuleResult {
    let delayed = Envelope::builder("a_b.x", &1).key("k").deliver_at(store.get_time().await? + HOUR).build()?;
    store.commit_and_read(&[create_event("a_b.x"), create_event("acb.x"), delayed]).await?;
    store.commit_and_read(&["A_B.x", "a?[b].x", "a_b", "a_b.y"].map(create_event)).await?;
    let headers = store.read_headers(0, 10).await?;
    let many_patterns = Vec::from_iter((0..1500).map(|index| format!("type{index}")).chain(["a_b.*".to_owned()]));
    let many_patterns = Vec::from_iter(many_patterns.iter().map(String::as_str));
    for (after, through, patterns, expected) in [
        (0, 7, &["a_b.*"][..], &[1, 3, 7][..]),
        (1, 6, &["a_b.*"], &[3]),
        (0, 100, &["a?[b].*", "a_b"], &[5, 6]),
        (2, 4, &["*"], &[3, 4]),
        (4, 4, &["*"], &[]),
        (0, 7, &many_patterns, &[1, 3, 7]),
    ] {
        let expected = Vec::from_iter(expected.iter().map(|position| headers[position - 1].clone()));
        assert_eq!(store.find_headers(after, through, &parse_types(patterns)).await?, expected, "{after}..={through}");
    }

    store.lease_consumer("billing", 1).await?.finish_through(3).await?;
    while store.delete_entries(3, Duration::ZERO, 10).await? > 0 {}
    assert_eq!(store.find_headers(0, 4, &parse_types(&["*"])).await?, headers[3..4]);
    Ok(())
}

pub(super) async fn lookup_by_ids_returns_committed_entries_by_position(store: TestStore) -> RuleResult {
    let mut ids = store.commit_events(&create_events(3)).await?;
    let mut transaction = store.begin(TransactionKind::Application).await?;
    transaction.stage(&create_events(2)).await?;
    transaction.rollback().await?;
    ids.extend(store.commit_events(&create_events(2)).await?);

    // Before any call of `get_bounds`: a caller may look for an entry as soon as it is committed.
    let found = store.find_entries(Lookup::Ids(&[ids[4], i64::MAX, ids[0], -1, ids[2], ids[0]])).await?;
    let all = store.read_entries_after(0).await?;
    assert_eq!(found, [0, 2, 4].map(|index| all[index].clone()));
    assert_eq!(store.find_entries(Lookup::Ids(&Vec::from_iter(0..=ids[4] + 5))).await?, all);
    assert_eq!(store.find_entries(Lookup::Ids(&[])).await?, []);
    Ok(())
}

pub(super) async fn event_published_twice_is_two_entries(store: TestStore) -> RuleResult {
    let repeated = create_event("order.placed");
    store.commit_events(&[repeated.clone(), create_event("order.paid")]).await?;
    assert_eq!(get_positions(&store.find_entries(Lookup::Event(repeated.event_id())).await?), [1]);
    store.commit_events(std::slice::from_ref(&repeated)).await?;
    let found = store.find_entries(Lookup::Event(repeated.event_id())).await?;
    assert_eq!(get_positions(&found), [1, 3]);
    assert_ne!(found[0].id, found[1].id);
    assert!(found.iter().all(|entry| entry.event == repeated));
    assert_eq!(store.find_entries(Lookup::Event(Uuid::new_v4())).await?, []);
    Ok(())
}

pub(super) async fn find_position_before_locates_the_first_entry_from_a_time(store: TestStore) -> RuleResult {
    let start = store.get_time().await?;
    store.publish_entries::<3>().await?;
    wait_for_clock_tick().await;
    let middle = store.get_time().await?;
    let [fourth, _] = store.publish_entries().await?;
    assert_eq!(store.find_position_before(start - HOUR).await?, 0);
    assert_eq!(store.find_position_before(middle).await?, 3);
    assert_eq!(store.find_position_before(fourth.stored_at).await?, 3);
    assert_eq!(store.find_position_before(start + HOUR).await?, 5);
    Ok(())
}

pub(super) async fn late_commit_is_not_skipped(store: TestStore) -> RuleResult {
    let (slow, quick) = (create_event("slow"), create_event("quick"));
    let mut open = store.begin(TransactionKind::Application).await?;
    open.stage(std::slice::from_ref(&slow)).await?;
    let (other, batch) = (store.clone(), [quick.clone()]);
    let concurrent_commit = spawn_beside_transaction(async move { other.append_events(&batch).await }).await;
    let mut seen = store.read_entries_after(0).await?;
    open.commit().await?;
    concurrent_commit.await??;

    seen.extend(store.read_entries_after(seen.len() as u64).await?);
    assert_eq!(get_positions(&seen), [1, 2]);
    assert_eq!(collect_sorted(seen.iter().map(|entry| entry.event.event_type())), ["quick", "slow"]);
    for entry in &seen {
        assert_eq!(store.find_entries(Lookup::Ids(&[entry.id])).await?, std::slice::from_ref(entry));
        let first = seen.iter().find(|other| other.stored_at >= entry.stored_at).map(|first| first.position);
        assert_eq!(Some(store.find_position_before(entry.stored_at).await? + 1), first);
    }
    Ok(())
}

pub(super) async fn concurrent_publishers_and_readers_agree_on_one_dense_log(store: TestStore) -> RuleResult {
    const WRITERS: usize = 4;
    const COMMITTED: usize = WRITERS * 20 * 2;
    let logs = run_concurrently(&store, WRITERS + 2, |store, task_index| async move {
        let mut seen: Vec<Entry> = Vec::new();
        if task_index < WRITERS {
            for round in 0..25 {
                let create_event = |part| Envelope::new("tick", &(task_index, round, part));
                let mut transaction = store.begin(TransactionKind::Application).await?;
                transaction.stage(&[create_event(0)?, create_event(1)?]).await?;
                if round % 5 == 2 { transaction.rollback().await? } else { transaction.commit().await? }
            }
        }
        let deadline = tokio::time::Instant::now() + TIMEOUT;
        while seen.len() < COMMITTED && tokio::time::Instant::now() < deadline {
            seen.extend(store.read_entries_after(seen.last().map_or(0, |entry| entry.position)).await?);
            tokio::task::yield_now().await;
        }
        Ok(seen)
    })
    .await?;

    let log = store.read_entries_after(0).await?;
    assert_eq!(get_positions(&log), Vec::from_iter(1..=COMMITTED as u64));
    assert!(logs.iter().all(|seen| *seen == log), "every reader saw the same log");
    let ticks: Vec<(usize, u32, u32)> = log.iter().map(|entry| entry.event.decode()).collect::<Result<_, _>>()?;
    for writer in 0..WRITERS {
        let kept = (0..25).filter(|round| round % 5 != 2).flat_map(|round| [(writer, round, 0), (writer, round, 1)]);
        assert_eq!(Vec::from_iter(ticks.iter().copied().filter(|tick| tick.0 == writer)), Vec::from_iter(kept));
    }
    Ok(())
}

pub(super) async fn append_events_commits_a_batch_and_returns_its_ids(store: TestStore) -> RuleResult {
    assert!(store.append_events(&[]).await?.is_empty());
    let batches = run_concurrently(&store, 4, |store, _| async move {
        let events = create_events(3);
        let ids = store.append_events(&events).await?;
        let entries = store.find_entries(Lookup::Ids(&ids)).await?;
        let stored = Vec::from_iter(entries.iter().map(|entry| (entry.id, entry.event.clone())));
        assert_eq!(stored, Vec::from_iter(ids.into_iter().zip(events)));
        Ok(get_positions(&entries))
    });
    assert_eq!(collect_sorted(batches.await?.concat()), Vec::from_iter(1..=12));
    Ok(())
}
