//! Wrapping a store without writing every method again.

use crate::{repositories::LoopState, *};
use std::{collections::BTreeMap, time::Duration};
use tokio::sync::broadcast;

/// A [`Store`] that passes every call to a [`StoreDecorator`].
pub struct Decorated<D>(pub D);

/// Declares [`StoreDecorator`] and implements each port for [`Decorated`], from one list of the methods.
macro_rules! define_decorator {
    ($(impl $port:ident { $(fn $method:ident($($name:ident: $type:ty),*) -> $output:ty;)* $(@ $($extra:item)*)? })*) => {
        /// Adds behaviour to a store. Each method forwards to the inner store through [`intercept`](Self::intercept),
        /// so override that for every call, or single methods for theirs. [`Decorated`] makes a [`Store`] of it.
        ///
        /// ```
        /// use sendoff_core::{Decorated, Store, StoreDecorator, StoreError};
        ///
        /// struct Logged(Box<dyn Store>);
        ///
        /// impl StoreDecorator for Logged {
        ///     fn get_inner(&self) -> &dyn Store {
        ///         &*self.0
        ///     }
        ///
        ///     async fn intercept<T: Send>(
        ///         &self,
        ///         method: &'static str,
        ///         call: impl Future<Output = Result<T, StoreError>> + Send,
        ///     ) -> Result<T, StoreError> {
        ///         call.await.inspect_err(|error| eprintln!("{method} failed: {error}"))
        ///     }
        /// }
        ///
        /// fn add_logging(store: impl Store) -> impl Store {
        ///     Decorated(Logged(Box::new(store)))
        /// }
        /// ```
        pub trait StoreDecorator: Send + Sync + 'static {
            /// The wrapped store.
            fn get_inner(&self) -> &dyn Store;

            /// Runs `call`, which is the inner store's `method`.
            fn intercept<T: Send>(
                &self,
                _method: &'static str,
                call: impl Future<Output = Result<T, StoreError>> + Send,
            ) -> impl Future<Output = Result<T, StoreError>> + Send {
                call
            }

            $($(
                #[doc = concat!("As [`", stringify!($port), "::", stringify!($method), "`].")]
                fn $method(&self $(, $name: $type)*) -> impl Future<Output = Result<$output, StoreError>> + Send {
                    async move { self.intercept(stringify!($method), self.get_inner().$method($($name),*)).await }
                }
            )*)*
        }

        $(
            #[async_trait]
            impl<D: StoreDecorator> $port for Decorated<D> {
                $(async fn $method(&self $(, $name: $type)*) -> Result<$output, StoreError> {
                    self.0.$method($($name),*).await
                })*
                $($($extra)*)?
            }
        )*
    };
}

