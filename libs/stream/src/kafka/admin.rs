//! Creating and checking the topic.

use std::{collections::BTreeMap, time::Duration};

use rdkafka::{
    admin::{
        AdminClient, AdminOptions, AlterConfig, ConfigResource, ConfigSource, NewPartitions, NewTopic,
        ResourceSpecifier, TopicReplication,
    },
    error::{KafkaError, KafkaResult, RDKafkaErrorCode},
};

use super::{FRAMING, Kafka, MAX_RECORD, PATIENCE, client::Context};
use crate::{Error, Settings, Stream};

/// Each process of a consumer needs one to read from.
const DEFAULT_PARTITIONS: u32 = 6;

const UNCLEAN: &str = "unclean.leader.election.enable";

const FEW_REPLICAS: &str = "there are fewer than 3 replicas, and Kafka does not sync its disk; give it 3";

struct Admin<'a> {
    kafka: &'a Kafka,
    client: AdminClient<Context>,
    options: AdminOptions,
}

#[derive(Clone)]
pub(super) struct Limits {
    /// The settings under which it can lose what it has acknowledged, each with its remedy.
    pub risks: Vec<String>,
    pub max_envelope: usize,
    pub retention: Option<Duration>,
}

/// Gives the topic's limits, if its settings keep events.
pub(super) async fn check(kafka: &Kafka) -> Result<Limits, Error> {
    let config = Admin::new(kafka, PATIENCE).await?.config().await?;
    if value(&config, "cleanup.policy").contains("compact") {
        let remedy = "compaction deletes the earlier deliveries of an event; set `cleanup.policy=delete`";
        return Err(Error::Unfit(format!("the topic {} can lose events: {remedy}", kafka.topic())));
    }
    let (brokers, replicas) = shape(kafka).await?;
    let in_sync: usize = value(&config, "min.insync.replicas").parse().unwrap_or(1);
    let risks = [
        (replicas < 3 && brokers >= 3, FEW_REPLICAS),
        (replicas >= 2 && in_sync < 2, "one broker alone may hold an acknowledged event; set `min.insync.replicas=2`"),
        (
            value(&config, UNCLEAN) == "true",
            "a replica that lags can become its leader; set `unclean.leader.election.enable=false`",
        ),
    ];
    Ok(Limits {
        risks: risks.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| risk(kafka, text)).collect(),
        max_envelope: value(&config, "max.message.bytes")
            .parse()
            .unwrap_or(1 << 20)
            .min(MAX_RECORD)
            .saturating_sub(FRAMING),
        retention: value(&config, "retention.ms").parse().ok().map(Duration::from_millis),
    })
}

/// The risks that a topic would have if `provision` made it now, as far as they can be known before.
pub(super) async fn risks_of_new_topic(kafka: &Kafka) -> Result<Vec<String>, Error> {
    let is_few = kafka.0.settings.replicas.is_some_and(|replicas| replicas < 3) && shape(kafka).await?.0 >= 3;
    Ok(Vec::from_iter(is_few.then(|| risk(kafka, FEW_REPLICAS))))
}

fn risk(kafka: &Kafka, text: &str) -> String {
    format!("in the topic {}, {text}, or `stream.accept_loss = true`", kafka.topic())
}

pub(super) async fn provision(kafka: &Kafka) -> Result<Vec<String>, Error> {
    let admin = Admin::new(kafka, Duration::from_secs(30)).await?;
    let took_default = match kafka.describe().await {
        Ok((_, partitions)) => admin.update(partitions as u32).await.map(|()| false)?,
        Err(Error::Missing(_)) => !admin.create().await?.contains_key(UNCLEAN),
        Err(error) => return Err(error),
    };
    // The brokers hear of a new topic a moment after the controller has made it.
    let mut delays = telemetry::reconnect_delays().take(20);
    let extent = loop {
        match (kafka.inspect().await, delays.next()) {
            (Err(Error::Missing(_) | Error::Unavailable(_)), Some(delay)) => tokio::time::sleep(delay).await,
            (extent, _) => break extent?,
        }
    };

    let (config, (_, replicas)) = (admin.config().await?, shape(kafka).await?);
    if took_default && value(&config, UNCLEAN) == "true" && !kafka.0.settings.accepts_loss {
        let text = "a replica that lags can become its leader, and the cluster forbids changing that; \
            have its operator set `unclean.leader.election.enable=false`";
        return Err(Error::Unfit(format!("the broker can lose events: {}", risk(kafka, text))));
    }
    let number = |name| value(&config, name).parse::<i64>().unwrap_or_default();
    let summary = format!(
        "topic {}: {} partitions, {replicas} replica(s), {} hours",
        kafka.topic(),
        extent.partitions.len(),
        number("retention.ms") / 3_600_000
    );
    let too_small =
        format!("an event above {} KiB compressed will get 413; raise `max.message.bytes`", extent.max_envelope >> 10);
    let notes = [
        (true, summary.as_str()),
        (
            replicas < 3,
            "with fewer than 3 replicas, a power cut or a lost disk can lose events: Kafka does not sync before it acknowledges",
        ),
        (number("retention.bytes") > 0, "at `retention.bytes`, Kafka deletes the oldest events, read or not"),
        (extent.max_envelope + FRAMING < MAX_RECORD, &too_small),
    ];
    Ok(notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()).collect())
}

/// The number of brokers, and of the topic's replicas.
async fn shape(kafka: &Kafka) -> Result<(usize, usize), Error> {
    kafka
        .ask(|kafka, client| {
            let metadata =
                client.fetch_metadata(Some(kafka.topic()), PATIENCE).map_err(|error| kafka.failure(error))?;
            let partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            Ok((
                metadata.brokers().len(),
                partitions.map(|partition| partition.replicas().len()).min().unwrap_or_default(),
            ))
        })
        .await
}

