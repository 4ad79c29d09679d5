use crate::fixture::*;
use sendoff_core::*;
use sendoff_sqlite::SqliteStore;
use std::{assert_matches, time::Duration};

#[tokio::test]
async fn positions_continue_after_pruning_everything_and_reopening() {
    let db = Fixture::new().await;
    publish_events(&db.store, &[create_event(1), create_event(2)]).await.unwrap();
    create_consumer(&db.store, 2).await;
    assert_eq!(db.store.delete_entries(Position::MAX, Duration::ZERO, usize::MAX).await.unwrap(), 2);
    db.store.close().await;
    db.open_connection().execute_batch("VACUUM").unwrap();

    let store = SqliteStore::open(&db.path).await.unwrap();
    assert_eq!(store.get_bounds().await.unwrap(), Bounds { pruned: 2, head: 2 });
    assert_eq!(publish_events(&store, &[create_event(3)]).await.unwrap(), [3]);
    assert_eq!(store.read_entries(2, Anchor::default(), NO_LIMIT).await.unwrap().entries[0].position, 3);
}

#[tokio::test]
async fn event_is_found_in_every_block_of_a_long_log() {
    let db = Fixture::new().await;
    let with_id = |id| Envelope::builder("order.created", &0).event_id(Uuid::from_u128(id)).build().unwrap();
    let (target, same_fingerprint) = (with_id(1), with_id(1 << 32));
    let mut events = vec![create_event(0); 25_000];
    let positions = [1, 8192, 8193, 16_384, 20_000, 24_577, 25_000];
    positions.iter().for_each(|&position| events[position as usize - 1] = target.clone());
    events[5] = same_fingerprint;
    for batch in [&events[..8191], &events[8191..8192], &events[8192..]] {
        publish_events(&db.store, batch).await.unwrap();
    }
    let find_positions = async || -> Vec<Position> {
        db.store
            .find_entries(Lookup::Event(target.event_id()))
            .await
            .unwrap()
            .iter()
            .map(|entry| entry.position)
            .collect()
    };
    let count_blocks =
        || db.open_connection().query_row("SELECT count(*) FROM sendoff_fingerprints", [], |row| row.get(0));
    assert_eq!((find_positions().await, count_blocks()), (positions.to_vec(), Ok(3)));

    create_consumer(&db.store, 8193).await;
    db.store.delete_entries(Position::MAX, Duration::ZERO, usize::MAX).await.unwrap();
    assert_eq!((find_positions().await, count_blocks()), (positions[3..].to_vec(), Ok(2)));

    db.open_connection().execute("DELETE FROM sendoff_fingerprints WHERE start = 8192", []).unwrap();
    assert_eq!(find_positions().await, positions[3..]);
}

#[tokio::test]
async fn corrupt_rows_give_errors() {
    let db = Fixture::new().await;
    create_consumer(&db.store, 0).await;
    for (after, corruption) in (0..).zip(["event_id = x'00'", "payload = CAST(x'ff' AS TEXT)", "schema_version = -1"]) {
        publish_events(&db.store, &[create_event(1)]).await.unwrap();
        db.open_connection().execute(&format!("UPDATE sendoff_outbox SET {corruption} WHERE id > ?"), [after]).unwrap();
        assert_matches!(
            db.store.read_entries(after as u64, Anchor::default(), NO_LIMIT).await,
            Err(StoreError::Corrupt(_)),
            "{corruption}"
        );
    }
    db.open_connection().execute("UPDATE sendoff_checkpoints SET finished = 'half'", []).unwrap();
    assert_matches!(db.store.list_consumers(None).await, Err(StoreError::Corrupt(_)));
    let reset = ConsumerUpdate::Reset { position: 0, deleted_states: vec![] };
    assert!(db.store.update_consumer(&get_subscriber_id(), &reset).await.unwrap());
    assert_eq!(db.store.list_consumers(None).await.unwrap()[0].position(), 0);
}

#[tokio::test]
async fn batch_of_any_size_returns_the_id_of_each_event() {
    let (db, mut ids) = (Fixture::new().await, Vec::new());
    for size in [1, 31, 32, 33, 64, 100] {
        let events: Vec<_> = (ids.len() as i64 + 1..).take(size).map(create_event).collect();
        ids.extend(db.store.append_events(&events).await.unwrap());
    }
    assert_eq!((&ids, &db.list_payloads().await), (&Vec::from_iter(1..=261), &ids));
}
