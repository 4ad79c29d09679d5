use sendoff_core::{Envelope, EnvelopeBuilder, from_unix_micros};

fn read(json: &str) -> Result<Envelope, serde_json::Error> {
    serde_json::from_str(json)
}

#[test]
fn every_field_round_trips_byte_for_byte() {
    let json = concat!(
        r#"{"event_id":"6f1c1f0e-8c1e-4b7a-9d52-3f6f6f0c2a11","event_type":"order.placed","source":"shop","#,
        r#""timestamp":"2024-02-29T12:00:00.000001Z","schema_version":3,"key":"k","aggregate_type":"order","#,
        r#""aggregate_id":"7","tenant_id":"acme","deliver_at":"9999-12-31T23:59:59.999999Z","#,
        r#""metadata":{"z":9007199254740993,"a":"\u0000"},"#,
        r#""payload":{"z": 340282366920938463463374607431768211455,"a":123456789012345.678901234567891}}"#,
    );
    let event = read(json).unwrap();
    assert_eq!(serde_json::to_string(&event).unwrap(), json);
    assert_eq!(Envelope::from_parts(event.parts()), event);
}

#[test]
fn only_the_type_and_the_payload_are_required() {
    let event = read(r#"{"event_type":"a","payload":null,"key":null,"metadata":null}"#).unwrap();
    assert_eq!((event.payload(), event.key(), event.metadata()), ("null", None, "{}"));
    let json = serde_json::to_string(&event).unwrap();
    assert!(!json.contains("key"), "{json}");
    assert_eq!(read(&json).unwrap(), event);
}

#[test]
fn times_become_utc_microseconds() {
    let event = read(r#"{"event_type":"a","payload":1,"timestamp":"1970-01-01T02:00:00.000001999+02:00"}"#).unwrap();
    assert_eq!(event.timestamp(), from_unix_micros(1));
    assert!(event.timestamp().offset().is_utc());
}

#[test]
fn bad_json_names_its_cause() {
    for (json, cause) in [
        (r#"{"payload":1}"#, "missing field `event_type`"),
        (r#"{"event_type":"a"}"#, "missing field `payload`"),
        (r#"{"event_type":"a","payload":1,"keys":"k"}"#, "unknown field `keys`"),
        (r#"{"event_type":"a","payload":1,"key":"\u0000"}"#, "key must not hold a NUL"),
        (r#"{"event_type":"a","payload":1,"metadata":[]}"#, "metadata must be a JSON object"),
        (r#"{"event_type":"a","payload":1,"deliver_at":"9999-12-31T23:59:59-01:00"}"#, "years 1 to 9999"),
        ("7", "a JSON object with `event_type` and `payload`"),
    ] {
        let error = read(json).unwrap_err().to_string();
        assert!(error.contains(cause), "{json}: {error}");
    }
}

#[test]
fn builder_from_json_takes_another_payload_cap() {
    let json = format!(r#"{{"event_type":"a","payload":"{}"}}"#, "x".repeat(1 << 20));
    assert!(read(&json).unwrap_err().to_string().contains("the limit is 1048576"));
    let builder: EnvelopeBuilder = serde_json::from_str(&json).unwrap();
    assert_eq!(builder.max_payload_bytes(2 << 20).build().unwrap().payload().len(), (1 << 20) + 2);
}
