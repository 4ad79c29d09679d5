use super::support::*;
use sendoff_core::{FailureState::*, *};

pub(super) async fn new_consumer_starts_every_lane_at_its_position(store: TestStore) -> RuleResult {
    store.publish_entries::<5>().await?;
    let before = store.get_time().await?;
    let types = parse_types(&["order.*", "paid"]);
    store.create_consumer(&Registration { types: types.clone(), ..build_registration("billing", 3, 4) }).await?;
    let consumer = store.get_consumer(&parse_id("billing")).await?;
    let after = store.get_time().await?;
    assert_eq!((consumer.types, consumer.paused), (types, false));
    assert_eq!((consumer.workers, consumer.next_due, consumer.next_delayed), (vec![], None, None));
    assert_eq!(consumer.lanes.len(), 3);
    for (state, lane) in consumer.lanes.into_iter().zip(0..) {
        assert_eq!((state.lane, state.owner, state.finished), (lane, None, Progress::through(4)));
        assert_eq!((state.crashes, state.processed, state.last_event, state.consumer_state), (0, 0, None, None));
        assert!((before..=after).contains(&state.updated_at));
    }
    Ok(())
}

pub(super) async fn creating_an_existing_consumer_changes_nothing(store: TestStore) -> RuleResult {
    use ConsumerKind::{Checkpoint, Command, Drain, Relay, Subscriber};
    store.publish_entries::<5>().await?;
    for kind in [Subscriber, Command, Relay, Drain, Checkpoint] {
        let first = Registration { kind, types: parse_types(&["order.*"]), ..build_registration(kind.as_str(), 2, 0) };
        store.create_consumer(&first).await?;
        let lease = store.claim_lanes(&first.id, Uuid::new_v4(), &[0, 1]).await?;
        lease.finish_through(2).await?;
        let lanes = lease.read_lanes().await?;

        store.create_consumer(&build_registration(&first.id, 8, 5)).await?;
        let consumer = store.get_consumer(&first.id).await?;
        assert_eq!((consumer.kind, consumer.types, consumer.lanes), (kind, first.types, lanes));
    }
    Ok(())
}

pub(super) async fn one_of_concurrent_registrations_takes_effect_whole(store: TestStore) -> RuleResult {
    store.publish_entries::<6>().await?;
    run_concurrently(&store, 6, |store, task_index| async move {
        let number = task_index as Lane + 1;
        let types = parse_types(&[&format!("type{number}")]);
        Ok(store
            .create_consumer(&Registration { types, ..build_registration("billing", number, number.into()) })
            .await?)
    })
    .await?;
    let consumer = store.get_consumer(&parse_id("billing")).await?;
    let number = consumer.lanes.len() as u64;
    assert_eq!(consumer.types, parse_types(&[&format!("type{number}")]));
    assert!(consumer.lanes.iter().all(|lane| lane.finished == Progress::through(number)), "{consumer:?}");
    Ok(())
}

pub(super) async fn consumers_are_listed_by_id(store: TestStore) -> RuleResult {
    let longest = "🦀".repeat(200);
    let names = ["ab", "a", &longest, "B", "a-c", "b", "it's \"100%\", {_}\\"];
    for name in names {
        store.create_consumer(&build_registration(name, 1, 0)).await?;
    }
    let list_ids = async |ids| {
        RuleResult::Ok(Vec::from_iter(store.list_consumers(ids).await?.into_iter().map(|consumer| consumer.id)))
    };
    assert_eq!(list_ids(None).await?, collect_sorted(names.map(parse_id)));
    let selected = [names[6], "unknown", "b", "a"].map(parse_id);
    assert_eq!(list_ids(Some(&selected)).await?, ["a", "b", names[6]].map(parse_id));
    assert_eq!(list_ids(Some(&[])).await?, []);
    Ok(())
}

pub(super) async fn consumers_list_the_live_workers_that_name_them(store: TestStore) -> RuleResult {
    let quoted = "it's \"a.b\"";
    let [low, high] = [1, u128::MAX].map(Uuid::from_u128);
    let build_worker = |id, name: &str| LiveWorker { id, name: name.into(), outdated: false, declined_lanes: vec![] };
    let list_workers = async |name| RuleResult::Ok(store.get_consumer(&parse_id(name)).await?.workers);
    let old = Heartbeat {
        name: "old".into(),
        outdated: vec![parse_id("mail")],
        declined_lanes: [(quoted.to_owned(), vec![0, 2])].into(),
        ..build_heartbeat(high, &[quoted, "mail"], HOUR)
    };
    store.record_heartbeat(&old).await?;
    store.create_consumer(&build_registration(quoted, 3, 0)).await?;
    store.create_consumer(&build_registration("mail", 1, 0)).await?;
    store.record_heartbeat(&build_heartbeat(low, &["mail"], HOUR)).await?;
    assert_eq!(list_workers(quoted).await?, [LiveWorker { declined_lanes: vec![0, 2], ..build_worker(high, "old") }]);
    let outdated = LiveWorker { outdated: true, ..build_worker(high, "old") };
    assert_eq!(list_workers("mail").await?, [build_worker(low, "worker"), outdated]);

    store.record_heartbeat(&Heartbeat { name: "old".into(), ..build_heartbeat(high, &[quoted], HOUR) }).await?;
    store.record_heartbeat(&build_heartbeat(low, &["mail"], Duration::ZERO)).await?;
    assert_eq!(list_workers(quoted).await?, [build_worker(high, "old")]);
    assert_eq!(list_workers("mail").await?, []);
    Ok(())
}

pub(super) async fn consumers_report_the_time_until_their_rows_are_due(store: TestStore) -> RuleResult {
    let lease = store.lease_consumer("billing", 2).await?;
    let other = store.lease_consumer("mail", 1).await?;
    let [a, b, c, d] = store.publish_entries().await?;
    let now = store.get_time().await?;
    let get_waits = async |id| store.get_consumer(id).await.map(|consumer| (consumer.next_due, consumer.next_delayed));
    lease.write_rows([build_dead_upsert(&a), build_upsert(&b, build_queued_status(Held, 7, 1))]).await?;
    assert_eq!(get_waits(&lease.id).await?, (None, None));

    let retrying = DeliveryStatus { lane: 1, ..build_status(Retrying, now + HOUR * 2) };
    lease.write_rows([build_upsert(&c, retrying), build_upsert(&d, build_status(Delayed, now + HOUR))]).await?;
    let (next_due, next_delayed) = get_waits(&lease.id).await?;
    assert!((Some(HOUR * 2 - HOUR / 4)..=Some(HOUR * 2)).contains(&next_due), "{next_due:?}");
    assert!((Some(HOUR - HOUR / 4)..=Some(HOUR)).contains(&next_delayed), "{next_delayed:?}");

    let resolved = build_queued_status(Resolved, 8, 1);
    lease.write_rows([build_upsert(&a, resolved), build_upsert(&d, build_status(Delayed, PAST))]).await?;
    assert_eq!(get_waits(&lease.id).await?, (Some(Duration::ZERO), Some(Duration::ZERO)));
    assert_eq!(get_waits(&other.id).await?, (None, None));
    Ok(())
}
