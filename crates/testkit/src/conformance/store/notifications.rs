use super::support::*;
use sendoff_core::*;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};

/// Runs `action`, and returns the first notification after its start that passes `predicate`.
///
/// `None` for a store with the provided `subscribe_notifications`, whose channel is closed from the start.
pub(super) async fn receive_notification<T>(
    store: &TestStore,
    description: &str,
    predicate: impl Fn(Notification) -> bool,
    action: impl Future<Output = RuleResult<T>>,
) -> RuleResult<Option<Notification>> {
    let mut receiver = store.subscribe_notifications();
    let is_unsupported = receiver.try_recv() == Err(TryRecvError::Closed);
    action.await?;
    if is_unsupported {
        eprintln!("the store sends no notifications, so none is expected after {description}");
        return Ok(None);
    }
    let receive = async {
        loop {
            match receiver.recv().await {
                Ok(notification) if predicate(notification) => return Ok(Some(notification)),
                Ok(_) | Err(RecvError::Lagged(_)) => {}
                Err(closed) => return Err(closed.into()),
            }
        }
    };
    tokio::time::timeout(TIMEOUT, receive).await.unwrap_or_else(|_| panic!("no notification followed {description}"))
}

async fn expect_control<T>(
    store: &TestStore,
    description: &str,
    action: impl Future<Output = RuleResult<T>>,
) -> RuleResult {
    let is_control = |notification| notification == Notification::Control;
    receive_notification(store, description, is_control, action).await.map(drop)
}

pub(super) async fn commit_notifies_of_a_readable_head(store: TestStore) -> RuleResult {
    for head in [2, 4] {
        let events = create_events(2);
        let publish = async {
            if head == 2 { store.commit_events(&events).await } else { Ok(store.append_events(&events).await?) }
        };
        let reaches_head = |notification| match notification {
            Notification::Head(position) => position >= head,
            notification => notification == Notification::Committed,
        };
        match receive_notification(&store, "a commit", reaches_head, publish).await? {
            Some(Notification::Head(position)) => assert_eq!(position, head),
            _ => assert_eq!(store.get_bounds().await?.head, head),
        }
        assert_eq!(get_positions(&store.read_entries(head - 1, Anchor::default(), NO_LIMIT).await?.entries), [head]);
    }
    Ok(())
}

pub(super) async fn worker_that_joins_changes_or_leaves_notifies(store: TestStore) -> RuleResult {
    store.create_consumer(&build_registration("billing", 1, 0)).await?;
    let first = build_heartbeat(Uuid::new_v4(), &["billing"], HOUR);
    let outdated = Heartbeat { outdated: vec![parse_id("billing")], ..first.clone() };
    let declining = Heartbeat { declined_lanes: [("billing".to_owned(), vec![0])].into(), ..outdated.clone() };
    let last = Heartbeat { ttl: Duration::ZERO, ..declining.clone() };
    for (description, heartbeat) in [
        ("a first heartbeat", first),
        ("a change of `outdated`", outdated),
        ("a change of `declined_lanes`", declining),
        ("a heartbeat with a zero `ttl`", last),
    ] {
        expect_control(&store, description, async { Ok(store.record_heartbeat(&heartbeat).await?) }).await?;
    }
    Ok(())
}

pub(super) async fn lane_release_notifies(store: TestStore) -> RuleResult {
    store.create_consumer(&build_registration("billing", 1, 0)).await?;
    let lease = store.claim_lanes("billing", Uuid::new_v4(), &[0]).await?;
    expect_control(&store, "a release", lease.release_lanes()).await
}

pub(super) async fn consumer_update_notifies(store: TestStore) -> RuleResult {
    let registration = build_registration("billing", 1, 0);
    store.create_consumer(&registration).await?;
    for update in build_every_update() {
        let action = async { Ok(store.update_consumer(&registration.id, &update).await?) };
        expect_control(&store, &format!("{update:?}"), action).await?;
    }
    Ok(())
}

pub(super) async fn conditional_write_notifies(store: TestStore) -> RuleResult {
    let [entry] = store.publish_entries().await?;
    expect_control(&store, "an insert", store.insert_row("billing", &entry, build_dead_status("failed"))).await?;
    let update = build_conditional_update(&store.list_all_rows().await?[0], build_status(FailureState::Resolved, None));
    expect_control(&store, "an update", async { Ok(store.write_deliveries_if(&[update]).await?) }).await
}
