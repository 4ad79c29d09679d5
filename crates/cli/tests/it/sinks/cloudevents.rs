use crate::support::{Cli, Db, EXACT, assert_contains, parse_json_lines};
use sendoff::{
    Envelope, Uuid,
    cloudevents::{Binding, decode_json},
    ports::from_unix_micros,
};
use serde_json::json;

const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

#[test]
fn headers_follow_each_binding() {
    let event = Envelope::builder("order.created", &7)
        .event_id(Uuid::max())
        .source("my shop")
        .timestamp(from_unix_micros(1_700_000_000_000_001))
        .schema_version(2)
        .aggregate("order", "7")
        .tenant_id("Euro € 😀")
        .metadata_value("traceparent", TRACEPARENT)
        .build()
        .unwrap();
    let format_headers = |binding: &Binding| -> String {
        binding.encode_headers(&event).iter().map(|(name, value)| format!("{name}: {value}\n")).collect()
    };
    let expected = format!(
        "ce_specversion: 1.0\nce_id: ffffffff-ffff-ffff-ffff-ffffffffffff\nce_source: my%20shop\nce_type: order.created\n\
         ce_time: 2023-11-14T22:13:20.000001Z\nce_schemaversion: 2\nce_partitionkey: order:7\nce_tenantid: Euro € 😀\n\
         ce_aggregatetype: order\nce_aggregateid: 7\nce_traceparent: {TRACEPARENT}\n\
         ce_sendoffmetadata: {{\"traceparent\":\"{TRACEPARENT}\"}}\ncontent-type: application/json\n"
    );
    assert_eq!(format_headers(&Binding::KAFKA), expected);
    // The example of the HTTP and NATS bindings.
    let tenant = "ce-tenantid: Euro%20%E2%82%AC%20%F0%9F%98%80\n";
    assert_contains(&format_headers(&Binding::HTTP), &[tenant, "\ncontent-type: application/json"]);
    assert_contains(&format_headers(&Binding::NATS), &[tenant, "ce-datacontenttype: application/json"]);
    assert_contains(&format_headers(&Binding::AMQP), &["cloudEvents_tenantid: Euro € 😀\n"]);
    for binding in [Binding::HTTP, Binding::NATS, Binding::KAFKA, Binding::AMQP] {
        let headers = binding.encode_headers(&event);
        let decoded = binding.decode_message(headers.iter().map(|(name, value)| (name, value.as_bytes())), b"7");
        assert_eq!(decoded.unwrap(), event);
    }
}

#[test]
fn foreign_binary_message_is_decoded_or_rejected_with_the_cause() {
    let decode = |name: &str, value: &str, body: &str| {
        let required = [("CE-SpecVersion", "1.0"), ("ce-id", "1"), ("ce-source", "/shop"), ("ce-type", "a")];
        Binding::HTTP.decode_message(required.into_iter().chain([(name, value)]), body.as_bytes())
    };
    let event = decode("ce-partitionkey", r#""a \"b\" %c3%a9""#, "").unwrap();
    assert_eq!((event.key(), event.payload()), (Some("a \"b\" é"), "null"));
    let event = decode("ce-traceparent", TRACEPARENT, "1").unwrap();
    assert_eq!(event.metadata_value::<String>("traceparent").unwrap(), TRACEPARENT);
    for (name, value, body, expected) in [
        ("ce-subject", "%C0%A0", "1", "`subject` must be UTF-8"),
        ("ce-specversion", "0.3", "1", "`specversion` must be \"1.0\""),
        ("ce-id", "", "1", "`id` is missing"),
        ("ce-time", "today", "1", "`time` must be an RFC 3339 time"),
        ("ce-schemaversion", "1.2", "1", "`schemaversion` must be a positive integer"),
        ("ce-sendoffmetadata", "[]", "1", "metadata must be a JSON object"),
        ("host", "a", "<xml/>", "payload is not valid JSON"),
    ] {
        assert_contains(&decode(name, value, body).unwrap_err().to_string(), &[expected]);
    }
}

#[test]
fn foreign_id_maps_to_a_stable_uuid_within_its_source() {
    let get_id = |source: &str, id: &str| {
        let json = json!({ "specversion": "1.0", "type": "a", "source": source, "id": id });
        decode_json(&json.to_string(), 100).unwrap().event_id()
    };
    // Python's `uuid5(uuid5(NAMESPACE_URL, "/shop"), "A-1")`.
    assert_eq!(get_id("/shop", "A-1").to_string(), "57116210-71cc-5619-9b64-fd00d3398b19");
    assert_ne!(get_id("/shop", "A-1"), get_id("/other", "A-1"));
    assert_eq!(get_id("/shop", &Uuid::max().to_string()), Uuid::max());
}

#[test]
fn publish_reads_structured_events_and_keeps_foreign_attributes() {
    let cli = Cli::with_migrated(Db::sqlite());
    let publish = |lines: &str| cli.run_with_stdin(&["publish", "--format", "cloudevents"], lines);
    let source = format!("//storage.example.com/{}", "bucket/".repeat(10));
    let start = format!(r#"{{"specversion":"1.0","id":"A-1","source":"{source}","type":"file.added""#);
    let extensions = r#""subject":"a.png","size":5,"dataschema":null,"partitionkey":"k","schemaversion":2"#;
    let first_line = format!("{start},{extensions},\"datacontenttype\":\"application/json\",\"data\":{EXACT}}}\n");
    for (ending, expected) in [
        (r#","data":1,"data_base64":"MQ=="}"#, "`data_base64` must be absent"),
        (r#","data_base64":"/w=="}"#, "`data_base64` must be the base64 of JSON"),
        (r#","tenantid":["a"]}"#, "`tenantid` must be a string"),
        (",", "does not end on this line"),
    ] {
        assert_contains(&publish(&format!("{first_line}{start}{ending}")).failed(), &["line 2", expected]);
    }
    assert_eq!(cli.head(), 0);

    publish(&format!("{first_line}{start},\"data_base64\":\"WzFd\"}}")).ok();
    let output = cli.drain("reader", &[]);
    assert_contains(&output, &[EXACT]);
    let [first, second] = &parse_json_lines(&output)[..] else { panic!("{output}") };
    assert_eq!(
        first["metadata"],
        json!({ "cloudevents": { "id": "A-1", "source": source, "subject": "a.png", "size": 5 } })
    );
    assert_eq!(
        (&first["key"], &first["schema_version"], &first["source"]),
        (&json!("k"), &json!(2), &json!(source[..50]))
    );
    assert_eq!((&second["event_id"], &second["payload"]), (&first["event_id"], &json!([1])));
}
