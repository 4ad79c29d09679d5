//! No test here reaches a server, except that a Kafka producer dials this test's own listener.

use crate::support::{Cli, Db, assert_contains};
use sendoff::{open_sink, ports::EventSink, webhook::WebhookSink};

#[test]
fn bad_url_names_the_cause_and_no_credential() {
    let cases = [
        ("hunter2://host", "a sink URL starts with kafka://"),
        ("nats://user:hunter2/x@127.0.0.1", "percent-encoded"),
        ("nats://user:hunter2", "HOST or HOST:PORT"),
        ("nats://", "HOST or HOST:PORT"),
        ("nats://127.0.0.1/orders", "use `?subject=`"),
        ("nats://127.0.0.1?subjet=hunter2", "unknown parameter \"subjet\"; it takes subject, inbox_prefix, ca_file"),
        ("nats://127.0.0.1?subject=a&subject=b", "twice"),
        ("nats://127.0.0.1?subject=a.>", "not a valid name"),
        ("nats://127.0.0.1?subject={key}", "may use only {type}"),
        ("nats://127.0.0.1?nkey_file=hunter2", "`nkey_file` that cannot be opened"),
        ("amqp://127.0.0.1?ca_file=Cargo.toml", "not the TLS scheme"),
        ("amqps://127.0.0.1?cert_file=Cargo.toml", "both `cert_file` and `key_file`"),
        ("amqp://127.0.0.1:1,127.0.0.1:2", "one server"),
        ("kafka://127.0.0.1", "needs `?topic=NAME`"),
        ("kafka://127.0.0.1?topic=a%20b", "not a valid name"),
        ("kafka://127.0.0.1?topic=a&topic.partitioner=random", "cannot set `topic.partitioner`"),
        ("kafka://127.0.0.1?topic=a&enable.idempotence=false", "cannot set `enable.idempotence`"),
        ("kafka://127.0.0.1?topic=a&compression.type=hunter2", "sets `compression.type`"),
        ("https://user:hunter2/x@127.0.0.1", "percent-encoded"),
    ];
    for (url, expected) in cases {
        let error = open_sink(url).err().expect(url).to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{url}: {error}");
    }
}

#[test]
fn name_identifies_the_destination_without_credentials() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let get_name = |url: &str| open_sink(url).unwrap().name();
    let kafka_url = format!("kafka://user:hunter2@{address}?topic=a.{{type}}&sasl.mechanism=SCRAM-SHA-512");
    assert_eq!(get_name(&kafka_url), format!("kafka://{address}/a.{{type}}"));
    assert_eq!(get_name("nats+tls://hunter2@[::1],127.0.0.1:1"), "nats://127.0.0.1:1,[::1]:4222/{type}");
    assert_eq!(get_name("amqps://user:hunter2@127.0.0.1/"), "amqp://127.0.0.1:5671/%2F/amq.topic/{type}");
    let [first, second] = ["a", "b"].map(|end| get_name(&format!("nats://127.0.0.1?subject={}{end}", "x".repeat(300))));
    assert!(first != second && first.len() < 190);

    let get_name = |url: &str| WebhookSink::new(url, "whsec_b2xk").unwrap().name();
    let name = get_name("http://user:hunter2@127.0.0.1/hunter2?token=hunter2");
    assert!(name.starts_with("http://127.0.0.1#") && !name.contains("hunter2"), "{name}");
    assert_eq!(name, get_name("http://127.0.0.1/hunter2?token=hunter2"));
    assert_ne!(name, get_name("http://127.0.0.1/hunter2?token=other"));
}

#[test]
fn nats_logins_have_distinct_names_whatever_their_passwords() {
    let files = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    let get_name = |login: &str, query: &str| open_sink(&format!("nats://{login}127.0.0.1?{query}")).unwrap().name();
    let mut names = vec![get_name("", ""), get_name("alpha:hunter2@", ""), get_name("beta:hunter2@", "")];
    assert_eq!(names[1], get_name("alpha:rotated@", ""));
    assert!(!names[1].contains("alpha") && !names[1].contains("hunter2"), "{}", names[1]);
    names.extend(files.iter().map(|file| get_name("", &format!("credentials_file={}", file.path().display()))));
    assert_eq!(std::collections::HashSet::<_>::from_iter(&names).len(), 5, "{names:?}");
}

#[test]
fn command_needs_one_destination_and_a_webhook_secret() {
    let cli = Cli::with_migrated(Db::sqlite());
    let (bus, sink) = ("redis://127.0.0.1:1", "http://127.0.0.1:1");
    assert_contains(&cli.fails_with_usage_error(&["relay"]), &["--bus"]);
    assert_contains(&cli.fails(&["relay", "--bus", bus, "--sink", sink]), &["either --bus"]);
    assert_contains(&cli.fails(&["relay", "--bus", bus, "--type", "a"]), &["need --sink"]);
    for secret in ["", "hunter2!"] {
        let variables = [("SENDOFF_BUS_URL", bus), ("SENDOFF_WEBHOOK_SECRET", secret)];
        let error = cli.start_with(&["relay", "--sink", sink], |command| command.envs(variables)).finish().failed();
        assert!(error.contains("SENDOFF_WEBHOOK_SECRET") && !error.contains("hunter2"), "{error}");
    }
}
