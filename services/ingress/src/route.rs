//! `POST /hooks/{source}`.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    http::{Method, request::Parts},
    response::{IntoResponse, Response},
};
use hyper::body::Incoming;
use jiff::Timestamp;
use metrics::{Counter, Histogram};
use providers::{Opened, Refusal, Reply, Request, Source, Sources, Verifier};
use stream::{Outgoing, Publisher};
use telemetry::trace::Traced;
use tokio::{sync::Semaphore, time::timeout};
use tracing::Span;

use crate::{
    Settings,
    body::Upload,
    budget::Budget,
    rejection::{Rejection, Reporter},
};

/// Hashing and compressing more than this would hold up the other requests on the same thread.
const HEAVY: usize = 256 << 10;

/// Each makes copies of its body on the way to the broker, which the budget does not count.
const HEAVY_AT_ONCE: usize = 2;
const HEAVY_WAIT: Duration = Duration::from_secs(5);

pub(crate) struct Ingress {
    endpoints: HashMap<String, Endpoint>,
    publisher: Arc<Publisher>,
    budget: Budget,
    heavy: Semaphore,
    read_timeout: Duration,
    reporter: Reporter,
}

/// One source, with its metrics looked up once.
struct Endpoint {
    verifier: Verifier,
    accepted: Counter,
    acknowledge_time: Histogram,
}

impl Ingress {
    pub fn new(settings: &Settings, sources: &Sources, publisher: Arc<Publisher>) -> Result<Self, config::Fault> {
        let endpoint = |source: &Arc<Source>| {
            let labels = [("source", source.name.clone())];
            let endpoint = Endpoint {
                verifier: Verifier::new(source.clone())?,
                accepted: metrics::counter!("hooklatch_deliveries_accepted_total", &labels),
                acknowledge_time: metrics::histogram!("hooklatch_acknowledge_seconds", &labels),
            };
            Ok((source.name.clone(), endpoint))
        };
        Ok(Self {
            endpoints: sources.iter().map(endpoint).collect::<Result<_, config::Fault>>()?,
            publisher,
            budget: Budget::new(settings.max_in_flight),
            heavy: Semaphore::new(HEAVY_AT_ONCE),
            read_timeout: settings.read_timeout,
            reporter: Reporter::new(),
        })
    }

    /// Takes every path, so that each refusal is counted and its upload is drained.
    pub async fn receive(&self, request: hyper::Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        let upload = Upload::new(body, self.read_timeout);
        let name = head.uri.path().strip_prefix("/hooks/").map(|name| name.trim_end_matches('/'));
        let endpoint = name.and_then(|name| self.endpoints.get(name));
        let answer = match endpoint {
            None => Err(Rejection::UnknownSource),
            Some(_) if head.method != Method::POST => Err(Rejection::Method),
            Some(endpoint) => self.accept(endpoint, head, upload).await,
        };
        match answer {
            Ok(Some(Reply { header, body })) => ([header], body).into_response(),
            Ok(None) => ().into_response(),
            Err(rejection) => {
                self.reporter.report(endpoint.map_or("", |endpoint| &endpoint.verifier.source.name), &rejection);
                rejection.into_response()
            }
        }
    }

    async fn accept(&self, endpoint: &Endpoint, head: Parts, upload: Upload) -> Result<Option<Reply>, Rejection> {
        let (verifier, mut share) = (&endpoint.verifier, self.budget.share());
        let query = head.uri.query().map(str::to_owned);
        // It holds on to the connection's buffer, which would have to be made anew for the next request.
        drop(head.uri);
        let body = upload.read(verifier.source.max_body, &mut share).await?;
        let started = Instant::now();
        let request = Request { headers: head.headers, query, body };

        let mut size = request.body.len();
        let mut is_light = |more| {
            size += more;
            size <= HEAVY
        };
        let _turn;
        let Accepted { envelopes, reply, spans } = match is_light(0).then(|| self.open(verifier, &request, is_light)) {
            // Large as it came, or once inflated.
            None | Some(Err(Refusal::NoRoom)) => {
                _turn = timeout(HEAVY_WAIT, self.heavy.acquire()).await.map_err(|_| Rejection::Overloaded)?;
                tokio::task::block_in_place(|| self.open(verifier, &request, |more| share.grow(more)))?
            }
            Some(opened) => opened?,
        };
        drop(request);
        let deliveries = envelopes.len() as u64;
        let published = self.publisher.publish(envelopes).await;
        spans
            .iter()
            .for_each(|span| span.outcome(if published.is_ok() { "accepted" } else { "refused" }, published.is_err()));
        published.map_err(Rejection::Stream)?;

        endpoint.accepted.increment(deliveries);
        endpoint.acknowledge_time.record(started.elapsed());
        Ok(reply)
    }
}

/// A verified request, ready to publish.
struct Accepted {
    envelopes: Vec<Outgoing>,
    reply: Option<Reply>,
    spans: Vec<Span>,
}

impl Ingress {
    fn open(
        &self,
        verifier: &Verifier,
        request: &Request,
        reserve: impl FnMut(usize) -> bool,
    ) -> Result<Accepted, Refusal> {
        let now = Timestamp::now();
        let verified = verifier.verify_within(request, now, reserve)?;
        // Only for a signed request, and never under the sender's own `traceparent`: neither a stranger nor a
        // provider gets to decide what is sampled.
        let name = &verifier.source.name;
        let server =
            telemetry::span!(format_args!("POST /hooks/{name}"), "server", http.request.method = "POST", source = name);
        let (Opened { envelopes, reply }, parent) = (verified.open(), server.traceparent());

        let (is_batch, mut spans) = (envelopes.len() > 1, vec![server]);
        let stamp = |mut envelope: envelope::Envelope| {
            envelope.stamp(now);
            // Each event of a batch is a trace of its own.
            spans.push(self.publisher.trace(&mut envelope, |span| {
                if is_batch { span.linked_to([&*parent]) } else { span.child_of(&parent) }
            }));
            Publisher::encode(envelope)
        };
        Ok(Accepted { envelopes: envelopes.into_iter().map(stamp).collect(), reply, spans })
    }
}
