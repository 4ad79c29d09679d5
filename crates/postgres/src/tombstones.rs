//! Erasing events, and confirming that delayed ones are not cancelled. `sendoff.cancel` has the rest.

use crate::database::Database;
use sendoff_core::{OutboxId, StoreError, Tombstone};
use uuid::Uuid;

/// `sendoff.cancel` locks the event and its rows. Nothing needs the locks taken here to be durable.
const LIST_UNCANCELLED: &str = "
    select array(
      select id from unnest($1) requested (id) where coalesce(
        (select (select true from sendoff.event where id = requested.id and deliver_at is not null
                 for share skip locked) is true
         from sendoff.event where id = requested.id),
        (select true from sendoff.failure where outbox_id = requested.id limit 1 for share skip locked))
    ), set_config('synchronous_commit', 'off', true)";

const ERASE_ENTRIES: &str =
    "update sendoff.event set metadata = $2, payload = $3 where id = any ($1) and metadata is distinct from $2";
const ERASE_ROWS: &str = "
    update sendoff.failure set metadata = $2, payload = $3, error = null, cause = null
    where outbox_id = any ($1) and (metadata is distinct from $2 or error is not null)";
const ERASE_TRAIL: &str = "update sendoff.trail set error = null where event_id = any ($1) and error is not null";

impl Database {
    pub async fn list_uncancelled(&self, ids: &[OutboxId]) -> Result<Vec<OutboxId>, StoreError> {
        self.fetch_value(self.build_query(LIST_UNCANCELLED).bind(ids)).await
    }

    pub async fn erase_events(&self, outbox_ids: &[OutboxId], event_ids: &[Uuid]) -> Result<(), StoreError> {
        for sql in [ERASE_ENTRIES, ERASE_ROWS] {
            let query = self.build_query(sql).bind(outbox_ids);
            self.execute(query.bind(Tombstone::Erased.get_metadata()).bind(Tombstone::PAYLOAD)).await?;
        }
        self.execute(self.build_query(ERASE_TRAIL).bind(event_ids)).await
    }
}
