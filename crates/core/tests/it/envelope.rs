use sendoff_core::{Envelope, EnvelopeBuilder, OffsetDateTime, StoreError, error_chain, from_unix_micros, limits};
use serde_json::{json, value::RawValue};
use std::time::Duration;

fn order() -> EnvelopeBuilder<'static> {
    Envelope::builder("order.placed", &1)
}

#[test]
fn defaults_are_a_new_id_now_and_version_1() {
    let before = OffsetDateTime::now_utc() - Duration::from_micros(1);
    let event = order().build().unwrap();
    assert_eq!(event.event_id().get_version_num(), 4);
    assert_ne!(event.event_id(), order().build().unwrap().event_id());
    assert!((before..=OffsetDateTime::now_utc()).contains(&event.timestamp()));
    assert_eq!((event.source(), event.schema_version(), event.metadata()), ("app", 1, "{}"));
    assert_eq!([event.key(), event.aggregate_type(), event.aggregate_id(), event.tenant_id()], [None; 4]);
}

#[test]
fn aggregate_is_the_key_unless_one_is_given() {
    assert_eq!(order().aggregate("order", "7").build().unwrap().key(), Some("order:7"));
    let event = order().key("customer-1").aggregate("order", "7").build().unwrap();
    assert_eq!([event.key(), event.aggregate_type(), event.aggregate_id()], ["customer-1", "order", "7"].map(Some));
}

#[test]
fn event_is_delayed_until_its_time() {
    let event = order().deliver_at(from_unix_micros(10)).build().unwrap();
    assert!(event.is_delayed(from_unix_micros(9)) && !event.is_delayed(from_unix_micros(10)));
    assert!(!order().build().unwrap().is_delayed(from_unix_micros(0)));
}

#[test]
fn stored_times_beyond_the_calendar_give_its_ends() {
    assert_eq!([i64::MIN, i64::MAX].map(|micros| from_unix_micros(micros).year()), [-9999, 9999]);
}

#[test]
fn metadata_values_join_the_object_without_rewriting_it() {
    let object = RawValue::from_string(r#"{"z":1.10,"a":{}}"#.into()).unwrap();
    let event = order().metadata(&object).request_id("first").request_id("r-1").build().unwrap();
    assert_eq!(event.metadata(), r#"{"z":1.10,"a":{},"request_id":"r-1"}"#);
    assert_eq!(event.metadata_names(), ["a", "request_id", "z"]);
    assert_eq!(event.request_id().as_deref(), Some("r-1"));
    assert_eq!((event.metadata_value::<f64>("z"), event.metadata_value::<String>("z")), (Some(1.1), None));
}

#[test]
fn metadata_value_replaces_a_member_of_the_same_name() {
    let object = RawValue::from_string(r#"{"z":1.10,"request_id":"old","a":2}"#.into()).unwrap();
    let event = order().metadata(&object).request_id("new").build().unwrap();
    assert_eq!(event.metadata(), r#"{"z":1.10,"a":2,"request_id":"new"}"#);
}

#[test]
fn default_metadata_yields_to_the_callers_value_and_to_the_limit() {
    let ambient = |builder: EnvelopeBuilder| builder.build().unwrap().with_default_metadata("request_id", "a\"b");
    assert_eq!(ambient(order()).request_id().as_deref(), Some("a\"b"));
    assert_eq!(ambient(order().request_id("own")).metadata(), r#"{"request_id":"own"}"#);
    assert_eq!(ambient(order().metadata_value("a", &"x".repeat(limits::METADATA_BYTES - 10))).request_id(), None);
}

#[test]
fn debug_leaves_out_the_payload_and_the_metadata() {
    let event = Envelope::builder("order.placed", "secret").metadata(&json!({ "token": "secret" })).build().unwrap();
    let shown = format!("{event:?}");
    assert!(shown.contains("order.placed") && !shown.contains("secret"), "{shown}");
}

#[test]
fn error_chain_gives_each_cause_once() {
    let error = StoreError::Unavailable(Box::new(StoreError::Busy("busy".into())));
    assert_eq!(error_chain(&error), "the store is unavailable: the store is busy");
}
