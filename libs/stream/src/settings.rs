use std::time::Duration;

use config::{Hidden, Secret, Section, Size};
use url::Url;

use crate::{
    address::{self, Address, Broker},
    kafka,
    security::Security,
};

/// The table `[stream]`.
#[derive(Clone)]
pub struct Settings {
    pub(crate) url: Secret<Address>,
    pub(crate) security: Security,
    /// The stream's or topic's.
    pub(crate) name: String,
    pub(crate) consumer_prefix: Option<String>,
    /// Where these are not given, a new stream gets the defaults and an existing one keeps what it has.
    pub(crate) retention: Option<Duration>,
    pub(crate) max_size: Option<u64>,
    pub(crate) replicas: Option<u32>,
    pub(crate) partitions: Option<u32>,
    /// How long the broker waits for a silent consumer before it gives that consumer's messages to another.
    pub(crate) takeover: Duration,
    /// NATS's monitoring port, which shows whether it syncs each message.
    pub(crate) monitor_url: Option<Secret<Url>>,
    /// The operator's word for the same.
    pub(crate) syncs: bool,
    /// The operator accepts settings under which the broker can lose events.
    pub(crate) accepts_loss: bool,
    pub(crate) oauth: Option<kafka::oauth::Settings>,
    /// Further librdkafka properties.
    pub(crate) kafka: Vec<(String, Secret<Hidden>)>,
    /// How long a Kafka producer goes on trying to write a record.
    pub(crate) delivery_timeout: Duration,
}

impl Settings {
    pub const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 86_400);

    pub fn read(root: &Section, environment: &str) -> Self {
        let section = root.section("stream");
        let name = |key| {
            let name: String = section.optional(key)?;
            if name.len() > 200 || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
                section.fault(key, "this name cannot be used", "use letters, digits, `-`, `_`, and on Kafka `.`");
            }
            Some(name)
        };
        let takeover = section.optional("takeover").unwrap_or(Duration::from_secs(10));
        if !(Duration::from_millis(100)..=Duration::from_secs(1800)).contains(&takeover) {
            section.fault("takeover", "the brokers cannot work with this time", "write one from \"100ms\" to \"30m\"");
        }
        Self {
            url: section.server_url(address::EXAMPLE, Address::parse),
            security: Security::read(&section),
            name: name("name").unwrap_or_else(|| format!("hooklatch-{environment}")),
            consumer_prefix: name("consumer_prefix"),
            retention: section.optional("retention"),
            max_size: section.optional("max_size").map(|Size(bytes)| bytes),
            replicas: section.count("replicas", 15),
            partitions: section.count("partitions", 10_000),
            takeover,
            monitor_url: section.secret("monitor_url", |text| {
                let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
                url.ok_or_else(|| "write a URL such as \"http://nats:8222\"".to_owned())
            }),
            syncs: section.optional("syncs").unwrap_or(false),
            accepts_loss: section.optional("accept_loss").unwrap_or(false),
            oauth: kafka::oauth::Settings::read(&section),
            kafka: kafka::read_properties(&section.section("kafka"), ""),
            // Inside ingress's deadline, so that nothing waits in a queue after its sender was told 503.
            delivery_timeout: Duration::from_millis(2400),
        }
    }

    /// Only what it takes to connect, and to write to `name`.
    pub(crate) fn of_outlet(section: &Section, broker: Broker, name: String) -> Option<Self> {
        let parse = move |text: &str| match Address::parse(text)? {
            address if address.broker == broker => Ok(address),
            _ => Err("write a kafka:// URL with `topic`, or a nats:// URL with `subject`".to_owned()),
        };
        let (url, security) = (section.required_secret("url", parse), Security::read(section));
        Some(Self {
            oauth: kafka::oauth::Settings::read(section),
            kafka: kafka::read_properties(&section.section("kafka"), ""),
            // Long enough for a change of leader, and inside the attempt's own timeout.
            delivery_timeout: Duration::from_secs(20),
            url: url?,
            security,
            name,
            consumer_prefix: None,
            retention: None,
            max_size: None,
            replicas: None,
            partitions: None,
            takeover: Duration::ZERO,
            monitor_url: None,
            syncs: false,
            accepts_loss: false,
        })
    }

    pub fn retention(&self) -> Duration {
        self.retention.unwrap_or(Self::DEFAULT_RETENTION)
    }
}
