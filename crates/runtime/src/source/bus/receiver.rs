//! Keeps a bus subscriber's window filled from the bus.

use super::{RunningBusSubscriber, state::BusSource, subscriber::ERROR_DELAY};
use crate::engine::Pipeline;
use std::{sync::Arc, time::Duration};

const RECEIVE_WAIT: Duration = Duration::from_secs(1);

pub(super) async fn receive_messages(subscriber: Arc<RunningBusSubscriber>, pipeline: Arc<Pipeline<BusSource>>) {
    let (subscription, polls) = (subscriber.get_subscription(), &subscriber.polls);
    let mut requests = polls.requested.subscribe();
    loop {
        let request = *requests.borrow_and_update();
        let Some(limit) = pipeline.with_dispatcher(|dispatcher| dispatcher.source.plan_receive()) else {
            polls.answered.send_replace(request);
            tokio::select! {
                () = pipeline.reader_wakeup.notified() => {}
                _ = requests.changed() => {}
            }
            continue;
        };
        let is_polled = request > *polls.answered.borrow();
        let received = tokio::select! {
            biased;
            received = subscription.receive(limit, if is_polled { Duration::ZERO } else { RECEIVE_WAIT }) => received,
            _ = requests.changed(), if !is_polled => continue,
        };
        let Some(messages) = subscriber.outages.receive.record_result(received) else {
            polls.answered.send_replace(request);
            // A poll ends the delay, or it would time out.
            let _ = tokio::time::timeout(ERROR_DELAY, requests.changed()).await;
            continue;
        };
        subscriber.outages.receive.record_success();
        if messages.is_empty() {
            polls.answered.send_replace(request);
        } else {
            pipeline.with_dispatcher(|dispatcher| dispatcher.source.admit_messages(messages, &mut dispatcher.window));
            pipeline.executor_wakeup.notify_one();
        }
        tokio::task::coop::consume_budget().await;
    }
}
