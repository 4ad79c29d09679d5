//! Locks are taken in this order: the consumer's update lock, `retention`, `consumer`, `lane` by number, `failure`.

use crate::{
    PostgresStore,
    checkpoint_commit::{Committer, has_many_new_rows, has_released_lanes, has_two_statements},
    database::{Database, Priority, Query},
    error::is_unique_violation,
    values::{Columns, Timestamp, create_corrupt_error, map_to_vec, to_bigint},
};
use async_trait::async_trait;
use sendoff_core::{
    CheckpointCommit, CommitOutcome, Consumer, ConsumerKind, ConsumerStore, ConsumerUpdate, Lane, LaneState, LastEvent,
    LiveWorker, Notification, Registration, StoreError, SubscriberId, TypeFilter,
};
use sqlx::{AssertSqlSafe, Executor, PgConnection};
use uuid::Uuid;

/// What [`decode_lane`] reads. `memo` is the `consumer_state`.
pub(crate) const LANE_COLUMNS: &str = "lane, owner, token, crashes, finished::text, processed, last_position, \
                                       last_event_id, last_event_type, memo, updated_at, version";

/// The lock on `retention` keeps a concurrent `delete_entries` from passing the new lanes.
const CREATE_CONSUMER: &str = "
    with created as (
      insert into sendoff.consumer (id, kind, types)
      select $1, $2, $3 from (select count(*) from (select from sendoff.retention where only_row for share) r) locked
      on conflict do nothing returning id)
    insert into sendoff.lane (consumer, lane, finished)
    select id, lane, sendoff.through($5) from created, generate_series(0, $4 - 1) lane";

/// What the lanes of the consumer `l.consumer` share. It looks for due rows lane by lane only if there are any.
const SELECT_CONSUMER: &str = "
    select c.id, c.kind, c.types, c.paused,
           array(select (id, name, c.id = any (outdated), array(
                   select lane from unnest(declined_subscribers, declined_lanes) declined (subscriber, lane)
                   where subscriber = c.id))
                 from sendoff.worker where expires_at > clock_timestamp() and c.id = any (subscribers) order by id),
           statement_timestamp(), due.*
    from sendoff.consumer c, lateral (
      select min(due_at) filter (where not is_delayed), min(due_at) filter (where is_delayed)
      from sendoff.lane own, (values (false), (true)) kind (is_delayed), lateral (
        select due_at from sendoff.failure
        where subscriber = c.id and lane = own.lane and (state = 'delayed') = is_delayed and due_at is not null
        order by due_at limit 1) f
      where own.consumer = c.id
        and (select true from sendoff.failure where subscriber = c.id and due_at is not null order by lane limit 1)
    ) due where l.lane = 0 and c.id = l.consumer offset 0";

/// Waits for the handlers that have passed the fence, which refuses later ones.
const LOCK_UPDATE: &str = "select pg_advisory_xact_lock(sendoff.get_update_lock_key($1))";

/// Finds no row if a condition fails. Format 1 stored `types` in any order.
const LOCK_CONSUMER: &str = "
    select from sendoff.consumer
    where id = $1 and ($2 is null or types @> $2 and types <@ $2)
      and ($3 is null or $3 >= (select pruned from sendoff.retention where only_row for share))
    for update";

/// Waits for the commits that have passed the fence.
const LOCK_LANES: &str = "select from sendoff.lane where consumer = $1 order by lane for update";

const SET_PAUSED: &str = "updated as (update sendoff.consumer set paused = $4 where id = $3)";

const SET_TYPES: &str = "updated as (update sendoff.consumer set types = $4 where id = $3)";

const RESET: &str = "
    deleted as (delete from sendoff.failure where subscriber = $3 and log_position > $4 and state = any ($5)),
    deleted_progress as (delete from sendoff.pending_progress where consumer = $3),
    updated as (
      update sendoff.lane
      set finished = sendoff.through($4), token = default, crashes = 0, processed = 0, last_position = null,
          last_event_id = null, last_event_type = null, memo = null, updated_at = default
      where consumer = $3)";

const SET_TOKEN: &str = "updated as (update sendoff.lane set token = $4 where consumer = $3)";

const REMOVE: &str = "
    deleted_rows as (delete from sendoff.failure where subscriber = $3),
    deleted_progress as (delete from sendoff.pending_progress where consumer = $3),
    deleted_lanes as (delete from sendoff.lane where consumer = $3),
    deleted_consumer as (delete from sendoff.consumer where id = $3)";

#[async_trait]
impl ConsumerStore for PostgresStore {
    async fn create_consumer(&self, registration: &Registration) -> Result<(), StoreError> {
        let query = (self.database.build_query(CREATE_CONSUMER))
            .bind(registration.id.as_str())
            .bind(registration.kind.as_str())
            .bind(registration.types.patterns())
            .bind(i32::from(registration.lanes.max(1)))
            .bind(to_bigint(registration.start));
        self.database.execute(query).await
    }

    async fn list_consumers(&self, ids: Option<&[SubscriberId]>) -> Result<Vec<Consumer>, StoreError> {
        let condition = if ids.is_some() { "consumer = any ($1)" } else { "true" };
        let query = self.database.build_query(AssertSqlSafe(format!(
            "select {LANE_COLUMNS}, shared.* from sendoff.lane l left join lateral ({SELECT_CONSUMER}) shared on true
             where {condition} order by consumer, lane"
        )));
        let query = query.bind(ids.map(|ids| map_to_vec(ids, SubscriberId::as_str)));
        let mut consumers: Vec<Consumer> = Vec::new();
        let add_lane = |row| {
            let mut columns = Columns::new(&row);
            let lane = decode_lane(&mut columns)?;
            if lane.lane == 0 {
                consumers.push(decode_consumer_with_activity(&mut columns)?);
            }
            consumers.last_mut().ok_or_else(|| create_corrupt_error("a consumer has no lane 0"))?.lanes.push(lane);
            Ok(())
        };
        self.database.for_each_row(Priority::Liveness, query, add_lane).await?;
        Ok(consumers)
    }

