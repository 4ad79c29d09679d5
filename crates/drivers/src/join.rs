//! Implements the ports for a driver's type. `$call!(connection, store, method(arguments))` runs that method of the store.

macro_rules! implement_joined {
    ($call:ident => $($type:ty),+) => {$(
        #[sendoff_core::async_trait]
        impl sendoff_core::Joined<crate::Binding> for $type {
            async fn stage(
                &mut self,
                store: &dyn sendoff_core::Store,
                events: &[sendoff_core::Envelope],
            ) -> Result<Vec<sendoff_core::StagedEvent>, StoreError> {
                $call!(self, store, stage_through(events))
            }

            async fn cancel_events(
                &mut self,
                store: &dyn sendoff_core::Store,
                target: &sendoff_core::CancelTarget,
            ) -> Result<sendoff_core::Cancellation, StoreError> {
                $call!(self, store, cancel_through(target))
            }

            async fn record_in_inbox(
                &mut self,
                store: &dyn sendoff_core::Store,
                consumer: &sendoff_core::SubscriberId,
                event_id: sendoff_core::Uuid,
            ) -> Result<bool, StoreError> {
                $call!(self, store, record_in_inbox_through(consumer, event_id))
            }
        }
    )+};
}

macro_rules! implement_joined_blocking {
    ($call:ident => $type:ty) => {
        impl sendoff_core::JoinedBlocking<crate::Binding> for $type {
            fn stage(
                self,
                store: &dyn sendoff_core::Store,
                events: &[sendoff_core::Envelope],
            ) -> Result<Vec<sendoff_core::StagedEvent>, StoreError> {
                sendoff_core::run_blocking(async { $call!(self, store, stage_through(events)) })
            }

            fn cancel_events(
                self,
                store: &dyn sendoff_core::Store,
                target: &sendoff_core::CancelTarget,
            ) -> Result<sendoff_core::Cancellation, StoreError> {
                sendoff_core::run_blocking(async { $call!(self, store, cancel_through(target)) })
            }

            fn record_in_inbox(
                self,
                store: &dyn sendoff_core::Store,
                consumer: &sendoff_core::SubscriberId,
                event_id: sendoff_core::Uuid,
            ) -> Result<bool, StoreError> {
                sendoff_core::run_blocking(async { $call!(self, store, record_in_inbox_through(consumer, event_id)) })
            }
        }
    };
}

/// A `$call` for a module whose `PostgresDriver` wraps the connection.
macro_rules! call_postgres {
    ($connection:expr, $store:expr, $method:ident($($argument:expr),*)) => {
        $store.as_adapter::<sendoff_postgres::PostgresStore>()?.$method(&mut PostgresDriver($connection), $($argument),*).await
    };
}

/// A `$call` for a module whose `SqliteDriver` wraps the connection.
macro_rules! call_sqlite {
    ($connection:expr, $store:expr, $method:ident($($argument:expr),*)) => {
        $store.as_adapter::<sendoff_sqlite::SqliteStore>()?.$method(&mut SqliteDriver($connection), $($argument),*).await
    };
}
