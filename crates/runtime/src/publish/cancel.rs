use super::Destination;
use crate::{Error, Sendoff};
use sendoff_core::{CancelTarget, Cancellation, JoinedBlocking};

impl Sendoff {
    /// Cancels the delayed events of `target` that are not due yet, if and when `transaction` commits.
    ///
    /// No consumer gets an event that it counts as cancelled, even if that becomes due before the commit.
    pub async fn cancel_on_commit<M>(
        &self,
        transaction: &mut impl Destination<M>,
        target: CancelTarget,
    ) -> Result<Cancellation, Error> {
        target.validate()?;
        transaction.cancel_events(self, &target).await
    }

    /// [`cancel_on_commit`](Self::cancel_on_commit) for a blocking driver: rusqlite or Diesel.
    pub fn cancel_on_commit_blocking<A>(
        &self,
        transaction: impl JoinedBlocking<A>,
        target: CancelTarget,
    ) -> Result<Cancellation, Error> {
        target.validate()?;
        Ok(transaction.cancel_events(&**self.store()?, &target)?)
    }
}
