use anyhow::{Result, ensure};
use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::{SystemTime, UNIX_EPOCH},
};

/// Which subscriber has handled which event, in one bit each.
pub struct Tally {
    events: u64,
    deliveries: u64,
    keys: Option<u64>,
    seen: Vec<AtomicU64>,
    /// When each event was first handled. Empty unless it is [timed](Self::timed).
    handled_at: Vec<AtomicU64>,
    handled: AtomicU64,
    duplicates: AtomicU64,
    early: AtomicU64,
    strays: AtomicU64,
}

impl Tally {
    /// Expects each of `subscribers` to handle the ids below `events`, and those equal modulo `keys` in order.
    pub fn new(events: u64, subscribers: usize, keys: Option<u64>) -> Self {
        let deliveries = events * subscribers as u64;
        Self {
            events,
            deliveries,
            keys,
            seen: zeros(deliveries.div_ceil(64)),
            handled_at: Vec::new(),
            handled: 0.into(),
            duplicates: 0.into(),
            early: 0.into(),
            strays: 0.into(),
        }
    }

    pub(crate) fn timed(self) -> Self {
        Self { handled_at: zeros(self.events), ..self }
    }

    /// Keeps it for the rest of the process, so that handlers share it without counting references.
    pub fn leak(self) -> &'static Self {
        Box::leak(Box::new(self))
    }

    /// Notes that `subscriber` has handled the event `id`.
    pub fn record(&self, subscriber: usize, id: u64) {
        let slot = subscriber as u64 * self.events + id;
        if id >= self.events || slot >= self.deliveries {
            self.strays.fetch_add(1, SeqCst);
            return;
        }
        let (word, bit) = self.place(slot);
        if word.fetch_or(bit, SeqCst) & bit != 0 {
            self.duplicates.fetch_add(1, SeqCst);
            return;
        }
        if let Some(at) = self.handled_at.get(id as usize) {
            at.store(now_nanos(), SeqCst);
        }
        if let Some(keys) = self.keys.filter(|&keys| id >= keys) {
            let (word, bit) = self.place(slot - keys);
            if word.load(SeqCst) & bit == 0 {
                self.early.fetch_add(1, SeqCst);
            }
        }
        self.handled.fetch_add(1, SeqCst);
    }

    fn place(&self, slot: u64) -> (&AtomicU64, u64) {
        (&self.seen[(slot / 64) as usize], 1 << (slot % 64))
    }

    /// Fails unless every delivery was made, in its key's order, and no other. A repeat is allowed.
    pub fn verify(&self) -> Result<()> {
        let (handled, early, strays) = (self.handled(), self.early.load(SeqCst), self.strays.load(SeqCst));
        ensure!(handled == self.deliveries, "only {handled} of {} deliveries were made", self.deliveries);
        ensure!(early == 0, "{early} events overtook an earlier one of their key");
        ensure!(strays == 0, "{strays} events were delivered that should not have been");
        Ok(())
    }

    pub(crate) fn deliveries(&self) -> u64 {
        self.deliveries
    }

    pub(crate) fn handled(&self) -> u64 {
        self.handled.load(SeqCst)
    }

    pub(crate) fn duplicates(&self) -> u64 {
        self.duplicates.load(SeqCst)
    }

    pub(crate) fn handled_at(&self) -> impl Iterator<Item = u64> {
        self.handled_at.iter().map(|at| at.load(SeqCst))
    }

    /// The memory that this takes, which is not the contender's.
    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&self.seen[..]) + size_of_val(&self.handled_at[..])
    }
}

fn zeros(count: u64) -> Vec<AtomicU64> {
    (0..count).map(|_| AtomicU64::new(0)).collect()
}

/// The wall clock, because two processes have to agree on it.
pub(crate) fn now_nanos() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

#[cfg(test)]
mod tests {
    use super::Tally;

    fn check_deliveries(subscribers: usize, keys: Option<u64>, deliveries: &[(usize, u64)]) -> Result<(), String> {
        let tally = Tally::new(3, subscribers, keys);
        deliveries.iter().for_each(|&(subscriber, id)| tally.record(subscriber, id));
        tally.verify().map_err(|error| error.to_string())
    }

    #[test]
    fn a_repeat_does_not_hide_a_lost_event() {
        let mut deliveries = vec![(0, 0), (0, 1), (0, 2), (1, 0), (1, 2), (1, 2)];
        assert_eq!(check_deliveries(2, None, &deliveries).unwrap_err(), "only 5 of 6 deliveries were made");
        deliveries.push((1, 1));
        assert_eq!(check_deliveries(2, None, &deliveries), Ok(()));
    }

    #[test]
    fn order_counts_only_within_a_key() {
        assert_eq!(check_deliveries(1, Some(2), &[(0, 1), (0, 0), (0, 2)]), Ok(()));
        assert!(check_deliveries(1, Some(2), &[(0, 1), (0, 2), (0, 0)]).unwrap_err().contains("overtook"));
    }

    #[test]
    fn an_unexpected_event_fails() {
        assert!(check_deliveries(1, None, &[(0, 0), (0, 1), (0, 2), (0, 3)]).unwrap_err().contains("should not"));
    }
}
