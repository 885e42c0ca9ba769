//! `POST /hooks/{source}`.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::State,
    http::{Method, request::Parts},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use jiff::Timestamp;
use providers::{Opened, Refusal, Reply, Request, Sources, Verifier};
use stream::{Outgoing, Publisher};
use telemetry::trace::Traced;
use tokio::{sync::Semaphore, time::timeout};
use tracing::Span;
use uuid::Uuid;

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

struct Ingress {
    verifiers: HashMap<String, Verifier>,
    publisher: Arc<Publisher>,
    budget: Budget,
    heavy: Semaphore,
    read_timeout: Duration,
    reporter: Reporter,
}

pub(crate) fn router(
    settings: &Settings,
    sources: &Sources,
    publisher: Arc<Publisher>,
) -> Result<Router, config::Fault> {
    let verifiers = sources.iter().map(|source| Ok((source.name.clone(), Verifier::new(source.clone())?)));
    let ingress = Ingress {
        verifiers: verifiers.collect::<Result<_, config::Fault>>()?,
        publisher,
        budget: Budget::new(settings.max_in_flight),
        heavy: Semaphore::new(HEAVY_AT_ONCE),
        read_timeout: settings.read_timeout,
        reporter: Reporter::new(),
    };
    // One handler for every path, so that each refusal is counted and its upload is drained.
    Ok(Router::new().fallback(receive).with_state(Arc::new(ingress)))
}

async fn receive(State(ingress): State<Arc<Ingress>>, request: axum::extract::Request) -> Response {
    let (head, body) = request.into_parts();
    let upload = Upload::new(body, ingress.read_timeout);
    let name = head.uri.path().strip_prefix("/hooks/").map(|name| name.trim_end_matches('/'));
    let verifier = name.and_then(|name| ingress.verifiers.get(name));
    let answer = match verifier {
        None => Err(Rejection::UnknownSource),
        Some(_) if head.method != Method::POST => Err(Rejection::Method),
        Some(verifier) => ingress.accept(verifier, head, upload).await,
    };
    match answer {
        Ok(Some(Reply { header, body })) => ([header], body).into_response(),
        Ok(None) => ().into_response(),
        Err(rejection) => {
            ingress.reporter.report(verifier.map_or("", |verifier| &verifier.source.name), &rejection);
            rejection.into_response()
        }
    }
}

impl Ingress {
    async fn accept(&self, verifier: &Verifier, head: Parts, upload: Upload) -> Result<Option<Reply>, Rejection> {
        let mut share = self.budget.share();
        let body = upload.read(verifier.source.max_body, &mut share).await?;
        let started = Instant::now();
        let request = Request { headers: head.headers, query: head.uri.query().map(str::to_owned), body };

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

        let labels = [("source", verifier.source.name.clone())];
        metrics::counter!("hooklatch_deliveries_accepted_total", &labels).increment(deliveries);
        metrics::histogram!("hooklatch_acknowledge_seconds", &labels).record(started.elapsed());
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
            envelope.delivery_id = Bytes::copy_from_slice(Uuid::now_v7().as_bytes());
            envelope.received_at = envelope::nanoseconds(now).unwrap_or_default();
            // Each event of a batch is a trace of its own.
            spans.push(self.publisher.trace(&mut envelope, |span| {
                if is_batch { span.linked_to([&*parent]) } else { span.child_of(&parent) }
            }));
            Publisher::encode(envelope)
        };
        Ok(Accepted { envelopes: envelopes.into_iter().map(stamp).collect(), reply, spans })
    }
}