    async fn update_consumer(&self, id: &SubscriberId, update: &ConsumerUpdate) -> Result<bool, StoreError> {
        let write_update = async |connection: &mut PgConnection| {
            self.database
                .write_consumer_update(connection, id, update)
                .await
                .map_err(|error| self.database.convert_error(error))
        };
        let is_updated = self.database.run_statements(Priority::Bulk, true, write_update).await?;
        if is_updated {
            self.database.notify_locally(Notification::Control);
        }
        Ok(is_updated)
    }

    async fn commit_checkpoint(&self, commit: &CheckpointCommit) -> Result<CommitOutcome, StoreError> {
        let commit_as = async |committer| {
            let write = async move |connection: &mut PgConnection| {
                self.database.write_checkpoint(connection, commit, committer).await
            };
            self.database.run_statements(Priority::Bulk, has_two_statements(commit), write).await
        };
        let committer = if has_many_new_rows(commit) { Committer::StoreWithNewRows } else { Committer::Store };
        let outcome = match commit_as(committer).await {
            Err(error) if is_unique_violation(&error) => commit_as(Committer::Store).await?,
            result => result?,
        };
        if has_released_lanes(commit, &outcome) {
            self.database.notify_locally(Notification::Control);
        }
        Ok(outcome)
    }
}

impl Database {
    /// The write is a statement of its own, so that its snapshot has the rows of the commits that the locks waited for.
    pub async fn write_consumer_update(
        &self,
        connection: &mut PgConnection,
        id: &SubscriberId,
        update: &ConsumerUpdate,
    ) -> sqlx::Result<bool> {
        let build_write = |queries: &str| -> Query {
            self.build_control_query(AssertSqlSafe(format!("with {queries} select pg_notify($1, $2)")))
                .bind(id.as_str())
        };
        let (mut expected_types, mut reset_position) = (None, None);
        let write = match update {
            ConsumerUpdate::SetPaused(paused) => build_write(SET_PAUSED).bind(paused),
            ConsumerUpdate::SetTypes { expected, types } => {
                expected_types = Some(expected.patterns());
                build_write(SET_TYPES).bind(types.patterns())
            }
            ConsumerUpdate::Reset { position, deleted_states } => {
                reset_position = Some(to_bigint(*position));
                build_write(RESET).bind(reset_position).bind(map_to_vec(deleted_states, |state| state.as_str()))
            }
            ConsumerUpdate::SetToken(token) => build_write(SET_TOKEN).bind(token),
            ConsumerUpdate::Remove => build_write(REMOVE),
        };
        connection.execute(self.build_query(LOCK_UPDATE).bind(id.as_str())).await?;
        let lock = self.build_query(LOCK_CONSUMER).bind(id.as_str()).bind(expected_types).bind(reset_position);
        if connection.fetch_optional(lock).await?.is_none() {
            return Ok(false);
        }
        connection.execute(self.build_query(LOCK_LANES).bind(id.as_str())).await?;
        connection.execute(write).await?;
        Ok(true)
    }
}

pub(crate) fn decode_lane(columns: &mut Columns<'_>) -> Result<LaneState, StoreError> {
    Ok(LaneState {
        lane: columns.get_number()?,
        owner: columns.get()?,
        token: columns.get()?,
        crashes: columns.get_number()?,
        finished: columns.get_progress()?,
        processed: columns.get_number()?,
        last_event: match (columns.get::<Option<i64>>()?, columns.get()?, columns.get()?) {
            (Some(position), Some(event_id), Some(event_type)) => {
                Some(LastEvent { position: position.unsigned_abs(), event_id, event_type })
            }
            _ => None,
        },
        consumer_state: columns.get()?,
        updated_at: columns.get_time()?,
        version: columns.get_number()?,
    })
}

pub(crate) fn decode_consumer(columns: &mut Columns<'_>) -> Result<Consumer, StoreError> {
    Ok(Consumer {
        id: columns.get_subscriber()?,
        kind: ConsumerKind::parse(columns.get()?)?,
        types: TypeFilter::new(columns.get::<Vec<String>>()?).map_err(create_corrupt_error)?,
        paused: columns.get()?,
        lanes: Vec::new(),
        workers: Vec::new(),
        next_due: None,
        next_delayed: None,
    })
}

/// Decodes the columns of [`SELECT_CONSUMER`].
fn decode_consumer_with_activity(columns: &mut Columns<'_>) -> Result<Consumer, StoreError> {
    let mut consumer = decode_consumer(columns)?;
    for (id, name, outdated, lanes) in columns.get::<Vec<(Uuid, String, bool, Vec<i32>)>>()? {
        let declined_lanes = lanes.into_iter().filter_map(|lane| Lane::try_from(lane).ok()).collect();
        consumer.workers.push(LiveWorker { id, name, outdated, declined_lanes });
    }
    let now = columns.get()?;
    consumer.next_due = columns.get::<Option<Timestamp>>()?.map(|due_at| due_at.saturating_duration_since(now));
    consumer.next_delayed = columns.get::<Option<Timestamp>>()?.map(|due_at| due_at.saturating_duration_since(now));
    Ok(consumer)
}
