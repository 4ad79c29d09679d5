//! Each defect has to fail the rule that is about it.

use sendoff_core::{
    BusDeadLetter, BusError, BusIdentity, BusOrder, BusSubscriberStatus, Envelope, EnvelopeParts, EventBus, Limit,
    Message, Start, SubscriberId, Subscription, TypeFilter, async_trait,
};
use sendoff_memory::MemoryBus;
use sendoff_testkit::conformance::BusRule;
use std::{panic::catch_unwind, time::Duration};

#[derive(Clone, Copy, PartialEq)]
enum Defect {
    None,
    ReversesBatches,
    ReparsesPayloads,
    IgnoresTypes,
    IgnoresOrder,
    ReportsNoLag,
    AcknowledgesOnReceipt,
    ResetsCrashCount,
    IgnoresByteLimit,
    DiscardsStates,
    DiscardsDeadLetters,
    ReplaysToEveryone,
}

struct Broken<T>(T, Defect);

fn reparse_payload(event: &Envelope) -> Envelope {
    let payload = event.decode::<serde_json::Value>().unwrap().to_string();
    Envelope::from_parts(EnvelopeParts { payload: &payload, ..event.parts() })
}

#[async_trait]
impl EventBus for Broken<MemoryBus> {
    fn name(&self) -> String {
        self.0.name()
    }

    fn get_identity(&self) -> BusIdentity<'_> {
        self.0.get_identity()
    }

    fn is_in_process(&self) -> bool {
        true
    }

    async fn publish(&self, events: &[Envelope]) -> Result<(), BusError> {
        let events: Vec<_> = match self.1 {
            Defect::ReversesBatches => events.iter().rev().cloned().collect(),
            Defect::ReparsesPayloads => events.iter().map(reparse_payload).collect(),
            _ => events.to_vec(),
        };
        self.0.publish(&events).await
    }

    async fn subscribe(
        &self,
        name: &SubscriberId,
        types: &TypeFilter,
        start: Start,
        order: BusOrder,
    ) -> Result<Box<dyn Subscription>, BusError> {
        let types = if self.1 == Defect::IgnoresTypes { &TypeFilter::all() } else { types };
        let order = if self.1 == Defect::IgnoresOrder { BusOrder::Unordered } else { order };
        Ok(Box::new(Broken(self.0.subscribe(name, types, start, order).await?, self.1)))
    }

    async fn list_subscribers(&self) -> Result<Vec<BusSubscriberStatus>, BusError> {
        let mut subscribers = self.0.list_subscribers().await?;
        if self.1 == Defect::ReportsNoLag {
            for subscriber in &mut subscribers {
                subscriber.lag_events = 0;
            }
        }
        Ok(subscribers)
    }

    async fn unsubscribe(&self, name: &SubscriberId) -> Result<bool, BusError> {
        self.0.unsubscribe(name).await
    }

    async fn list_dead_letters(&self, after: Option<&str>, limit: usize) -> Result<Vec<BusDeadLetter>, BusError> {
        self.0.list_dead_letters(after, limit).await
    }

    async fn replay(&self, ids: &[String]) -> Result<u64, BusError> {
        if self.1 != Defect::ReplaysToEveryone {
            return self.0.replay(ids).await;
        }
        let dead_letters = self.0.list_dead_letters(None, usize::MAX).await?.into_iter();
        let events = dead_letters
            .filter(|dead_letter| ids.contains(&dead_letter.id))
            .filter_map(|dead_letter| dead_letter.event);
        self.0.publish(&events.collect::<Vec<_>>()).await?;
        self.0.resolve(ids).await
    }

    async fn resolve(&self, ids: &[String]) -> Result<u64, BusError> {
        self.0.resolve(ids).await
    }
}

#[async_trait]
impl Subscription for Broken<Box<dyn Subscription>> {
    async fn receive(&self, limit: Limit, wait: Duration) -> Result<Vec<Message>, BusError> {
        let limit = if self.1 == Defect::IgnoresByteLimit { Limit { bytes: usize::MAX, ..limit } } else { limit };
        let mut messages = self.0.receive(limit, wait).await?;
        for message in &mut messages {
            match self.1 {
                Defect::AcknowledgesOnReceipt => self.0.acknowledge(std::slice::from_ref(&message.id)).await?,
                Defect::ResetsCrashCount => message.crashes = 0,
                _ => {}
            }
        }
        Ok(messages)
    }

    async fn acknowledge(&self, ids: &[String]) -> Result<(), BusError> {
        self.0.acknowledge(ids).await
    }

    async fn dead_letter(&self, message: &Message, attempts: u32, error: &str) -> Result<(), BusError> {
        match self.1 {
            Defect::DiscardsDeadLetters => self.0.acknowledge(std::slice::from_ref(&message.id)).await,
            _ => self.0.dead_letter(message, attempts, error).await,
        }
    }

    async fn save_states(&self, states: &[(String, String)]) -> Result<(), BusError> {
        self.0.save_states(if self.1 == Defect::DiscardsStates { &[] } else { states }).await
    }

    async fn is_idle(&self) -> Result<bool, BusError> {
        self.0.is_idle().await
    }

    async fn close(&self) -> Result<(), BusError> {
        self.0.close().await
    }
}

macro_rules! defect_tests {
    ($($defect:ident by $rule:ident,)*) => {$(
        #[test]
        fn $rule() {
            let rule = BusRule::named(stringify!($rule)).unwrap();
            let check = |defect| rule.check(async || (Broken(MemoryBus::new(), defect), ()));
            check(Defect::None);
            assert!(catch_unwind(|| check(Defect::$defect)).is_err(), "the rule missed {}", stringify!($defect));
        }
    )*};
}

defect_tests! {
    ReversesBatches by events_arrive_in_order,
    ReparsesPayloads by envelopes_arrive_unchanged,
    IgnoresTypes by each_subscriber_gets_every_event_of_its_types,
    IgnoresOrder by key_is_held_by_one_replica_at_a_time,
    ReportsNoLag by lag_counts_unread_and_unacknowledged_messages,
    AcknowledgesOnReceipt by idle_means_nothing_unread_or_unacknowledged,
    ResetsCrashCount by dropped_replica_loses_its_messages_to_another,
    IgnoresByteLimit by byte_limit_bounds_new_messages,
    DiscardsStates by state_survives_close_and_crash,
    DiscardsDeadLetters by dead_letter_is_idempotent_and_acknowledges,
    ReplaysToEveryone by replay_reaches_the_failing_subscriber_alone,
}
