//! NATS JetStream. One subject, one durable pull consumer per hooklatch consumer.

mod bundle;
mod get;
mod outlet;
mod provision;
mod pull;
mod safety;
mod syncs;

use std::{
    collections::{BTreeMap, BTreeSet},
    error::Error as StdError,
    ops::Range,
    time::Duration,
};

use async_nats::{
    Client, ConnectErrorKind, ConnectOptions,
    connection::State,
    jetstream::{
        self, ContextBuilder, ErrorCode,
        consumer::PullConsumer,
        context::{ConsumerInfoErrorKind, GetStreamErrorKind},
        stream::Info,
    },
};
use async_trait::async_trait;
use envelope::Batch;
use jiff::Timestamp;
use tokio::sync::OnceCell;

use crate::{Backlog, Error, Extent, Outgoing, Partition, Settings, Stream, Subscription, Times, security::Access};

/// The stream's creation time can change in a restart, so it carries an ID in its metadata under this name.
const ID: &str = "hooklatch.id";

/// Room in a message for its headers and the bundle's framing.
const FRAMING: usize = 512;

pub(crate) struct Nats {
    settings: Settings,
    access: Access,
    connection: OnceCell<Connection>,
}

struct Connection {
    client: Client,
    jetstream: jetstream::Context,
    bundler: bundle::Bundler,
}

impl Nats {
    pub fn new(settings: &Settings, access: Access) -> Self {
        Self { settings: settings.clone(), access, connection: OnceCell::new() }
    }

    /// Once connected, the client reconnects by itself. Meanwhile it would queue requests and send them late.
    async fn connection(&self) -> Result<&Connection, Error> {
        // Boxed, or the future of every publish would have room for it.
        let connection = self.connection.get_or_try_init(|| Box::pin(self.connect())).await?;
        match connection.client.connection_state() {
            State::Connected => Ok(connection),
            _ => Err(Error::Unavailable("the connection to NATS is lost".into())),
        }
    }

    async fn connect(&self) -> Result<Connection, Error> {
        let mut options = ConnectOptions::new()
            .name("hooklatch")
            .ping_interval(Duration::from_secs(5))
            .connection_timeout(Duration::from_secs(2))
            .reconnect_delay_callback(|attempts| Duration::from_millis(50 * attempts.min(10) as u64));
        let Access { servers, tls, login, token, credentials, .. } = &self.access;
        if let Some(tls) = tls.clone() {
            options = tls.ca_file.into_iter().fold(options.require_tls(true), ConnectOptions::add_root_certificates);
            options = tls
                .client
                .into_iter()
                .fold(options, |options, (certificate, key)| options.add_client_certificate(certificate, key));
        }
        options =
            login.iter().cloned().fold(options, |options, (user, password)| options.user_and_password(user, password));
        options = token.iter().cloned().fold(options, ConnectOptions::token);
        if let Some(credentials) = credentials {
            let unreadable = |_| Error::Unfit("stream.credentials is not the text of a NATS credentials file".into());
            options = options.credentials(&format!("{credentials}\n")).map_err(unreadable)?;
        }
        let client = options.connect(servers).await.map_err(|error| match error.kind() {
            ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => Error::Unfit(
                "NATS refused the credentials: the user, password, token or credentials file is wrong or missing"
                    .into(),
            ),
            _ => unavailable(error),
        })?;
        let jetstream = ContextBuilder::new().backpressure_on_inflight(false).build(client.clone());
        let bundler = bundle::Bundler::start(jetstream.clone(), bundle::Target::new(&self.settings.name, usize::MAX));
        Ok(Connection { client, jetstream, bundler })
    }

    fn durable(&self, consumer: &str) -> String {
        self.settings
            .consumer_prefix
            .as_ref()
            .map_or_else(|| consumer.to_owned(), |prefix| format!("{prefix}-{consumer}"))
    }

