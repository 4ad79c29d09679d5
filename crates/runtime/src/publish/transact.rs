//! The closure form of a unit of work.

use super::{FollowUps, Scope};
use crate::{Error, Sendoff, UnitOfWork};
use sendoff_core::{StoreError, TransactionKind};

impl Sendoff {
    /// Runs `work` in a unit of work, which it commits if `work` returns `Ok`, and otherwise rolls back.
    /// [`publish`](Self::publish) inside `work` joins the unit.
    ///
    /// On SQLite, concurrent calls share one commit, and `work` can read the writes of those before it. Its result, `Ok`
    /// or `Err`, is returned only once those writes are durable. If they are lost, or `work` keeps them waiting for
    /// 50 ms, it is rolled back and runs **a second time**, with a commit of its own. So let nothing leave `work` except
    /// through the unit and its result.
    pub async fn transact<T, E: From<Error>>(
        &self,
        work: impl AsyncFnOnce(&mut UnitOfWork) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        match self.run_in_unit(TransactionKind::Grouped, work.clone()).await {
            Err(Error::Store(StoreError::GroupAborted)) => self.run_in_unit(TransactionKind::Application, work).await?,
            result => result?,
        }
    }

    /// The outer error is that of the transaction, and the inner one that of `work`.
    async fn run_in_unit<T, E>(
        &self,
        kind: TransactionKind,
        work: impl AsyncFnOnce(&mut UnitOfWork) -> Result<T, E>,
    ) -> Result<Result<T, E>, Error> {
        let mut unit = UnitOfWork::begin(self, kind).await?;
        let follow_ups = FollowUps::new(self.clone());
        unit.follow_ups = Some(follow_ups.clone());
        let result = Scope::with_follow_ups(follow_ups).run(work(&mut unit)).await;
        let published = if result.is_ok() { unit.publish_follow_ups().await } else { Ok(()) };
        if result.is_ok() && published.is_ok() {
            return unit.commit().await.map(|()| result);
        }
        match unit.rollback().await {
            Err(error @ Error::Store(StoreError::GroupAborted)) => Err(error),
            // Any other failure closes the transaction too, and must not hide why it was rolled back.
            _ => published.map(|()| result),
        }
    }
}
