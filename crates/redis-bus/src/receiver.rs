//! Receives from a replica's partitions in turn.

use crate::{
    error::classify_error, in_flight::InFlightMessages, layout::Layout, partition_replica::PartitionReplica,
    reader::Reader, stall::StallDetector,
};
use futures_util::future::select_all;
use sendoff_core::{BusError, Limit, Message, TypeFilter};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, timeout};

/// After Redis loses its data, a client with another number of partitions can recreate the bus.
const LAYOUT_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Receiver {
    readers: Vec<Reader>,
    /// The reader after the last one that was polled, so that a busy partition starves no other.
    next_index: usize,
    in_flight: Vec<Arc<InFlightMessages>>,
    /// `None` if the replica is unordered, and so hands no partition over.
    stall_detector: Option<StallDetector>,
    layout: Arc<Layout>,
    layout_checked_at: Instant,
}

impl Receiver {
    pub(crate) fn new(replicas: &[PartitionReplica], layout: &Arc<Layout>, types: &TypeFilter) -> Self {
        let group = &replicas[0].group;
        Self {
            readers: replicas.iter().map(|replica| Reader::new(&replica.group, &replica.in_flight, types)).collect(),
            next_index: 0,
            in_flight: replicas.iter().map(|replica| Arc::clone(&replica.in_flight)).collect(),
            stall_detector: group.order.is_ordered().then(|| StallDetector::new(group.settings.reclaim_after / 2)),
            layout: Arc::clone(layout),
            layout_checked_at: Instant::now(),
        }
    }

    /// Returns the messages of one partition. With no `wait` it polls every partition, and otherwise those that are due.
    pub(crate) async fn receive(&mut self, limit: Limit, wait: Duration) -> Result<Vec<Message>, BusError> {
        let start = Instant::now();
        loop {
            self.check_layout().await?;
            let is_stalled = self.detect_stall();
            let reader_count = self.readers.len();
            for _ in 0..reader_count {
                let reader = &mut self.readers[self.next_index];
                self.next_index = (self.next_index + 1) % reader_count;
                if wait.is_zero() || reader.is_poll_due() {
                    let messages = reader.poll_messages(limit, is_stalled).await.map_err(classify_error)?;
                    if !messages.is_empty() {
                        return Ok(messages);
                    }
                }
            }
            let remaining = wait.saturating_sub(start.elapsed());
            if remaining.is_zero() {
                return Ok(Vec::new());
            }
            let waits = self.readers.iter_mut().map(|reader| Box::pin(reader.wait_until_poll_due()));
            if let Ok((result, ..)) = timeout(remaining, select_all(waits)).await {
                result.map_err(classify_error)?;
            }
        }
    }

    async fn check_layout(&mut self) -> Result<(), BusError> {
        if self.layout_checked_at.elapsed() >= LAYOUT_CHECK_INTERVAL {
            self.layout.ensure_stored().await?;
            self.layout_checked_at = Instant::now();
        }
        Ok(())
    }

    fn detect_stall(&mut self) -> bool {
        let Some(detector) = &mut self.stall_detector else { return false };
        let oldest_rank = self.in_flight.iter().filter_map(|messages| messages.find_oldest_rank()).min();
        detector.observe_oldest(oldest_rank, Instant::now())
    }
}
