//! Creating, listing, replaying and resolving dead letters.

use super::{delivery::build_edge_case_events, support::*};
use sendoff_core::{EventBus, OffsetDateTime};

/// Two calls create one dead letter, and a call for an acknowledged message creates none.
pub(super) async fn dead_letter_is_idempotent_and_acknowledges(bus: &dyn EventBus) {
    let replica = subscribe(bus, "billing").await;
    let events = publish_events(bus, 2).await;
    let messages = receive_messages(&*replica, 2).await;
    replica.acknowledge(&collect_ids(&messages[1..])).await.unwrap();
    for message in [&messages[0], &messages[0], &messages[1]] {
        replica.dead_letter(message, 3, "carte refusée\n").await.unwrap();
    }
    assert_becomes_idle(&*replica).await;
    let [dead_letter] = list_all_dead_letters(bus).await.try_into().expect("one dead letter");
    assert_eq!(
        (&*dead_letter.subscriber, dead_letter.attempts, &*dead_letter.error),
        ("billing", 3, "carte refusée\n")
    );
    assert_eq!((dead_letter.event.as_ref(), dead_letter.fields.len()), (Some(&events[0]), 0));
    assert!((OffsetDateTime::now_utc() - dead_letter.failed_at).whole_hours() == 0);
}

/// `after` may be the id of a deleted dead letter.
pub(super) async fn dead_letters_are_paged_oldest_first(bus: &dyn EventBus) {
    let (events, ids) = create_dead_letters(bus, &*subscribe(bus, "billing").await, 250).await;
    assert_eq!(bus.resolve(&ids[9..10]).await.unwrap(), 1);
    for (after, limit, expected) in
        [(None, 0, 0..0), (None, 2, 0..2), (Some(9), 200, 10..210), (Some(248), 5, 249..250)]
    {
        let page = bus.list_dead_letters(after.map(|index: usize| ids[index].as_str()), limit).await.unwrap();
        assert_eq!(page.into_iter().filter_map(|dead_letter| dead_letter.event).collect::<Vec<_>>(), events[expected]);
    }
}

/// A repeated id is replayed once, and other subscribers receive nothing.
pub(super) async fn replay_reaches_the_failing_subscriber_alone(bus: &dyn EventBus) {
    let (billing, mail) = (subscribe(bus, "billing").await, subscribe(bus, "mail").await);
    let (events, ids) = create_dead_letters(bus, &*billing, 3).await;
    assert_and_acknowledge(&*mail, &events).await;
    assert_eq!(bus.replay(&[ids[0].clone(), ids[0].clone(), "unknown".into(), ids[1].clone()]).await.unwrap(), 2);
    assert_eq!(bus.replay(&ids[..2]).await.unwrap(), 0);
    assert_eq!(list_all_dead_letters(bus).await.len(), 1);
    assert!(!billing.is_idle().await.unwrap());
    assert_and_acknowledge(&*billing, &events[..2]).await;
    assert_becomes_idle(&*billing).await;
    assert_becomes_idle(&*mail).await;
}

/// A replayed message is like any other: it survives its replica, and can be dead-lettered and replayed again.
pub(super) async fn replayed_event_is_unchanged_and_can_fail_again(bus: &dyn EventBus) {
    let mut replica = subscribe(bus, "billing").await;
    let events = build_edge_case_events();
    bus.publish(&events).await.unwrap();
    for _ in 0..2 {
        assert_receives(&*replica, &events).await;
        replica.close().await.unwrap();
        replica = subscribe(bus, "billing").await;
        for message in assert_receives(&*replica, &events).await {
            replica.dead_letter(&message, 1, "no").await.unwrap();
        }
        let ids: Vec<_> = list_all_dead_letters(bus).await.into_iter().map(|dead_letter| dead_letter.id).collect();
        assert_eq!(bus.replay(&ids).await.unwrap(), events.len() as u64);
    }
    assert_and_acknowledge(&*replica, &events).await;
    assert_becomes_idle(&*replica).await;
}

/// It cannot be replayed, and is still listed.
pub(super) async fn dead_letter_outlives_its_subscriber(bus: &dyn EventBus) {
    let (_, ids) = create_dead_letters(bus, &*subscribe(bus, "billing").await, 1).await;
    bus.unsubscribe(&parse_subscriber_id("billing")).await.unwrap();
    assert_eq!(bus.replay(&ids).await.unwrap(), 0);
    assert_eq!(list_all_dead_letters(bus).await.len(), 1);
}

/// It counts only those that were there, and delivers nothing.
pub(super) async fn resolve_deletes_dead_letters(bus: &dyn EventBus) {
    let replica = subscribe(bus, "billing").await;
    let (_, ids) = create_dead_letters(bus, &*replica, 2).await;
    assert_eq!(bus.resolve(&[ids[0].clone(), ids[0].clone(), "unknown".into()]).await.unwrap(), 1);
    assert_eq!(bus.resolve(&[]).await.unwrap(), 0);
    assert_eq!(bus.replay(&ids[..1]).await.unwrap(), 0);
    assert_eq!(
        list_all_dead_letters(bus).await.into_iter().map(|dead_letter| dead_letter.id).collect::<Vec<_>>(),
        ids[1..]
    );
    assert_becomes_idle(&*replica).await;
}
