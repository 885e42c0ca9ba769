use std::{num::NonZeroU32, time::Duration};

use config::{Secret, Section, Size};

const EXAMPLE: &str = "nats://127.0.0.1:4222";

/// The table `[stream]`.
#[derive(Clone)]
pub struct Settings {
    pub(crate) url: Secret<Address>,
    pub(crate) name: String,
    /// Where these are not given, a new stream gets the defaults and an existing one keeps what it has.
    pub(crate) retention: Option<Duration>,
    pub(crate) max_size: Option<u64>,
    pub(crate) replicas: Option<u32>,
    /// How long the broker waits for a silent consumer before it gives that consumer's messages to another.
    pub(crate) takeover: Duration,
}

pub(crate) struct Address {
    /// Each as `host:port`.
    pub servers: Vec<String>,
}

impl Settings {
    pub const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 86_400);

    pub fn read(root: &Section, environment: &str) -> Self {
        let section = root.section("stream");
        Self {
            url: section.server_url(EXAMPLE, Address::parse),
            name: section
                .optional::<config::Name>("name")
                .map_or_else(|| format!("hooklatch-{environment}"), |name| name.0),
            retention: section.optional("retention"),
            max_size: section.optional("max_size").map(|Size(bytes)| bytes),
            replicas: section.optional("replicas").map(NonZeroU32::get),
            takeover: section.optional("takeover").unwrap_or(Duration::from_secs(10)),
        }
    }

    pub fn retention(&self) -> Duration {
        self.retention.unwrap_or(Self::DEFAULT_RETENTION)
    }
}

impl Address {
    fn parse(url: &str) -> Result<Self, String> {
        let fix = || format!("write a URL such as {EXAMPLE}");
        let hosts = url.strip_prefix("nats://").ok_or_else(fix)?;
        let server = |host: &str| {
            let url = url::Url::parse(&format!("nats://{}", host.trim().trim_start_matches("nats://"))).ok()?;
            Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(4222)))
        };
        Ok(Self { servers: hosts.split(',').map(server).collect::<Option<_>>().ok_or_else(fix)? })
    }
}
