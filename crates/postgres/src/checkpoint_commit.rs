//! The statements of a [`CheckpointCommit`].
//!
//! The first has the fence and the upserts, so no payload is sent while the lanes are locked. Updates and deletions
//! need a second one: the first one's snapshot lacks the rows of any commit that it waited for.

use crate::{
    database::{Database, Query},
    delivery_row::{self, WRITTEN_COLUMNS, build_update_sql},
    entry::ENTRY_COLUMNS,
    values::{Columns, format_multirange, map_to_vec, replace_nul, to_bigint},
};
use sendoff_core::{CheckpointCommit, CommitOutcome, DeliveryWrite, StoreError, TypeFilter};
use sqlx::{Executor, PgConnection};
use std::sync::LazyLock;
use uuid::Uuid;

/// Who makes a checkpoint commit. The id names its rows in `pending_progress`.
#[derive(Clone, Copy)]
pub(crate) enum Committer {
    /// The store, in a transaction of its own.
    Store,
    /// The same, with a plain insert for the upserts. It fails with a unique violation if one of their rows exists.
    StoreWithNewRows,
    /// A handler's transaction. Above read committed, it leaves its progress pending and gets no versions.
    Handler(Uuid),
    /// The transaction after that one, which moves the pending progress to the lanes.
    PendingProgress(Uuid),
}

/// `$19` turns sequential scans off for [`UPDATE_AND_DELETE`], which may run on a connection of the application's.
fn build_fence_sql(further_queries: &str) -> String {
    format!(
        "with fence as materialized (
           select * from sendoff.commit_checkpoint($3, $4, $5, $6, $7, array(
             select (unnest($8), unnest($9), unnest($10), unnest($11)::int8multirange, unnest($12), unnest($13),
                     unnest($14), unnest($15), unnest($16), unnest($17), unnest($18))::sendoff.lane_commit), $20, $21)
         ){further_queries}
         select versions, refusal,
                case when versions is not null and true = any ($18) then pg_notify($1, $2) end,
                case when versions is not null and $19 then set_config('enable_seqscan', 'off', true) end
         from fence"
    )
}

static FENCE: LazyLock<String> = LazyLock::new(|| build_fence_sql(""));

static FENCE_AND_INSERT: LazyLock<String> = LazyLock::new(|| build_insert_sql(""));

static FENCE_AND_UPSERT: LazyLock<String> = LazyLock::new(|| {
    let assignments = delivery_row::build_status_assignments();
    build_insert_sql(&format!("on conflict (outbox_id, subscriber) do update set {assignments}"))
});

fn build_insert_sql(conflict_clause: &str) -> String {
    build_fence_sql(&format!(
        ", inserted as (
           insert into sendoff.failure (subscriber, {written_columns}, {ENTRY_COLUMNS})
           select $3, * from ({rows}) new where (select versions is not null from fence) {conflict_clause})",
        written_columns = *WRITTEN_COLUMNS,
        rows = delivery_row::select_upserts(22),
    ))
}

/// It resets `enable_seqscan`, for the application's deferred triggers.
static UPDATE_AND_DELETE: LazyLock<String> = LazyLock::new(|| {
    let update = build_update_sql(3, "target_id", "outbox_id = target_id and subscriber = $1");
    format!(
        "with deleted as (delete from sendoff.failure where outbox_id = any ($2) and subscriber = $1),
              updated as ({update})
         select set_config('enable_seqscan', null, true)"
    )
});

/// Whether `commit` takes two statements, which must share a transaction.
pub(crate) fn has_two_statements(commit: &CheckpointCommit) -> bool {
    commit.writes.iter().any(|write| !matches!(write, DeliveryWrite::Upsert(..)))
}

/// Whether `commit` holds or delays so many events that [`Committer::StoreWithNewRows`] is worth a try. Their rows exist
/// only if the commit is a repeat, or after a reset.
pub(crate) fn has_many_new_rows(commit: &CheckpointCommit) -> bool {
    let is_new =
        |write: &&DeliveryWrite| matches!(write, DeliveryWrite::Upsert(_, status) if status.can_refer_to_log());
    commit.writes.iter().filter(is_new).count() >= 256
}

