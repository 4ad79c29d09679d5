use crate::fixture::*;
use sendoff_core::*;
use std::assert_matches;

async fn insert_dead_letter(db: &Fixture, event_type: &str, error: &str) -> (FailureId, Entry) {
    publish_events(&db.store, &[Envelope::new(event_type, &0).unwrap()]).await.unwrap();
    let entry = db.store.read_entries(0, Anchor::default(), NO_LIMIT).await.unwrap().entries.remove(0);
    let status = DeliveryStatus {
        state: FailureState::Dead,
        queue_slot: Some(QueueSlot { key: 1, sequence_number: 0 }),
        error: Some(error.to_owned()),
        ..DeliveryStatus::new(0)
    };
    let insert = ConditionalWrite::Insert { subscriber: get_subscriber_id(), entry: entry.clone(), status };
    (db.store.write_deliveries_if(&[insert]).await.unwrap()[0], entry)
}

#[tokio::test]
async fn corrupt_delivery_rows_give_errors() {
    for corruption in [
        "UPDATE sendoff_deliveries SET state = 'unknown'",
        "UPDATE sendoff_deliveries SET attempts = -1",
        "UPDATE sendoff_deliveries SET due_at = 'tomorrow'",
        "UPDATE sendoff_deliveries SET lane = 70000",
    ] {
        let db = Fixture::new().await;
        insert_dead_letter(&db, "order.created", "failed").await;
        db.open_connection().execute_batch(corruption).unwrap();
        let cursor = QueueSlot { key: 1, sequence_number: -1 };
        let result = db.store.list_queued(&get_subscriber_id(), &[cursor], 1, NO_LIMIT).await;
        assert_matches!(result, Err(StoreError::Corrupt(_)), "{corruption}");
    }
}

#[tokio::test]
async fn every_combination_of_filters_has_a_query_plan_with_or_without_statistics() {
    let db = Fixture::new().await;
    let (id, entry) = insert_dead_letter(&db, "a[1]?.b", "100% Broken").await;
    for setup_sql in ["", "ANALYZE"] {
        db.open_connection().execute_batch(setup_sql).unwrap();
        for bit_mask in 0..256 {
            let has = |bit: u8| bit_mask >> bit & 1 == 1;
            let filter = FailureFilter {
                states: if has(0) { FailureState::ALL.to_vec() } else { vec![] },
                ids: has(1).then(|| vec![id]),
                after: has(2).then_some(0),
                subscriber: has(3).then(get_subscriber_id),
                outbox_ids: has(4).then(|| vec![entry.id]),
                event_id: has(5).then(|| entry.event.event_id()),
                types: has(6).then(|| TypeFilter::new(["a[1]?.*"]).unwrap()),
                error_contains: has(7).then(|| "% bRoken".to_owned()),
                ..FailureFilter::default()
            };
            assert_eq!(
                db.store.list_deliveries(&filter, NO_LIMIT).await.unwrap().len(),
                usize::from(has(0)),
                "{filter:?}"
            );
            assert_eq!(db.store.count_deliveries(&filter).await.unwrap().len(), usize::from(has(0)), "{filter:?}");
        }
    }
}