define_decorator! {
    impl EventLog {
        fn get_bounds() -> Bounds;
        fn read_entries(after: Position, anchor: Anchor, limit: Limit) -> Page;
        fn scan_entries(scan: &Scan<'_>) -> ScannedPage;
        fn poll_entries(scan: &Scan<'_>) -> ScannedPage;
        fn renew_anchor(anchor: Anchor) -> Anchor;
        fn find_entries(lookup: Lookup<'_>) -> Vec<Entry>;
        fn delete_entries(through: Position, age: Duration, limit: usize) -> u64;
        fn read_headers(after: Position, limit: usize) -> Vec<Header>;
        fn find_headers(after: Position, through: Position, types: &TypeFilter) -> Vec<Header>;
        fn find_erasable(after: Position, through: Position, target: &EraseTarget) -> Vec<ErasableEntry>;
        fn find_matching_ids(after: Position, through: Position, filter: &EventFilter) -> Vec<OutboxId>;
        fn list_search_terms(after: Position, through: Position) -> Vec<SearchTerms>;
        fn find_position_before(time: OffsetDateTime) -> Position;
    }
    impl ConsumerStore {
        fn create_consumer(registration: &Registration) -> ();
        fn list_consumers(ids: Option<&[SubscriberId]>) -> Vec<Consumer>;
        fn update_consumer(id: &SubscriberId, update: &ConsumerUpdate) -> bool;
        fn commit_checkpoint(commit: &CheckpointCommit) -> CommitOutcome;
    }
    impl DeliveryStore {
        fn list_due(query: &DueQuery<'_>) -> DueRows;
        fn list_key_queues(subscriber: &SubscriberId, lanes: &[Lane]) -> Vec<KeyQueue>;
        fn list_queued(subscriber: &SubscriberId, cursors: &[QueueSlot], rows_per_queue: usize, limit: Limit) -> Vec<Failure>;
        fn list_deliveries(filter: &FailureFilter, limit: Limit) -> Vec<Failure>;
        fn count_deliveries(filter: &FailureFilter) -> Vec<FailureCount>;
        fn write_deliveries_if(writes: &[ConditionalWrite]) -> Vec<FailureId>;
        fn list_uncancelled(ids: &[OutboxId]) -> Vec<OutboxId>;
        fn list_delivery_records(filter: &FailureFilter, limit: usize) -> Vec<DeliveryRecord>;
        fn list_delivery_ids(filter: &FailureFilter, limit: usize) -> Vec<FailureId>;
        fn visit_errors(filter: &FailureFilter, visitor: ErrorVisitor) -> ();
        fn measure_row_lag(types: Option<&TypeFilter>, now: OffsetDateTime) -> BTreeMap<SubscriberId, RowLag>;
    }
    impl LeaseStore {
        fn record_heartbeat(heartbeat: &Heartbeat) -> ();
        fn acquire_lanes(id: &SubscriberId, worker: WorkerId, claims: &[LaneClaim]) -> Option<Consumer>;
        fn acquire_job_lease(name: &str, worker: WorkerId, ttl: Duration) -> bool;
    }
    impl SettingStore {
        fn list_settings(prefix: &str) -> BTreeMap<String, String>;
        fn put_setting_if(name: &str, expected: Option<&str>, value: Option<&str>) -> bool;
        fn get_setting(name: &str) -> Option<String>;
        fn put_setting(name: &str, value: Option<&str>) -> ();
        fn get_settings(names: &[String]) -> BTreeMap<String, String>;
        fn put_settings_if(writes: &[SettingWrite]) -> Vec<bool>;
    }
    impl TrailStore {
        fn append_trail(records: &[TrailRecord]) -> ();
        fn list_trail(event_id: Uuid, limit: usize) -> Vec<TrailRecord>;
        fn count_trail(window: Duration, limit: usize) -> Vec<TrailCount>;
    }
    impl Store {
        fn migrate() -> ();
        fn check_health() -> ();
        fn notify_workers() -> ();
        fn erase_events(outbox_ids: &[OutboxId], event_ids: &[Uuid]) -> ();
        fn begin(kind: TransactionKind) -> Box<dyn Transaction>;
        fn append_events(events: &[Envelope]) -> Vec<OutboxId>;
        fn get_time() -> OffsetDateTime;
        fn estimate_time() -> OffsetDateTime;
        fn find_inbox_records(consumer: &SubscriberId, event_ids: &[Uuid]) -> Vec<Uuid>;
        fn delete_expired(records: Expirable, age: Duration, limit: usize) -> u64;
        @
        fn get_loop_state(&self) -> &LoopState {
            self.0.get_inner().get_loop_state()
        }

        fn subscribe_notifications(&self) -> broadcast::Receiver<Notification> {
            self.0.get_inner().subscribe_notifications()
        }

        fn get_inner(&self) -> Option<&dyn Store> {
            Some(self.0.get_inner())
        }

        fn close<'a: 'b, 'b>(&'a self) -> std::pin::Pin<Box<dyn Future<Output = ()> + Send + 'b>> {
            self.0.get_inner().close()
        }
    }
}
