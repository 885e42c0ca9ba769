//! librdkafka's clients, and the properties that keep each from losing events.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use config::{Fault, Hidden, Secret, Section};
use rdkafka::{
    ClientConfig, ClientContext,
    admin::AdminClient,
    client::Client,
    config::{FromClientConfigAndContext, RDKafkaLogLevel},
    consumer::{BaseConsumer, ConsumerContext, StreamConsumer},
    error::{KafkaError, RDKafkaErrorCode},
    producer::FutureProducer,
};

use super::{
    MAX_RECORD,
    oauth::{self, Tokens},
    offsets::Resumer,
};
use crate::{Error, Settings, security::Access};

/// The promises rest on these, so `stream.kafka` may not change them.
const PRODUCER: [(&str, &str); 3] =
    [("acks", "all"), ("enable.idempotence", "true"), ("allow.auto.create.topics", "false")];
const MEMBER: [(&str, &str); 6] = [
    // An offset is stored only once the ledger has committed, and then committed in the background.
    ("enable.auto.offset.store", "false"),
    ("enable.auto.commit", "true"),
    ("auto.offset.reset", "earliest"),
    ("partition.assignment.strategy", "cooperative-sticky"),
    ("group.protocol", "classic"),
    ("enable.partition.eof", "false"),
];
/// Other names for those, and what hooklatch derives or cannot work with.
const ALSO_FIXED: [&str; 11] = [
    "message.timeout.ms",
    "request.required.acks",
    "delivery.timeout.ms",
    "delivery.report.only.error",
    "auto.commit.enable",
    "transactional.id",
    "group.id",
    "group.instance.id",
    "bootstrap.servers",
    "metadata.broker.list",
    "message.max.bytes",
];

/// Other names for hooklatch's defaults. rdkafka applies properties in no order, so under two names either might win.
const ALIASES: [(&str, &str); 5] = [
    ("max.in.flight.requests.per.connection", "max.in.flight"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("compression.codec", "compression.type"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("fetch.message.max.bytes", "max.partition.fetch.bytes"),
];

/// Reads `[stream.kafka]`. A name with dots may be written with quotes or without.
pub(crate) fn read_properties(table: &Section, prefix: &str) -> Vec<(String, Secret)> {
    let mut properties = Vec::new();
    for key in table.keys() {
        let name = format!("{prefix}{key}");
        if table.is_group(key) {
            properties.extend(read_properties(&table.section(key), &format!("{name}.")));
            continue;
        }
        let plain = name.strip_prefix("topic.").unwrap_or(&name);
        if ALSO_FIXED.contains(&plain) || PRODUCER.iter().chain(&MEMBER).any(|(fixed, _)| *fixed == plain) {
            table.fault(key, "hooklatch's promises depend on this property", "remove it");
        }
        let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, usual)| (*usual).to_owned());
        let property = name.clone();
        let check = move |value: &str| match ClientConfig::new().set(&property, value).create_native_config() {
            Ok(_) => Hidden::parse(value),
            Err(_) => Err("check the name and the value against librdkafka's CONFIGURATION.md".to_owned()),
        };
        properties.extend(table.scalar_secret(key, check).map(|value| (name, value)));
    }
    properties
}

/// librdkafka answers "timed out" to a call that failed for a wrong password, and tells the cause only here.
#[derive(Clone, Default)]
pub(super) struct Context(Arc<Mutex<Option<(Instant, RDKafkaErrorCode, String)>>>);

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        if let Some(code) = error.rdkafka_error_code().filter(|code| *code != RDKafkaErrorCode::AllBrokersDown) {
            // Its ending gives timings, which would make each report of one problem look like a new problem.
            let reason = reason.split(" (after ").next().unwrap_or_default();
            *self.0.lock().unwrap() = Some((Instant::now(), code, reason.to_owned()));
        }
    }
}

impl ConsumerContext for Context {}

pub(super) struct Clients {
    common: ClientConfig,
    extra: Vec<(String, Hidden)>,
    takeover: Duration,
    delivery_timeout: Duration,
    context: Context,
    tokens: Option<Tokens>,
}

impl Clients {
    pub fn new(settings: &Settings, access: Access) -> Result<Self, Fault> {
        // Started by librdkafka, OpenSSL would free its state at exit, under client threads that are still ending, and
        // now and then crash the process. Started this way first, it leaves that to the system.
        openssl_sys::init();
        let mut common = ClientConfig::new();
        common.set("bootstrap.servers", access.servers.join(",")).set("client.id", "hooklatch");
        common
            .set("reconnect.backoff.max.ms", "1000")
            .set("socket.keepalive.enable", "true")
            .set("enable.metrics.push", "false");
        // MSK offers IAM only with TLS.
        let is_msk = matches!(settings.oauth, Some(oauth::Settings::MskIam(_)));
        let transport = if access.tls.is_some() || is_msk { "ssl" } else { "plaintext" };
        common.set(
            "security.protocol",
            format!("{}{transport}", if access.login.is_some() || settings.oauth.is_some() { "sasl_" } else { "" }),
        );
        if settings.oauth.is_some() {
            common.set("sasl.mechanism", "OAUTHBEARER");
        } else if let Some((user, password)) = access.login {
            common.set("sasl.mechanism", access.sasl).set("sasl.username", user).set("sasl.password", password);
        }
        if let Some(tls) = access.tls {
            let (certificate, key) = tls.client.unzip();
            for (name, path) in
                [("ssl.ca.location", tls.ca_file), ("ssl.certificate.location", certificate), ("ssl.key.location", key)]
            {
                common.extend(path.map(|path| (name.to_owned(), path.display().to_string())));
            }
        }
        let extra = settings
            .kafka
            .iter()
            .map(|(name, value)| Ok((name.clone(), value.resolve()?)))
            .collect::<Result<_, Fault>>()?;
        let tokens = settings.oauth.as_ref().map(Tokens::new).transpose()?;
        let Settings { takeover, delivery_timeout, .. } = *settings;
        Ok(Self { common, extra, takeover, delivery_timeout, context: Context::default(), tokens })
    }

