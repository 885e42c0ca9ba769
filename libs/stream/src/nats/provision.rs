use async_nats::jetstream::{
    Context, ErrorCode,
    consumer::{AckPolicy, DeliverPolicy, pull},
    context::{ConsumerInfoErrorKind, CreateStreamErrorKind},
    stream::{Config, DiscardPolicy, RetentionPolicy, StorageType, Stream},
};
use uuid::Uuid;

use super::{ID, Nats, safety, unavailable};
use crate::{Error, Settings};

const DEFAULT_SIZE: i64 = 16 << 30;
const SMALLEST_DEFAULT_SIZE: i64 = 128 << 20;

/// A limit would be shared by all processes of a consumer, so that further ones added nothing. Each bounds its own pulls.
const MAX_ACK_PENDING: i64 = -1;

pub(super) async fn run(nats: &Nats, consumers: &[String]) -> Result<Vec<String>, Error> {
    let (jetstream, settings) = (&nats.connection().await?.jetstream, &nats.settings);
    safety::check_server(&jetstream.client().server_info().version)?;
    match nats.stream().await {
        Ok(stream) => update(jetstream, settings, &stream.cached_info().config).await?,
        Err(Error::Missing(_)) => create(jetstream, settings).await?,
        Err(error) => return Err(error),
    }

    let stream = nats.stream().await?;
    for consumer in consumers {
        provision_consumer(&stream, settings, consumer).await?;
        nats.consumer(&stream, consumer).await?;
    }

    let (config, max_envelope) = (&stream.cached_info().config, nats.extent(stream.cached_info()).await?.max_envelope);
    let mut notes = vec![format!(
        "stream {}: {} replica(s), {} MiB, {} hours",
        config.name,
        config.num_replicas,
        config.max_bytes.max(0) >> 20,
        config.max_age.as_secs() / 3600
    )];
    if config.num_replicas < 3 {
        notes.push("with fewer than 3 replicas, losing a NATS server's disk can lose events".into());
    }
    if max_envelope < envelope::MAX_BODY {
        notes.push(format!(
            "an event above {} KiB compressed will get 413; raise NATS's `max_payload`",
            max_envelope >> 10
        ));
    }
    Ok(notes)
}

/// What the settings leave open is made as large and as replicated as the servers allow.
async fn create(jetstream: &Context, settings: &Settings) -> Result<(), Error> {
    let defaults = Config {
        name: settings.name.clone(),
        subjects: vec![settings.name.clone()],
        storage: StorageType::File,
        retention: RetentionPolicy::Limits,
        discard: DiscardPolicy::New,
        deny_delete: true,
        deny_purge: true,
        max_age: Settings::DEFAULT_RETENTION,
        max_bytes: DEFAULT_SIZE,
        num_replicas: 3,
        ..Config::default()
    };
    let mut config = with_settings(defaults, settings);
    loop {
        let Err(error) = jetstream.create_stream(config.clone()).await else { return Ok(()) };
        let CreateStreamErrorKind::JetStream(cause) = error.kind() else { return Err(unavailable(error)) };
        let lacks_space = cause.to_string().contains("storage");
        match cause.error_code() {
            _ if lacks_space && settings.max_size.is_none() && config.max_bytes > SMALLEST_DEFAULT_SIZE => {
                config.max_bytes /= 2
            }
            ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED | ErrorCode::CLUSTER_NO_PEERS
                if !lacks_space && settings.replicas.is_none() && config.num_replicas > 1 =>
            {
                config.num_replicas -= 1;
            }
            _ => {
                return Err(Error::Unfit(format!(
                    "NATS did not create the stream: {cause}; see stream.max_size and stream.replicas"
                )));
            }
        }
    }
}

async fn update(jetstream: &Context, settings: &Settings, existing: &Config) -> Result<(), Error> {
    let wanted = with_settings(existing.clone(), settings);
    safety::check_stream(&wanted)?;
    // Someone else's stream may not be ours to mark with an ID. Its creation time then has to serve.
    let only_marks = Config { metadata: existing.metadata.clone(), ..wanted.clone() } == *existing;
    if wanted != *existing
        && let Err(error) = jetstream.update_stream(wanted).await
        && !only_marks
    {
        return Err(unavailable(error));
    }
    Ok(())
}

fn with_settings(mut config: Config, settings: &Settings) -> Config {
    config.metadata.entry(ID.to_owned()).or_insert_with(|| Uuid::new_v4().to_string());
    config.max_age = settings.retention.unwrap_or(config.max_age);
    if !config.max_age.is_zero() {
        config.duplicate_window = config.duplicate_window.min(config.max_age);
    }
    config.max_bytes = settings.max_size.map_or(config.max_bytes, |size| size as i64);
    config.num_replicas = settings.replicas.map_or(config.num_replicas, |replicas| replicas as usize);
    config
}

async fn provision_consumer(stream: &Stream, settings: &Settings, name: &str) -> Result<(), Error> {
    // Where a consumer starts cannot be changed, and an operator may have made it again from some later point.
    let deliver_policy = match stream.consumer_info(name).await {
        Ok(info) => info.config.deliver_policy,
        Err(error) if error.kind() == ConsumerInfoErrorKind::NotFound => DeliverPolicy::All,
        Err(error) => return Err(unavailable(error)),
    };
    let config = pull::Config {
        durable_name: Some(name.to_owned()),
        deliver_policy,
        ack_policy: AckPolicy::Explicit,
        ack_wait: settings.takeover,
        max_deliver: -1,
        max_ack_pending: MAX_ACK_PENDING,
        ..pull::Config::default()
    };
    stream.create_consumer(config).await.map(drop).map_err(unavailable)
}
