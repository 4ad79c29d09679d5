use rdkafka::ClientConfig;
use sendoff_core::Error;
use sendoff_sink_common::{BrokerUrl, Template, TemplateRules, build_sink_name};

const TOPIC_RULES: TemplateRules = TemplateRules {
    parameter: "topic",
    max_bytes: 249,
    is_valid: |topic| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        // Kafka's internal topics start with two underscores.
        !matches!(topic, "" | "." | "..") && !topic.starts_with("__") && topic.bytes().all(is_allowed)
    },
};

/// librdkafka properties that a URL may override.
const DEFAULT_PROPERTIES: [(&str, &str); 6] = [
    // Otherwise events with a mistyped topic count as sent.
    ("allow.auto.create.topics", "false"),
    ("client.id", "sendoff"),
    // A key has one event in flight, so each of its events waits this long.
    ("linger.ms", "1"),
    // Below `message.timeout.ms`, so that a missing topic is reported as such.
    ("topic.metadata.propagation.max.ms", "3000"),
    ("reconnect.backoff.max.ms", "2000"),
    ("sasl.mechanism", "PLAIN"),
];

/// The properties that the guarantees depend on.
const FIXED_PROPERTIES: [(&str, &str); 5] = [
    ("enable.idempotence", "true"),
    ("request.required.acks", "all"),
    ("partitioner", "murmur2_random"),
    // Below the relay's timeout, so that librdkafka has given up a message before it is sent again.
    ("message.timeout.ms", "10000"),
    ("delivery.report.only.error", "false"),
];

/// The other properties that a URL may not set: aliases of the above, and those that its other parts give.
const RESERVED_PROPERTIES: [&str; 5] =
    ["delivery.timeout.ms", "transactional.id", "bootstrap.servers", "metadata.broker.list", "security.protocol"];

/// The properties of [`DEFAULT_PROPERTIES`] that have a second name. librdkafka would apply both, in any order.
const ALIASES: [(&str, &str); 2] = [("queue.buffering.max.ms", "linger.ms"), ("sasl.mechanisms", "sasl.mechanism")];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Layout {
    CloudEvents,
    /// As Debezium's outbox event router: the aggregate id is the key, and the event id is also in the header `id`.
    Debezium,
}

pub(crate) struct Settings {
    pub name: String,
    pub topic: Template,
    pub layout: Layout,
    pub config: ClientConfig,
}

impl Settings {
    pub fn parse(url: &str) -> Result<Self, Error> {
        let mut url = BrokerUrl::parse(url, ("kafka", 9092), ("kafka+tls", 9093))?;
        url.reject_path("topic")?;
        let layout = match url.take_parameter("layout").as_deref() {
            None | Some("cloudevents") => Layout::CloudEvents,
            Some("debezium") => Layout::Debezium,
            Some(_) => return Err(report_problem("takes `layout=cloudevents` or `layout=debezium`")),
        };
        let default_topic = (layout == Layout::Debezium).then(|| "outbox.event.{aggregate_type}".to_owned());
        // With a topic for each type by default, a key's events would lose their order.
        let topic =
            url.take_parameter("topic").or(default_topic).ok_or_else(|| report_problem("needs `?topic=NAME`"))?;
        let topic = Template::parse(&topic, TOPIC_RULES)?;
        let config = build_config(&mut url)?;
        url.reject_unknown_parameters()?;
        let name = build_sink_name(&format!("kafka://{}/{topic}", url.servers.join(",")), "");
        Ok(Self { name, topic, layout, config })
    }
}

fn build_config(url: &mut BrokerUrl) -> Result<ClientConfig, Error> {
    let mut config = ClientConfig::new();
    for (name, value) in DEFAULT_PROPERTIES.into_iter().chain(FIXED_PROPERTIES) {
        config.set(name, value);
    }
    for (name, value) in url.parameters.extract_if(.., |name, _| name.contains('.')) {
        // librdkafka also takes a topic's properties with this prefix.
        let is_named = |property: &str| name == property || name.strip_prefix("topic.") == Some(property);
        if RESERVED_PROPERTIES.into_iter().chain(FIXED_PROPERTIES.map(|(fixed, _)| fixed)).chain(["acks"]).any(is_named)
        {
            return Err(report_problem(&format!("cannot set `{name}`")));
        }
        config.set(ALIASES.iter().find(|(alias, _)| *alias == name).map_or(&*name, |(_, canonical)| canonical), value);
    }
    config.set("bootstrap.servers", url.servers.join(","));
    if let Some(user) = &url.user {
        config.set("sasl.username", user).set("sasl.password", url.password.as_deref().unwrap_or_default());
    }
    let protocol = match (config.get("sasl.username").is_some(), url.is_tls) {
        (false, false) => "plaintext",
        (false, true) => "ssl",
        (true, false) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    };
    config.set("security.protocol", protocol);
    let files = url.take_tls_files()?;
    if let Some(path) = files.ca_file {
        config.set("ssl.ca.location", path.to_string_lossy());
    }
    if let Some((certificate, key)) = files.identity {
        config.set("ssl.certificate.location", certificate.to_string_lossy());
        config.set("ssl.key.location", key.to_string_lossy());
    }
    Ok(config)
}

pub(crate) fn report_problem(problem: &str) -> Error {
    Error::Misconfigured(format!("a Kafka URL {problem}"))
}