    async fn stream(&self) -> Result<jetstream::stream::Stream, Error> {
        let name = &self.settings.name;
        self.connection().await?.jetstream.get_stream(name).await.map_err(|error| match error.kind() {
            GetStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                Error::Missing(format!("the stream {name}"))
            }
            _ => unavailable(error),
        })
    }

    async fn consumer(&self, stream: &jetstream::stream::Stream, name: &str) -> Result<PullConsumer, Error> {
        let info = stream.consumer_info(name).await.map_err(|error| match error.kind() {
            ConsumerInfoErrorKind::NotFound => Error::Missing(format!("the consumer {name}")),
            _ => unavailable(error),
        })?;
        safety::check_consumer(name, &info.config)?;
        stream.get_consumer(name).await.map_err(|error| Error::Unavailable(error.to_string()))
    }

    async fn extent(&self, info: &Info) -> Result<Extent, Error> {
        let connection = self.connection().await?;
        let server = connection.client.server_info();
        safety::check_server(&server.version)?;
        safety::check_stream(&info.config)?;

        let stream_limit = usize::try_from(info.config.max_message_size).ok().filter(|limit| *limit > 0);
        let max_envelope = server.max_payload.min(stream_limit.unwrap_or(usize::MAX)).saturating_sub(FRAMING);
        // Someone else's stream may listen on any subject, wildcards included.
        let subject = info.config.subjects.first().unwrap_or(&info.config.name).replace(['*', '>'], "hooklatch");
        connection.bundler.aim(bundle::Target::new(&subject, max_envelope));

        let origin = info.config.first_sequence.unwrap_or(1).max(1) as i64;
        let (first, next) = (info.state.first_sequence as i64, info.state.last_sequence as i64 + 1);
        Ok(Extent {
            stream_id: info.config.metadata.get(ID).cloned().unwrap_or_else(|| info.created.to_string()),
            partitions: vec![Partition { number: 0, origin, first: first.max(origin), next }],
            max_envelope,
            has_history: next > origin,
            fill: u64::try_from(info.config.max_bytes)
                .ok()
                .filter(|most| *most > 0)
                .map(|most| (info.state.bytes, most)),
            retention: Some(info.config.max_age).filter(|age| !age.is_zero()),
        })
    }
}

#[async_trait]
impl Stream for Nats {
    fn destination(&self) -> (&'static str, &str) {
        ("nats", &self.settings.name)
    }

    async fn provision(&self, consumers: &[String]) -> Result<Vec<String>, Error> {
        provision::run(self, &Vec::from_iter(consumers.iter().map(|consumer| self.durable(consumer)))).await
    }

    async fn inspect(&self) -> Result<Extent, Error> {
        self.extent(self.stream().await?.cached_info()).await
    }

    async fn risks(&self) -> Result<Vec<String>, Error> {
        Ok(if self.settings.accepts_loss { Vec::new() } else { Vec::from_iter(syncs::risk(&self.settings).await) })
    }

    async fn publish(&self, envelopes: Vec<Outgoing>) -> Result<(), Error> {
        self.connection().await?.bundler.publish(envelopes).await
    }

    async fn subscribe(&self, consumer: &str) -> Result<Box<dyn Subscription>, Error> {
        let stream = self.stream().await?;
        let extent = self.extent(stream.cached_info()).await?;
        let client = self.connection().await?.client.clone();
        Ok(Box::new(pull::Pull::start(client, self.consumer(&stream, &self.durable(consumer)).await?, extent).await?))
    }

    async fn backlog(&self, consumer: &str) -> Result<Backlog, Error> {
        let stream = self.stream().await?;
        let info = stream.consumer_info(self.durable(consumer)).await.map_err(unavailable)?;
        let messages = info.num_pending + info.num_ack_pending as u64;
        if messages == 0 {
            return Ok(Backlog::default());
        }
        let next = (info.ack_floor.stream_sequence + 1).max(stream.cached_info().state.first_sequence);
        let oldest = stream.get_raw_message(next).await.ok();
        Ok(Backlog { messages, oldest: oldest.map(|message| timestamp(message.time.unix_timestamp_nanos())) })
    }

    async fn acknowledged(&self, consumer: &str) -> Result<BTreeMap<i32, i64>, Error> {
        let info = self.stream().await?.consumer_info(self.durable(consumer)).await.map_err(unavailable)?;
        Ok([(0, info.ack_floor.stream_sequence as i64 + 1)].into())
    }

    async fn read(&self, _: &str, _: i32, offsets: Range<i64>) -> Result<Batch, Error> {
        let stream = self.stream().await?;
        get::batch(&stream, &self.extent(stream.cached_info()).await?.stream_id, offsets).await
    }

    async fn stored_at(&self, _: &str, _: i32, offsets: BTreeSet<i64>) -> Result<Times, Error> {
        get::times(&self.stream().await?, offsets).await
    }
}

fn unavailable(error: impl StdError) -> Error {
    Error::Unavailable(telemetry::chain(&error))
}

fn timestamp(nanoseconds: i128) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds).unwrap_or_default()
}
