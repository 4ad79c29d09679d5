//! The state that a replica saves for a message.

use super::support::*;
use sendoff_core::{EventBus, Message, Subscription};

async fn save_state(replica: &dyn Subscription, message: &Message, state: &str) {
    replica.save_states(&[(message.id.clone(), state.to_owned())]).await.unwrap();
}

fn collect_states(messages: &[Message]) -> Vec<Option<&str>> {
    messages.iter().map(|message| message.state.as_deref()).collect()
}

/// The last saved text arrives unchanged, and the acknowledgement of one message leaves the states of the others.
pub(super) async fn state_survives_close_and_crash(bus: &dyn EventBus) {
    let state = "{\"error\":\"refusée\"}\r\n\0";
    let first = subscribe(bus, "billing").await;
    let events = publish_events(bus, 4).await;
    let messages = assert_receives(&*first, &events).await;
    assert_eq!(collect_states(&messages), [None; 4]);
    let states: Vec<_> = messages[..3].iter().map(|message| (message.id.clone(), state.to_owned())).collect();
    first.save_states(&states).await.unwrap();
    save_state(&*first, &messages[2], "").await;
    first.close().await.unwrap();

    let second = subscribe(bus, "billing").await;
    let messages = assert_receives(&*second, &events).await;
    assert_eq!(collect_states(&messages), [Some(state), Some(state), Some(""), None]);
    second.acknowledge(&collect_ids(&messages[..1])).await.unwrap();
    save_state(&*second, &messages[2], "replaced").await;
    drop(second);

    let messages = assert_receives(&*subscribe(bus, "billing").await, &events[1..]).await;
    assert_eq!(collect_states(&messages), [Some(state), Some("replaced"), None]);
    assert_eq!(collect_crash_counts(&messages), [1; 3]);
}

/// Another subscriber neither reads it nor deletes it.
pub(super) async fn state_belongs_to_one_subscriber(bus: &dyn EventBus) {
    let (billing, mail) = (subscribe(bus, "billing").await, subscribe(bus, "mail").await);
    let events = publish_events(bus, 1).await;
    save_state(&*billing, &assert_receives(&*billing, &events).await[0], "billing").await;
    assert_receives(&*mail, &events).await;
    mail.close().await.unwrap();
    billing.close().await.unwrap();

    let mail = subscribe(bus, "mail").await;
    let messages = assert_receives(&*mail, &events).await;
    assert_eq!(collect_states(&messages), [None]);
    save_state(&*mail, &messages[0], "mail").await;
    mail.acknowledge(&collect_ids(&messages)).await.unwrap();
    let messages = assert_receives(&*subscribe(bus, "billing").await, &events).await;
    assert_eq!(collect_states(&messages), [Some("billing")]);
}

/// A former holder cannot overwrite it. An empty list, an unknown id and a deleted subscriber are no error.
pub(super) async fn state_is_ignored_unless_the_replica_holds_the_message(bus: &dyn EventBus) {
    let (former, current) = (subscribe(bus, "billing").await, subscribe(bus, "billing").await);
    let events = publish_events(bus, 2).await;
    let stale = assert_receives(&*former, &events).await;
    former.close().await.unwrap();
    save_state(&*former, &stale[0], "stale").await;
    let messages = assert_receives(&*current, &events).await;
    current.save_states(&[]).await.unwrap();
    current.save_states(&["unknown", &messages[1].id].map(|id| (id.to_owned(), "current".to_owned()))).await.unwrap();
    save_state(&*former, &stale[1], "stale").await;
    current.close().await.unwrap();

    let last = subscribe(bus, "billing").await;
    let messages = assert_receives(&*last, &events).await;
    assert_eq!(collect_states(&messages), [None, Some("current")]);
    bus.unsubscribe(&parse_subscriber_id("billing")).await.unwrap();
    save_state(&*last, &messages[0], "unsubscribed").await;
}

/// The replayed message can then get a state of its own.
pub(super) async fn replay_resets_state_and_crash_count(bus: &dyn EventBus) {
    let crashing = subscribe(bus, "billing").await;
    let events = publish_events(bus, 1).await;
    save_state(&*crashing, &assert_receives(&*crashing, &events).await[0], "original").await;
    drop(crashing);
    let mut replica = subscribe(bus, "billing").await;
    let mut messages = assert_receives(&*replica, &events).await;
    assert_eq!(collect_crash_counts(&messages), [1]);

    for _ in 0..2 {
        replica.dead_letter(&messages[0], 1, "no").await.unwrap();
        bus.replay(&[list_all_dead_letters(bus).await.remove(0).id]).await.unwrap();
        messages = assert_receives(&*replica, &events).await;
        assert_eq!((messages[0].crashes, &messages[0].state), (0, &None));

        save_state(&*replica, &messages[0], "replayed").await;
        replica.close().await.unwrap();
        replica = subscribe(bus, "billing").await;
        messages = assert_receives(&*replica, &events).await;
        assert_eq!(collect_states(&messages), [Some("replayed")]);
    }
}
