use std::{num::NonZeroU32, time::Duration};

use config::{Hidden, Secret, Section, Size};

use crate::{
    address::{self, Address},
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
    /// Further librdkafka properties.
    pub(crate) kafka: Vec<(String, Secret<Hidden>)>,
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
        Self {
            url: section.server_url(address::EXAMPLE, Address::parse),
            security: Security::read(&section),
            name: name("name").unwrap_or_else(|| format!("hooklatch-{environment}")),
            consumer_prefix: name("consumer_prefix"),
            retention: section.optional("retention"),
            max_size: section.optional("max_size").map(|Size(bytes)| bytes),
            replicas: section.optional("replicas").map(NonZeroU32::get),
            partitions: section.optional("partitions").map(NonZeroU32::get),
            takeover: section.optional("takeover").unwrap_or(Duration::from_secs(10)),
            kafka: kafka::read_properties(&section.section("kafka"), ""),
        }
    }

    pub fn retention(&self) -> Duration {
        self.retention.unwrap_or(Self::DEFAULT_RETENTION)
    }
}