pub(crate) fn has_released_lanes(commit: &CheckpointCommit, outcome: &CommitOutcome) -> bool {
    matches!(outcome, CommitOutcome::Committed { .. }) && commit.lanes.iter().any(|lane| lane.releases_lane)
}

impl Database {
    pub async fn write_checkpoint(
        &self,
        connection: &mut PgConnection,
        commit: &CheckpointCommit,
        committer: Committer,
    ) -> Result<CommitOutcome, StoreError> {
        let (mut upserts, mut updates, mut deleted_ids) = (Vec::new(), Vec::new(), Vec::new());
        for write in &commit.writes {
            match write {
                DeliveryWrite::Upsert(entry, status) => upserts.push((entry, status)),
                DeliveryWrite::Update(id, status) => updates.push((*id, status)),
                DeliveryWrite::Delete(id) => deleted_ids.push(*id),
            }
        }

        let query = if upserts.is_empty() {
            bind_fence(self.build_control_query(FENCE.as_str()), commit, committer)
        } else {
            let sql =
                if matches!(committer, Committer::StoreWithNewRows) { &FENCE_AND_INSERT } else { &FENCE_AND_UPSERT };
            let query = bind_fence(self.build_control_query(sql.as_str()), commit, committer);
            delivery_row::bind_upserts(query, &upserts)
        };
        let row = connection.fetch_one(query).await.map_err(|error| self.convert_error(error))?;
        let mut columns = Columns::new(&row);
        let (versions, refusal): (Option<Vec<i64>>, Option<&str>) = (columns.get()?, columns.get()?);
        let Some(versions) = versions else {
            return Ok(match refusal {
                Some("paused") => CommitOutcome::Paused,
                Some("types_changed") => CommitOutcome::TypesChanged,
                _ => CommitOutcome::LeaseLost,
            });
        };

        if has_two_statements(commit) {
            let query = (self.build_query(UPDATE_AND_DELETE.as_str()))
                .bind(commit.subscriber.as_str())
                .bind(deleted_ids)
                .bind(map_to_vec(&updates, |(id, _)| *id));
            let query = delivery_row::bind_statuses(query, &map_to_vec(&updates, |(_, status)| *status));
            connection.execute(query).await.map_err(|error| self.convert_error(error))?;
        }
        Ok(CommitOutcome::Committed { versions: versions.into_iter().map(i64::unsigned_abs).collect() })
    }
}

/// Binds `$3` to `$21`.
fn bind_fence(query: Query, commit: &CheckpointCommit, committer: Committer) -> Query {
    let commit_id = match committer {
        Committer::Store | Committer::StoreWithNewRows => None,
        Committer::Handler(id) | Committer::PendingProgress(id) => Some(id),
    };
    let lanes = &commit.lanes;
    query
        .bind(commit.subscriber.as_str())
        .bind(commit.worker)
        .bind(to_bigint(commit.anchor.position))
        .bind(commit.anchor.history_id)
        .bind(commit.types.as_ref().map(TypeFilter::patterns))
        .bind(map_to_vec(lanes, |lane| i32::from(lane.lane)))
        .bind(map_to_vec(lanes, |lane| lane.token))
        .bind(map_to_vec(lanes, |lane| to_bigint(lane.min_version)))
        .bind(map_to_vec(lanes, |lane| format_multirange(&lane.finished)))
        .bind(map_to_vec(lanes, |lane| to_bigint(lane.processed)))
        .bind(map_to_vec(lanes, |lane| lane.last_event.as_ref().map(|event| to_bigint(event.position))))
        .bind(map_to_vec(lanes, |lane| lane.last_event.as_ref().map(|event| event.event_id)))
        .bind(map_to_vec(lanes, |lane| lane.last_event.as_ref().map(|event| replace_nul(&event.event_type))))
        .bind(map_to_vec(lanes, |lane| lane.consumer_state.as_deref().map(replace_nul)))
        .bind(map_to_vec(lanes, |lane| lane.clears_crashes))
        .bind(map_to_vec(lanes, |lane| lane.releases_lane))
        .bind(has_two_statements(commit))
        .bind(matches!(committer, Committer::Handler(_)))
        .bind(commit_id)
}