fn value<'a>(config: &'a ConfigResource, name: &str) -> &'a str {
    config.get(name).and_then(|entry| entry.value.as_deref()).unwrap_or_default()
}

/// The topic's properties that the settings give outright.
fn wanted(settings: &Settings, partitions: u32) -> BTreeMap<String, String> {
    let retention = settings.retention.map(|time| ("retention.ms", time.as_millis().to_string()));
    let size = settings.max_size.map(|size| ("retention.bytes", (size / u64::from(partitions)).to_string()));
    retention.into_iter().chain(size).map(|(name, value)| (name.to_owned(), value)).collect()
}

impl<'a> Admin<'a> {
    async fn new(kafka: &'a Kafka, timeout: Duration) -> Result<Self, Error> {
        let options = AdminOptions::new().request_timeout(Some(timeout)).operation_timeout(Some(timeout));
        let client = kafka.0.clients.admin()?;
        kafka.0.clients.sign_in(client.inner()).await?;
        Ok(Self { kafka, client, options })
    }

    /// The answer for the one topic that was asked about.
    fn single<T, E>(
        &self,
        answers: KafkaResult<Vec<Result<T, E>>>,
        code: impl Fn(E) -> RDKafkaErrorCode,
    ) -> Result<T, Error> {
        let answer =
            answers.and_then(|mut answers| answers.remove(0).map_err(|error| KafkaError::AdminOp(code(error))));
        answer.map_err(|error| self.kafka.failure(error))
    }

    async fn config(&self) -> Result<ConfigResource, Error> {
        let topic = ResourceSpecifier::Topic(self.kafka.topic());
        let answers = self.client.describe_configs([&topic], &self.options);
        let config = self.single(answers.await, |code| code)?;
        // A refusal can come back as a topic with no settings, which would pass every check.
        match config.entries.is_empty() {
            true => Err(Error::Unavailable(
                "the topic's settings cannot be read; does the user have DescribeConfigs on it?".into(),
            )),
            false => Ok(config),
        }
    }

    /// Gives the properties with which the topic was made.
    async fn create(&self) -> Result<BTreeMap<String, String>, Error> {
        let settings = &self.kafka.0.settings;
        let partitions = settings.partitions.unwrap_or(DEFAULT_PARTITIONS);
        let replicas = settings.replicas.map_or(shape(self.kafka).await?.0.min(3), |replicas| replicas as usize);
        let defaults = [
            ("cleanup.policy", "delete".to_owned()),
            ("min.insync.replicas", replicas.min(2).to_string()),
            ("retention.ms", Settings::DEFAULT_RETENTION.as_millis().to_string()),
            ("retention.bytes", "-1".to_owned()),
        ];
        let mut config = BTreeMap::from(defaults.map(|(name, value)| (name.to_owned(), value)));
        config.extend(wanted(settings, partitions));

        // A managed cluster may forbid a setting, or have a lower ceiling for it: Confluent Cloud does both. Its refusal
        // does not say which, so each choice is tried, the best first. What it allows is checked afterwards.
        let sizes = [Some(MAX_RECORD), Some(8 << 20), None];
        let mut choices = Vec::from_iter(sizes.into_iter().flat_map(|size| [(size, true), (size, false)]));
        loop {
            let ((size, sets_unclean), mut config) = (choices.remove(0), config.clone());
            config.extend(size.map(|size| ("max.message.bytes".to_owned(), size.to_string())));
            config.extend(sets_unclean.then(|| (UNCLEAN.to_owned(), "false".to_owned())));
            // Otherwise records have their publisher's time, and a wrong clock there would decide when they expire.
            config.extend((!choices.is_empty()).then(|| ("message.timestamp.type".into(), "LogAppendTime".into())));
            let topic = NewTopic::new(self.kafka.topic(), partitions as i32, TopicReplication::Fixed(replicas as i32));
            let topic = config.iter().fold(topic, |topic, (name, value)| topic.set(name, value));
            let answers = self.client.create_topics([&topic], &self.options).await;
            let is_forbidden = matches!(
                answers.as_deref(),
                Ok([Err((_, RDKafkaErrorCode::PolicyViolation | RDKafkaErrorCode::InvalidConfig))])
            );
            if !is_forbidden || choices.is_empty() {
                return self.single(answers, |(_, code)| code).map(|_| config);
            }
        }
    }

    async fn update(&self, partitions: u32) -> Result<(), Error> {
        let (topic, settings) = (self.kafka.topic(), &self.kafka.0.settings);
        let more = settings.partitions.filter(|wanted| *wanted > partitions);
        if let Some(count) = more {
            let partitions = NewPartitions::new(topic, count as usize);
            let answers = self.client.create_partitions([&partitions], &self.options);
            self.single(answers.await, |(_, code)| code)?;
        }

        let (config, mut wanted) = (self.config().await?, wanted(settings, more.unwrap_or(partitions)));
        if wanted.iter().any(|(name, wanted)| value(&config, name) != wanted) {
            // This call resets every property that it does not name.
            for entry in config.entries.into_iter().filter(|entry| entry.source == ConfigSource::DynamicTopic) {
                wanted.entry(entry.name).or_insert(entry.value.unwrap_or_default());
            }
            let change =
                wanted.iter().fold(AlterConfig::new(ResourceSpecifier::Topic(topic)), |change, (name, value)| {
                    change.set(name, value)
                });
            let answers = self.client.alter_configs([&change], &self.options);
            self.single(answers.await, |(_, code)| code)?;
        }
        Ok(())
    }
}
