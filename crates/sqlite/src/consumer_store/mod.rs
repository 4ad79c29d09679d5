mod commit;
mod read;
mod write;

pub(crate) use commit::{commit_checkpoint, is_paused};
pub(crate) use read::{find_consumer, list_consumer_ids, list_lanes};
pub(crate) use write::{generate_token, update_and_notify};

use crate::SqliteStore;
use async_trait::async_trait;
use sendoff_core::{
    CheckpointCommit, CommitOutcome, Consumer, ConsumerStore, ConsumerUpdate, Registration, StoreError, SubscriberId,
};

#[async_trait]
impl ConsumerStore for SqliteStore {
    async fn create_consumer(&self, registration: &Registration) -> Result<(), StoreError> {
        let registration = registration.clone();
        let creation = self.writer.write(move |connection, pending| {
            pending.has_control_change |= write::create_consumer(connection, &registration)?;
            Ok(())
        });
        creation.await
    }

    async fn list_consumers(&self, ids: Option<&[SubscriberId]>) -> Result<Vec<Consumer>, StoreError> {
        let ids = ids.map(<[_]>::to_vec);
        self.readers.read(move |connection| read::list_consumers(connection, ids)).await
    }

    async fn update_consumer(&self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError> {
        let (id, update) = (id.clone(), update.clone());
        self.writer.write(move |connection, pending| update_and_notify(connection, pending, &id, update)).await
    }

    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        let commit = commit.clone();
        self.writer.write(move |connection, pending| commit_checkpoint(connection, pending, &commit)).await
    }
}
