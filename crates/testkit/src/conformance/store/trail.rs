use super::support::*;
use sendoff_core::*;

fn build_record(event_id: Uuid, subscriber: Option<&str>, outcome: &str, duration_micros: u64) -> TrailRecord {
    TrailRecord {
        at: OffsetDateTime::UNIX_EPOCH,
        event_id,
        event_type: "order.placed".into(),
        subscriber: subscriber.map(str::to_owned),
        route: "outbox".into(),
        outcome: outcome.into(),
        duration_micros,
        worker: "web-1".into(),
        error: (outcome == "failed").then(|| "it's \"é\"\n".into()),
    }
}

/// False for a store with the provided methods, which must then behave as if its trail were empty.
async fn check_trail_support(store: &TestStore) -> RuleResult<bool> {
    match store.append_trail(&[]).await {
        Err(StoreError::Misconfigured(reason)) => eprintln!("expecting an empty trail: {reason}"),
        result => return Ok(result.map(|()| true)?),
    }
    assert_eq!(store.list_trail(Uuid::new_v4(), 10).await?, []);
    assert_eq!(store.count_trail(HOUR, 10).await?, []);
    assert_eq!(store.delete_expired(Expirable::Trail, Duration::ZERO, 10).await?, 0);
    Ok(false)
}

pub(super) async fn trail_lists_an_events_records_in_order(store: TestStore) -> RuleResult {
    if !check_trail_support(&store).await? {
        return Ok(());
    }
    let (event, before) = (Uuid::new_v4(), store.get_time().await?);
    let records = [
        build_record(event, None, "published", 0),
        build_record(event, Some("mail"), "failed", 1 << 40),
        build_record(event, Some("billing"), "handled", 3),
    ];
    store.append_trail(&records[..2]).await?;
    store.append_trail(&[]).await?;
    store.append_trail(&[build_record(Uuid::new_v4(), None, "staged", 1), records[2].clone()]).await?;
    let (trail, after) = (store.list_trail(event, 10).await?, store.get_time().await?);
    assert!(trail.iter().all(|record| (before..=after).contains(&record.at)), "the time is the store's");
    assert_eq!(store.list_trail(event, 2).await?, trail[..2]);
    let untimed = trail.into_iter().map(|record| TrailRecord { at: OffsetDateTime::UNIX_EPOCH, ..record });
    assert_eq!(Vec::from_iter(untimed), records);
    assert_eq!(store.list_trail(Uuid::new_v4(), 10).await?, []);
    Ok(())
}

pub(super) async fn trail_count_covers_the_newest_records_in_the_window(store: TestStore) -> RuleResult {
    if !check_trail_support(&store).await? {
        return Ok(());
    }
    let build_attempt = |outcome, micros| build_record(Uuid::new_v4(), Some("mail"), outcome, micros);
    let build_publish = |micros| build_record(Uuid::new_v4(), None, "published", micros);
    let on_bus = TrailRecord { route: "bus".into(), ..build_attempt("handled", 4) };
    store
        .append_trail(&[
            build_attempt("handled", 9),
            build_publish(1),
            build_attempt("failed", 2),
            on_bus,
            build_attempt("handled", 5),
        ])
        .await?;
    store.append_trail(&[build_publish(3)]).await?;
    let summary = store.count_trail(HOUR, 10).await?;
    let counts = summary.iter().map(|TrailCount { subscriber, route, outcome, count, total_micros, max_micros }| {
        (subscriber.as_deref(), route.as_str(), outcome.as_str(), *count, *total_micros, *max_micros)
    });
    let expected = [
        (None, "outbox", "published", 2, 4, 3),
        (Some("mail"), "bus", "handled", 1, 4, 4),
        (Some("mail"), "outbox", "failed", 1, 2, 2),
        (Some("mail"), "outbox", "handled", 2, 14, 9),
    ];
    assert_eq!(collect_sorted(counts), expected);
    wait_for_clock_tick().await;
    store.append_trail(&[build_publish(7), build_publish(8)]).await?;
    let newest = store.count_trail(HOUR, 2).await?;
    assert_eq!(Vec::from_iter(newest.iter().map(|group| (group.count, group.total_micros))), [(2, 15)]);
    wait_for_clock_tick().await;
    assert_eq!(store.count_trail(CLOCK_TICK / 2, 10).await?, []);
    Ok(())
}

pub(super) async fn trail_records_expire_by_age(store: TestStore) -> RuleResult {
    if !check_trail_support(&store).await? {
        return Ok(());
    }
    let event = Uuid::new_v4();
    store.append_trail(&[1, 2, 3].map(|micros| build_record(event, None, "published", micros))).await?;
    assert_eq!(store.delete_expired(Expirable::Trail, HOUR, 10).await?, 0);
    assert_eq!(store.delete_expired(Expirable::Inbox, Duration::ZERO, 10).await?, 0);
    assert_eq!(store.delete_expired(Expirable::Trail, Duration::ZERO, 2).await?, 2);
    assert_eq!(store.list_trail(event, 10).await?.len(), 1);
    assert_eq!(store.delete_expired(Expirable::Trail, Duration::ZERO, 2).await?, 1);
    assert_eq!(store.count_trail(HOUR, 10).await?, []);
    Ok(())
}
