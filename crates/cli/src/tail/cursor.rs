//! A position in the log that moves back when a restore or a failover replaces events behind it.

use sendoff::{
    Entry, OffsetDateTime, StoreError,
    ports::{Anchor, Limit, Position, Store},
};

const PAGE: Limit = Limit { count: 4096, bytes: 4 << 20 };
/// Past this many, every second anchor of the older half is dropped. A deep rewind then repeats more events.
const MAX_ANCHORS: usize = 4096;

pub struct Cursor {
    position: Position,
    /// The heads that it has seen, oldest first. After a rewind, the last one that the store still has is a position
    /// below which nothing has changed.
    anchors: Vec<Anchor>,
    started_at: OffsetDateTime,
}

impl Cursor {
    pub async fn start_at_head(store: &dyn Store) -> Result<Self, StoreError> {
        let started_at = store.get_time().await?;
        let position = store.get_bounds().await?.head;
        Ok(Self { position, anchors: vec![store.renew_anchor(Anchor::default()).await?], started_at })
    }

    /// The next entries; none if it is at the head.
    pub async fn read_entries(&mut self, store: &dyn Store) -> Result<Vec<Entry>, StoreError> {
        // On PostgreSQL this gives positions to the latest commits.
        store.get_bounds().await?;
        let page = loop {
            match store.read_entries(self.position, self.anchors.last().copied().unwrap_or_default(), PAGE).await {
                Err(StoreError::HistoryChanged) => self.rewind(store).await?,
                page => break page?,
            }
        };
        if page.pruned > self.position {
            tracing::warn!(events = page.pruned - self.position, "events were pruned before they could be printed");
        }
        self.position = page.entries.last().map_or(self.position.max(page.pruned), |entry| entry.position);
        self.push_anchor(page.anchor);
        Ok(page.entries)
    }

    fn push_anchor(&mut self, anchor: Anchor) {
        if self.anchors.last() != Some(&anchor) {
            self.anchors.push(anchor);
        }
        if self.anchors.len() > MAX_ANCHORS {
            let mut indexes = 0..;
            self.anchors.retain(|_| indexes.next().is_some_and(|index| index % 2 == 0 || index > MAX_ANCHORS / 2));
        }
    }

    async fn rewind(&mut self, store: &dyn Store) -> Result<(), StoreError> {
        let (mut valid_count, mut first_invalid) = (0, self.anchors.len());
        while valid_count < first_invalid {
            let middle = valid_count.midpoint(first_invalid);
            match store.renew_anchor(self.anchors[middle]).await {
                Ok(_) => valid_count = middle + 1,
                Err(StoreError::HistoryChanged) => first_invalid = middle,
                Err(error) => return Err(error),
            }
        }
        let unchanged_through = match self.anchors[..valid_count].last() {
            Some(anchor) => anchor.position,
            // The backup is older than this command.
            None => store.find_position_before(self.started_at).await?,
        };
        self.anchors.truncate(valid_count);
        self.position = self.position.min(unchanged_through);
        tracing::warn!(
            position = self.position,
            "the database was restored or replaced; continuing from this position"
        );
        Ok(())
    }
}
