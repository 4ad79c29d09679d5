use super::support::*;
use sendoff_core::*;

fn build_scan(after: Position, limit: Limit, filter: &EntryFilter) -> Scan<'_> {
    Scan { after, anchor: Anchor::default(), limit, filter }
}

/// Scans from the start to `head`, and returns the entries that match `filter`.
async fn scan_log(store: &TestStore, head: Position, limit: Limit, filter: &EntryFilter) -> RuleResult<Vec<Entry>> {
    let (mut after, mut entries) = (0, Vec::new());
    while after < head {
        let ScannedPage { page, through } = store.scan_entries(&build_scan(after, limit, filter)).await?;
        assert!(after < through && through <= page.anchor.position, "a scan after {after} ended at {through}");
        assert!(through - after <= limit.count as u64, "{limit:?} gave {after}..={through}");
        assert!(page.entries.iter().all(|entry| after < entry.position && entry.position <= through));
        entries.extend(page.entries.into_iter().filter(|entry| filter.matches(&entry.event)));
        after = through;
    }
    Ok(entries)
}

pub(super) async fn scan_returns_every_entry_of_its_types_and_lanes(store: TestStore) -> RuleResult {
    let types = ["a_b.x", "acb.x", "A_B.x", "a_b", "a?[b].x"];
    let build_event = |index: usize| {
        let builder = Envelope::builder(types[index % types.len()], &index);
        if index.is_multiple_of(3) { builder.build() } else { builder.key(format!("größe-{index}")).build() }
    };
    let events: Vec<_> = (0..300).map(build_event).collect::<Result<_, _>>()?;
    // A store may stage one event and a batch with different statements.
    for batch in events[..20].chunks(1).chain([&events[20..]]) {
        store.commit_events(batch).await?;
    }
    let all = store.read_entries_after(0).await?;
    for (patterns, lane_count, lanes) in [
        (&["*"][..], 16, &[0, 9][..]),
        (&["*"], 7, &[0]),
        (&["*"], 7, &[2, 6]),
        (&["a_b.*"], 1, &[0]),
        (&["a?[b].*", "a_b"], 3, &[1]),
    ] {
        let lanes = LaneFilter::new(lane_count, lanes.iter().copied());
        let filter = EntryFilter { types: parse_types(patterns), lanes };
        let expected = Vec::from_iter(all.iter().filter(|entry| filter.matches(&entry.event)).cloned());
        for limit in [NO_LIMIT, Limit { count: 37, ..NO_LIMIT }, Limit { bytes: 200, ..NO_LIMIT }] {
            assert_eq!(scan_log(&store, 300, limit, &filter).await?, expected, "{filter:?} with {limit:?}");
        }
        let polled = store.poll_entries(&build_scan(0, NO_LIMIT, &filter)).await?;
        let mut expected = expected.iter().filter(|entry| entry.position <= polled.through);
        assert!(expected.all(|entry| polled.page.entries.contains(entry)), "a poll with {filter:?}");
    }
    Ok(())
}

pub(super) async fn scan_passes_entries_that_do_not_match(store: TestStore) -> RuleResult {
    store.commit_and_read(&create_events(10)).await?;
    let filter = EntryFilter { types: parse_types(&["absent"]), ..EntryFilter::all() };
    assert_eq!(scan_log(&store, 10, Limit { count: 4, bytes: 1 }, &filter).await?, []);
    for after in [10, 11, Position::MAX] {
        let scanned = store.scan_entries(&build_scan(after, NO_LIMIT, &filter)).await?;
        assert_eq!((scanned.through, scanned.page.anchor.position, scanned.page.entries), (after, 10, vec![]));
    }
    Ok(())
}

pub(super) async fn poll_covers_every_committed_event(store: TestStore) -> RuleResult {
    let (filter, mut anchor) = (EntryFilter::all(), Anchor::default());
    for after in [0, 3, 6] {
        let events = create_events(3);
        store.commit_events(&events).await?;
        let scanned = store.poll_entries(&Scan { anchor, ..build_scan(after, NO_LIMIT, &filter) }).await?;
        anchor = scanned.page.anchor;
        assert_eq!((anchor.position, scanned.page.entries[0].position), (after + 3, after + 1));
        assert_eq!(scanned.page.entries[0].event, events[0]);
    }
    Ok(())
}

pub(super) async fn scan_starts_above_the_pruned_position(store: TestStore) -> RuleResult {
    let (lease, entries) = (store.lease_consumer("billing", 1).await?, store.publish_entries::<4>().await?);
    lease.finish_through(2).await?;
    while store.delete_entries(2, Duration::ZERO, NO_LIMIT.count).await? > 0 {}
    let scanned = store.scan_entries(&build_scan(0, Limit { count: 1, ..NO_LIMIT }, &EntryFilter::all())).await?;
    assert_eq!((scanned.page.pruned, scanned.through, &scanned.page.entries[..]), (2, 3, &entries[2..3]));
    Ok(())
}

pub(super) async fn unknown_anchor_rejects_scan(store: TestStore) -> RuleResult {
    store.publish_entries::<2>().await?;
    let (anchor, filter) = (store.renew_anchor(Anchor::default()).await?, EntryFilter::all());
    for anchor in super::history::build_foreign_anchors(anchor) {
        for scan in [Scan::without_entries(anchor), Scan { anchor, ..build_scan(0, NO_LIMIT, &filter) }] {
            for result in [store.scan_entries(&scan).await, store.poll_entries(&scan).await] {
                assert!(matches!(result, Err(StoreError::HistoryChanged)), "{scan:?} gave {result:?}");
            }
        }
    }
    Ok(())
}

pub(super) async fn positions_of_a_poll_are_kept_by_every_other_read(store: TestStore) -> RuleResult {
    let (lease, filter) = (store.lease_consumer("billing", 1).await?, EntryFilter::all());
    store.commit_events(&create_events(1)).await?;
    let Page { entries, anchor, .. } = store.poll_entries(&build_scan(0, NO_LIMIT, &filter)).await?.page;
    assert_eq!(store.find_headers(0, 1, &filter.types).await?, [Header::from(&entries[0])]);
    lease.commit(CheckpointCommit { anchor, ..lease.build_commit(1, []) }).await?;
    assert_eq!(store.renew_anchor(anchor).await?, anchor);
    assert_eq!(store.read_entries(0, anchor, NO_LIMIT).await?.entries, entries);
    assert_eq!(store.find_entries(Lookup::Ids(&[entries[0].id])).await?, entries);
    Ok(())
}