    /// Gives the client the current OAuth token, if that is how it signs in.
    pub async fn sign_in<C: ClientContext>(&self, client: &Client<C>) -> Result<(), Error> {
        match &self.tokens {
            // Boxed, or the future of every publish would have room for an HTTP request.
            Some(tokens) => Box::pin(tokens.sign_in(client)).await,
            None => Ok(()),
        }
    }

    pub fn producer(&self) -> Result<FutureProducer<Context>, Error> {
        let defaults = [
            ("message.max.bytes", &*MAX_RECORD.to_string()),
            ("message.timeout.ms", &self.delivery_timeout.as_millis().to_string()),
            // As Java's clients do, so that every tool agrees on a key's partition.
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            ("linger.ms", "1"),
            // A broker takes a connection's requests one at a time. With one under way and one behind it, more would
            // only queue there, each with fewer records.
            ("max.in.flight", "2"),
            ("queue.buffering.max.kbytes", "131072"),
        ];
        self.create(self.context.clone(), &defaults, &PRODUCER)
    }

    pub fn member(&self, group: &str, topic_id: &str) -> Result<StreamConsumer<Resumer>, Error> {
        let milliseconds = self.takeover.as_millis();
        let defaults = [
            ("group.id", group),
            ("session.timeout.ms", &milliseconds.to_string()),
            ("heartbeat.interval.ms", &(milliseconds / 10).to_string()),
            // A rebalance waits this long, by default five minutes, for a dead member that the broker fails to expire.
            // A claim that takes longer still commits, and whoever reads its batch again finds nothing to do.
            ("max.poll.interval.ms", &(milliseconds * 3).to_string()),
            ("auto.commit.interval.ms", "250"),
            ("queued.max.messages.kbytes", "16384"),
            // By default a full queue stops fetching for a whole second, which a fast consumer would spend idle.
            ("fetch.queue.backoff.ms", "10"),
        ];
        self.create(Resumer::new(self.context.clone(), topic_id.into()), &defaults, &MEMBER)
    }

    /// Reads a group's offsets and records, without joining it. Unless it is for `bulk`, it fetches as little as it can.
    pub fn observer(&self, group: &str, is_bulk: bool) -> Result<BaseConsumer<Context>, Error> {
        let fixed = [
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("fetch.wait.max.ms", "20"),
            ("queued.max.messages.kbytes", "4096"),
            // About one batch, compressed. Whatever is fetched beyond that is inflated, and waits in memory.
            ("max.partition.fetch.bytes", if is_bulk { "131072" } else { "1024" }),
            ("queued.min.messages", if is_bulk { "1000" } else { "1" }),
        ];
        self.create(self.context.clone(), &[("group.id", group), ("fetch.queue.backoff.ms", "20")], &fixed)
    }

    pub fn admin(&self) -> Result<AdminClient<Context>, Error> {
        self.create(self.context.clone(), &[], &[])
    }

    fn create<C: ClientContext, T: FromClientConfigAndContext<C>>(
        &self,
        context: C,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
    ) -> Result<T, Error> {
        let mut config = self.common.clone();
        let extra = self.extra.iter().map(|(name, value)| (name.as_str(), value.expose()));
        config.extend(
            defaults
                .iter()
                .copied()
                .chain(extra)
                .chain(fixed.iter().copied())
                .map(|(name, value)| (name.into(), value.into())),
        );
        config.create_with_context(context).map_err(|error| match error {
            // Its own text would give the value, which may be a password.
            KafkaError::ClientConfig(_, _, name, _) => Error::Unfit(format!("librdkafka refused the property {name}")),
            error => Error::Unfit(error.to_string()),
        })
    }

    pub fn explain(&self, code: Option<RDKafkaErrorCode>, topic: &str, text: &str) -> Error {
        use RDKafkaErrorCode::*;
        let recent = self.context.0.lock().unwrap().clone().filter(|(at, ..)| at.elapsed() < Duration::from_secs(35));
        match (code, recent) {
            (Some(UnknownTopicOrPartition | UnknownTopic), _) => Error::Missing(format!("the topic {topic}")),
            (Some(TopicAuthorizationFailed | GroupAuthorizationFailed | ClusterAuthorizationFailed), _) => {
                Error::Unfit(format!(
                    "Kafka's ACLs do not allow this ({text}); see docs/streams.md for those that are needed"
                ))
            }
            (_, Some((_, Authentication, reason))) => {
                let advice =
                    self.tokens.as_ref().map_or("the user, password or `stream.sasl` is wrong", Tokens::advice);
                Error::Unfit(format!("Kafka refused the credentials: {advice} ({reason})"))
            }
            (_, Some((_, _, reason))) => Error::Unavailable(format!("{text}; last from the connection: {reason}")),
            _ => Error::Unavailable(text.to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_property_under_another_name_replaces_the_default() {
        let text = "max.in.flight.requests.per.connection = 5\n'queue.buffering.max.ms' = 3";
        let document = config::Document::parse("test".as_ref(), text).unwrap();
        let names = Vec::from_iter(read_properties(&document.root(), "").into_iter().map(|(name, _)| name));
        assert_eq!(names, ["max.in.flight", "linger.ms"]);
    }
}
