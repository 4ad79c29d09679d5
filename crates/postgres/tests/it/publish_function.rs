use crate::support::*;
use sendoff_core::{Envelope, Uuid, from_unix_micros, limits};
use sendoff_postgres::PostgresStore;
use sendoff_test_support::ScratchDatabase;
use sqlx::{AssertSqlSafe, Executor};

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn publish_function_stores_the_same_event_as_the_builder() {
    let (store, database) = create_store().await;
    let id = database.psql("select sendoff.publish(event_type => 'order.created', payload => '{\"id\":1}')");
    let full = Uuid::new_v4();
    database.psql(&format!(
        "select sendoff.publish('a.b', '[]', source => 'shop', metadata => '{{\"z\": 1, \"a\": 2}}',
           schema_version => 3, aggregate_type => 'order', aggregate_id => '7', tenant_id => 'acme',
           event_id => '{full}', deliver_at => to_timestamp(1.5))"
    ));
    let [plain, rich] = read_log(&store).await.try_into().unwrap();
    let expected = Envelope::builder_raw("order.created", r#"{"id":1}"#).event_id(id.parse().unwrap());
    assert_eq!(plain.event, expected.timestamp(plain.event.timestamp()).build().unwrap());

    let expected = Envelope::builder_raw("a.b", "[]").source("shop").schema_version(3).aggregate("order", "7");
    let expected = expected.tenant_id("acme").event_id(full).deliver_at(from_unix_micros(1_500_000));
    let expected = expected.timestamp(rich.event.timestamp()).build().unwrap();
    let metadata = Some(r#"{"z": 1, "a": 2}"#);
    assert_eq!(rich.event, Envelope::from_parts(sendoff_core::EnvelopeParts { metadata, ..expected.parts() }));
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn payload_and_metadata_may_each_be_a_literal_text_json_or_jsonb() {
    let (store, database) = create_store().await;
    let (exact, normalised) = (r#"{"b":9007199254740993,"a":1}"#, r#"{"a": 1, "b": 9007199254740993}"#);
    let forms = [("", exact), ("::text", exact), ("::json", exact), ("::jsonb", normalised)];
    let mut expected = Vec::new();
    for (payload_cast, payload) in forms {
        for (metadata_cast, metadata) in forms {
            database.psql(&format!(
                "select sendoff.publish('a', ' {exact}\n'{payload_cast}, key => 'k',
                                        metadata => '{exact}'{metadata_cast})"
            ));
            expected.push((payload, metadata, Some("k")));
        }
    }
    database.psql(r#"select sendoff.publish('a', '"\u0000"', 'third')"#);
    expected.push((r#""\u0000""#, "{}", Some("third")));
    let entries = read_log(&store).await;
    let stored = entries.iter().map(|entry| (entry.event.payload(), entry.event.metadata(), entry.event.key()));
    assert_eq!(Vec::from_iter(stored), expected);
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn publish_function_enforces_and_names_the_builders_limits() {
    for database in [ScratchDatabase::new(), create_sql_ascii_database()] {
        assert_builder_limits(&open_migrated(&database.url()).await).await;
    }
}

async fn find_error(store: &PostgresStore, call: &str) -> Option<String> {
    let result = store.pool().execute(AssertSqlSafe(format!("select {call}"))).await;
    result.err().map(|error| error.as_database_error().unwrap().message().to_owned())
}

async fn assert_builder_limits(store: &PostgresStore) {
    let call = async |arguments: String| find_error(store, &format!("sendoff.publish({arguments})")).await;
    for (field, limit) in [
        ("source", limits::SOURCE_CHARS),
        ("key", limits::KEY_CHARS),
        ("aggregate_type", limits::AGGREGATE_TYPE_CHARS),
        ("aggregate_id", limits::ID_CHARS),
        ("tenant_id", limits::ID_CHARS),
    ] {
        let with = async |length| call(format!("'a', '1', {field} => repeat('é', {length})")).await;
        assert_eq!(with(limit).await, None);
        assert_eq!(
            with(limit + 1).await.unwrap(),
            format!("{field} has {} characters; the limit is {limit}", limit + 1)
        );
        assert_eq!(with(0).await.unwrap(), format!("{field} must not be empty"));
    }

    let long = "é".repeat(limits::EVENT_TYPE_CHARS);
    let too_long = format!("{long}x");
    let malformed = ["", ".a", "a.", "a..b", "a b", "a.*", "a\n", "a\u{7f}", "a\u{85}"];
    let (long_ascii, too_long_ascii) = ("x".repeat(limits::EVENT_TYPE_CHARS), "x".repeat(limits::EVENT_TYPE_CHARS + 1));
    for name in
        ["a.b-c", &long_ascii, &too_long_ascii, "注文.é", "заказ.создан", &long, &too_long].into_iter().chain(malformed)
    {
        let expected = Envelope::new(name, &1).err().map(|error| error.to_string());
        assert_eq!(call(format!("'{name}', '1'")).await, expected, "{name:?}");
    }

    let json = |bytes: usize| format!(r#"'{{"":"' || repeat('x', {}) || '"}}'"#, bytes - 7);
    let (payload, metadata) = (limits::DEFAULT_PAYLOAD_BYTES, limits::METADATA_BYTES);
    for (arguments, refusal) in [
        (format!("'a', {}", json(payload)), None),
        (format!("'a', {}", json(payload + 1)), Some("payload has 1048577 bytes; the limit is 1048576")),
        (format!("'a', {}, max_payload_bytes => 2000000", json(payload + 1)), None),
        (format!("'a', '1', metadata => {}", json(metadata)), None),
        (format!("'a', '1', metadata => {}", json(metadata + 1)), Some("metadata has 65537 bytes; the limit is 65536")),
        ("null, '1'".into(), Some("event_type must not be empty")),
        ("'a', null".into(), Some("payload is not valid JSON")),
        ("'a', '{secret'".into(), Some("payload is not valid JSON")),
        ("'a', '1', metadata => '[]'".into(), Some("metadata must be a JSON object")),
        ("'a', '1', schema_version => 0".into(), Some("schema_version must be from 1 to 2147483647")),
        ("'a', '1', deliver_at => 'infinity'".into(), Some("deliver_at must be in the years 1 to 9999")),
    ] {
        assert_eq!(call(arguments.clone()).await.as_deref(), refusal, "{arguments}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn trigger_publishes_with_its_row_whatever_the_search_path() {
    let (store, database) = create_store().await;
    database.psql(
        "create table orders (id integer);
         create function publish_order() returns trigger language plpgsql as $$ begin
           perform sendoff.publish('order.created', to_jsonb(new),
                                   aggregate_type => 'order', aggregate_id => new.id::text);
           return new;
         end $$;
         create trigger publish_order after insert on orders for each row execute function publish_order();
         set search_path = '';
         begin; insert into public.orders values (1); rollback;
         insert into public.orders values (2);",
    );
    let [entry] = read_log(&store).await.try_into().unwrap();
    assert_eq!((entry.event.payload(), entry.event.key()), (r#"{"id": 2}"#, Some("order:2")));
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn publish_many_stores_what_publish_would_in_order() {
    let (store, database) = create_store().await;
    database.psql(
        r#"create table input as select * from (values
             (1, 'a.b', ' [1] ', 'k', 'shop', '{"z": 1}'::jsonb, 3, 'order', '7', gen_random_uuid(), to_timestamp(1.5)),
             (2, 'c', '2', null, null, null, null, 'order', '8', gen_random_uuid(), null),
             (3, 'd', '3', null, null, '{}', null, null, null, gen_random_uuid(), null)
           ) input (n, type, payload, key, source, metadata, version, aggregate_type, aggregate_id, id, due);
           select sendoff.publish(type, payload, key, source, metadata::text, version, aggregate_type, aggregate_id,
                                  'acme', id, due) from input;
           select sendoff.publish_many(
             array_agg(type), array_agg(payload), array_agg(key), array_agg(source), array_agg(metadata),
             array_agg(version), array_agg(aggregate_type), array_agg(aggregate_id), '{acme}', array_agg(id),
             array_agg(due)) from input"#,
    );
    let ids = database.psql("select unnest(sendoff.publish_many('{a}', array['1', '2']::jsonb[], key => '[5:5]={k}'))");
    let entries = read_log(&store).await;
    assert_eq!(entries.len(), 8);
    for (single, batched) in entries[..3].iter().zip(&entries[3..6]) {
        let expected =
            sendoff_core::EnvelopeParts { timestamp: batched.event.parts().timestamp, ..single.event.parts() };
        assert_eq!(batched.event, Envelope::from_parts(expected));
    }
    for ((entry, id), payload) in entries[6..].iter().zip(ids.lines()).zip(["1", "2"]) {
        let event = &entry.event;
        assert_eq!((event.event_id(), event.payload(), event.key()), (id.parse().unwrap(), payload, Some("k")));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn publish_many_checks_every_element_and_the_length_of_each_array() {
    let (store, database) = create_store().await;
    for (arguments, expected) in [
        ("'{a,null}', '{1,2}'", "event_type must not be empty"),
        ("null, '{1,2}'", "event_type must not be empty"),
        ("'{a,b.}', '{1,2}'", "event_type must be a dotted name"),
        ("'{a}', '{1,secret}'", "payload is not valid JSON"),
        ("'{a}', '{1,null}'", "payload is not valid JSON"),
        ("'{a}', '{1,22}', max_payload_bytes => 1", "payload has 2 bytes; the limit is 1"),
        ("'{a}', '{1,2}', key => array[null, '']", "key must not be empty"),
        ("'{a}', '{1,2}', tenant_id => array['a', repeat('x', 256)]", "tenant_id has 256 characters"),
        ("'{a}', '{1,2}', metadata => array[null, '1']", "metadata must be a JSON object"),
        ("'{a}', '{1,2}', schema_version => '{null,0}'", "schema_version must be from 1"),
        ("'{a}', '{1,2}', deliver_at => '{null,-infinity}'", "deliver_at must be in the years"),
        ("'{}', '{1,2}'", "event_type has 0 elements; give one, or one for each of the 2 payloads"),
        ("'{a}', '{1,2}', key => '{a,b,c}'", "key has 3 elements"),
        ("'{a}', '{1,2}', event_id => array[gen_random_uuid()]", "event_id has 1 elements; give one for each"),
    ] {
        let error = find_error(&store, &format!("sendoff.publish_many({arguments})")).await.unwrap();
        assert!(error.starts_with(expected), "{arguments}: {error}");
    }
    let empty = "select sendoff.publish_many('{a}', array_agg(n)) from generate_series(1, 0) n";
    assert_eq!(database.psql(empty), "{}");
    assert_eq!(read_log(&store).await, []);
}
