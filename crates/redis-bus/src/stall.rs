use crate::in_flight::DeliveryRank;
use std::time::Duration;
use tokio::time::Instant;

/// Tells a replica that works through a backlog, and will finish its messages, from one whose oldest message is stuck.
/// Only the first can hand a partition over.
pub(crate) struct StallDetector {
    timeout: Duration,
    /// The replica's oldest message, and when it was first seen to be the oldest.
    oldest: Option<(DeliveryRank, Instant)>,
}

impl StallDetector {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { timeout, oldest: None }
    }

    /// Returns whether `oldest_rank` has been the oldest message for `timeout`.
    pub(crate) fn observe_oldest(&mut self, oldest_rank: Option<DeliveryRank>, now: Instant) -> bool {
        if self.oldest.map(|(rank, _)| rank) != oldest_rank {
            self.oldest = oldest_rank.map(|rank| (rank, now));
        }
        self.oldest.is_some_and(|(_, since)| now - since >= self.timeout)
    }
}

#[test]
fn only_an_unchanged_oldest_message_is_a_stall() {
    let (start, second) = (Instant::now(), Duration::from_secs(1));
    let mut detector = StallDetector::new(5 * second);
    let mut observe = |index: Option<usize>, seconds: u32| {
        detector.observe_oldest(index.map(|index| (start, index)), start + seconds * second)
    };
    assert!(!observe(Some(0), 0) && !observe(Some(1), 4) && !observe(Some(1), 8));
    assert!(observe(Some(1), 9));
    assert!(!observe(Some(2), 10) && !observe(None, 20) && !observe(None, 30));
}
