use super::support::*;
use sendoff_core::*;

/// Checks `events` in the log, by lookup and in the copies that rows keep.
async fn assert_events_round_trip(store: &TestStore, events: &[Envelope]) -> RuleResult {
    let entries = store.commit_and_read(events).await?;
    assert_eq!(entries.len(), events.len());
    for (index, (entry, event)) in entries.iter().zip(events).enumerate() {
        assert!(entry.event == *event, "event {index} changed in the log: {:.200}", entry.event.payload());
    }
    let ids: Vec<_> = entries.iter().map(|entry| entry.id).collect();
    assert!(store.find_entries(Lookup::Ids(&ids)).await? == entries, "an event changed in `find_entries`");

    let lease = store.lease_consumer("billing", 1).await?;
    lease
        .write_rows(entries.iter().map(|entry| build_upsert(entry, build_status(FailureState::Retrying, PAST))))
        .await?;
    let due = lease.list_due_rows().await?;
    assert!(due.iter().map(|row| &row.entry).eq(&entries), "an event changed in its row");
    for entry in &entries {
        store.insert_row("audit", entry, build_dead_status("failed")).await?;
    }
    let dead = store.list_deliveries(&Default::default(), NO_LIMIT).await?;
    assert!(dead.iter().map(|row| &row.entry).eq(&entries), "an event changed in its dead letter");
    Ok(())
}

async fn assert_payloads_round_trip(store: &TestStore, payloads: &[&str]) -> RuleResult {
    let events: Result<Vec<_>, _> = payloads.iter().map(|json| Envelope::builder_raw("raw", json).build()).collect();
    assert_events_round_trip(store, &events?).await
}

pub(super) async fn numbers_are_kept_digit_for_digit(store: TestStore) -> RuleResult {
    let numbers = [
        "9007199254740993",
        r#"{"id":340282366920938463463374607431768211455}"#,
        "[123456789012345.678901234567891]",
        "[1.0,1.10,-0,1E3,1e400]",
        "1.10",
    ];
    assert_payloads_round_trip(&store, &numbers).await
}

pub(super) async fn json_text_is_kept_byte_for_byte(store: TestStore) -> RuleResult {
    let texts = [
        r#"{"z":1,"a":2,"m":{"y":1,"b":2},"a":3}"#,
        r#"{"nul\u0000key":"nul\u0000value"}"#,
        "{\n\t\"pretty\" : [ 1,\r\n 2 ]\n}",
        r#""é \u00e9 🦀 \ud83e\udd80 \/ \\N \\. ' \" $1 ?""#,
        "null",
        r#""""#,
        "{}",
    ];
    assert_payloads_round_trip(&store, &texts).await
}

pub(super) async fn payloads_of_a_mebibyte_are_kept(store: TestStore) -> RuleResult {
    let largest = format!("\"{}\"", "é".repeat(limits::DEFAULT_PAYLOAD_BYTES / 2 - 1));
    assert_payloads_round_trip(&store, &[&largest, "1", &largest]).await
}

pub(super) async fn every_field_is_kept(store: TestStore) -> RuleResult {
    let start_event = || Envelope::builder("order.placed", &1);
    let metadata = serde_json::value::RawValue::from_string(r#"{"z": 9007199254740993,"a":"\u0000"}"#.into())?;
    let longest_type = "🦀".repeat(limits::EVENT_TYPE_CHARS);
    let build_text = |char_count| "🦀".repeat(char_count);
    let events = [
        start_event().build()?,
        start_event().key("007").source("1e3").tenant_id("NULL").build()?,
        start_event().key("it's \"a\",\t{key}\n\\").aggregate("order", " 7 ").build()?,
        start_event().metadata(&metadata).request_id("r-1").schema_version(i32::MAX as u32).build()?,
        Envelope::builder(&longest_type, &1)
            .source(build_text(limits::SOURCE_CHARS))
            .key(build_text(limits::KEY_CHARS))
            .aggregate(build_text(limits::AGGREGATE_TYPE_CHARS), build_text(limits::ID_CHARS))
            .tenant_id(build_text(limits::ID_CHARS))
            .metadata_value("padding", &"x".repeat(limits::METADATA_BYTES - 20))
            .build()?,
    ];
    assert_events_round_trip(&store, &events).await
}

pub(super) async fn times_from_year_1_to_9999_are_kept(store: TestStore) -> RuleResult {
    let times = [-62_135_596_800_000_000, -1, 0, 1_700_000_000_123_457, 253_402_300_799_999_999].map(from_unix_micros);
    let build_event = |&time| Envelope::builder("timed", &1).timestamp(time).deliver_at(time).build();
    assert_events_round_trip(&store, &times.iter().map(build_event).collect::<Result<Vec<_>, _>>()?).await?;

    let (lease, entries) = (store.lease_consumer("timer", 1).await?, store.read_entries_after(0).await?);
    for (entry, time) in entries.iter().zip(times) {
        lease.write_rows([build_upsert(entry, build_status(FailureState::Delayed, time))]).await?;
        assert_eq!(lease.get_row(entry).await?.due_at, Some(time));
    }
    let due = store.list_due(&DueQuery { is_delayed: true, ..lease.build_due_query() }).await?;
    assert_eq!(get_row_positions(&due.rows), [1, 2, 3, 4]);
    assert_eq!(due.next_due_at, Some(times[4]));
    Ok(())
}
