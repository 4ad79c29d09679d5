//! What format 1 stored, read and written through the ports.

use crate::support::*;
use sendoff_core::{
    ConsumerStore, ConsumerUpdate, DeliveryStore, FailureState, KeyQueue, LeaseStore, QueueSlot, SubscriberId,
    TypeFilter, Uuid,
};
use sendoff_test_support::ScratchDatabase;
use sqlx::Executor;
use std::time::Duration;

fn create_format_1_database() -> ScratchDatabase {
    let database = ScratchDatabase::new();
    database.psql(&format!("begin; {}; commit", sendoff_migrations::POSTGRES[0]));
    database
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn unsorted_types_of_format_1_compare_as_a_set() {
    let database = create_format_1_database();
    database.psql("select sendoff.register('mailer', 'subscriber', array[t], 1, 0) from unnest('{b,a.*}'::text[]) t");
    assert_eq!(database.psql("select types from sendoff.consumer"), "{b,a.*}");
    let store = open_migrated(&database.url()).await;

    let expected = TypeFilter::new(["a.*", "b"]).unwrap();
    let mut commit = acquire_lane(&store, 0).await;
    commit.types = Some(expected.clone());
    assert_commits(&store, &commit).await;
    let update = ConsumerUpdate::SetTypes { expected, types: TypeFilter::all() };
    assert!(store.update_consumer(&commit.subscriber, &update).await.unwrap());
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn key_queue_of_format_1_keeps_its_order_and_its_due_head() {
    let database = create_format_1_database();
    database.psql(
        "select sendoff.apply_changes('mailer', '{}', '{7}', array(
           select (0, 7, 'held', null, null, 0, 0, null, null, n, n, now(), gen_random_uuid(), 'a', 'app', now(), 1,
                   null, null, null, null, null, null, '1')::sendoff.change from unnest('{5,3,4}'::bigint[]) n))",
    );
    let store = open_migrated(&database.url()).await;

    let id = SubscriberId::new("mailer").unwrap();
    let head_state = FailureState::Held;
    let expected = KeyQueue { lane: 0, key: 7, head_state, first_sequence_number: 1, last_sequence_number: 3 };
    assert_eq!(store.list_key_queues(&id, &[0]).await.unwrap(), [expected]);
    let queued = store.list_queued(&id, &[QueueSlot { key: 7, sequence_number: 0 }], 10, NO_LIMIT).await.unwrap();
    assert!(queued.iter().map(|row| row.entry.id).eq([5, 3, 4]));
    assert_eq!(store.list_due(&create_due_query(&id)).await.unwrap().rows, queued[..1]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn format_1_worker_cannot_lease_a_job_and_its_earlier_lease_lasts() {
    let database = create_format_1_database();
    let acquire = "insert into sendoff.chore values ('retention', gen_random_uuid(), now() + '1 hour')
                   on conflict (name) do update set held_until = excluded.held_until";
    database.psql(acquire);
    let store = open_migrated(&database.url()).await;
    store.pool().execute(acquire).await.unwrap_err();
    assert!(!store.acquire_job_lease("retention", Uuid::new_v4(), Duration::from_secs(1)).await.unwrap());
}
