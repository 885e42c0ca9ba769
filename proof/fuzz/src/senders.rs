//! Well-signed requests of every provider, each with a source that takes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
    path::Path,
    sync::LazyLock,
};

use base64::prelude::*;
use config::Document;
use flate2::{Compression, write::GzEncoder};
use http::HeaderMap;
use jiff::Timestamp;
use providers::{Draft, Request, Sources, Verifier};
use serde::Deserialize;

use crate::forms;

/// Every source's `max_body`. It is small so that a short gzipped input can go past it.
pub const MAX_BODY: usize = 16 << 10;

macro_rules! vectors {
    ($($provider:literal),*) => {
        [$(($provider, include_str!(concat!("../../../libs/providers/tests/vectors/", $provider, ".json")))),*]
    };
}

const VECTORS: [(&str, &str); 10] = vectors!(
    "github",
    "hubspot",
    "paddle",
    "semitexa",
    "shopify",
    "slack",
    "standard-webhooks",
    "stripe",
    "twilio",
    "twilio-callbacks"
);

/// The providers that have no vectors. hooklatch signs their requests itself.
const OTHERS: [(&str, &str); 3] = [
    ("app", ""),
    (
        "hmac",
        "signature = { header = 'x-sig', prefix = 'v1=', timestamp_prefix = 't=', signed = '{timestamp}.{body}' }\n\
         identity = { batch = 'body.events', event_id = 'body.id', occurred_at = 'body.at', version = 'body.n' }",
    ),
    (
        "hmac",
        "identity.hash_body = true\nsignature = { header = 'x-sig', algorithm = 'sha512', encoding = 'base64url', \
         timestamp_header = 'x-time', timestamp_format = 'rfc3339', signed = '{timestamp}|{body}' }",
    ),
];

#[derive(Deserialize)]
struct Vector {
    secret: String,
    url: String,
    now: i64,
    headers: BTreeMap<String, String>,
    body_base64: String,
    valid: bool,
}

pub struct Sender {
    pub verifier: Verifier,
    pub request: Request,
    pub now: Timestamp,
}

pub static SENDERS: LazyLock<Vec<Sender>> = LazyLock::new(|| {
    let mut senders = Vec::new();
    for (provider, vectors) in VECTORS {
        for vector in serde_json::from_str::<Vec<Vector>>(vectors).unwrap().into_iter().filter(|vector| vector.valid) {
            let (url, query) = vector.url.split_once('?').unzip();
            let headers = vector.headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            let body = BASE64_STANDARD.decode(&vector.body_base64).unwrap().into();
            senders.push(Sender {
                verifier: source(provider, &vector.secret, &format!("public_url = '{}'", url.unwrap_or(&vector.url))),
                request: Request { headers: headers.collect(), query: query.map(str::to_owned), body },
                now: Timestamp::from_second(vector.now).unwrap(),
            });
        }
    }
    for (provider, settings) in OTHERS {
        let (verifier, now) = (source(provider, "example-secret", settings), senders[0].now);
        let mut sender = Sender { verifier, request: Request::default(), now };
        sender.request = sender.sign(br#"{"type": "a", "events": [{"id": 1, "at": 1790000000, "n": 2}, 7]}"#).unwrap();
        senders.push(sender);
    }
    assert!(senders.len() <= 256, "one byte of an input picks the sender");
    assert_eq!(BTreeSet::from_iter(senders.iter().map(Sender::provider)), providers::names().collect());
    senders
});

fn source(provider: &str, secret: &str, settings: &str) -> Verifier {
    let text = format!(
        "environment = 'fuzz'\n[sources.s]\nprovider = '{provider}'\nsecrets = ['{secret}']\n\
         max_body = '{MAX_BODY} B'\n{settings}"
    );
    let document = Document::parse(Path::new("fuzz"), &text).unwrap();
    let sources = document.finish(Some(Sources::read(&document.root()))).unwrap();
    Verifier::new(sources.get("s").unwrap().clone()).unwrap()
}

impl Sender {
    /// The sender that an input's first byte picks, and the rest of the input.
    pub fn pick(input: &[u8]) -> Option<(&'static Self, &[u8])> {
        let (first, rest) = input.split_first()?;
        Some((&SENDERS[usize::from(*first) % SENDERS.len()], rest))
    }

    pub fn provider(&self) -> &str {
        &self.verifier.source.scope.provider
    }

    /// Gives nothing if the source has only a public key.
    pub fn sign(&self, body: &[u8]) -> Option<Request> {
        let mut headers = HeaderMap::clone(&self.request.headers);
        // It would name another algorithm than the one that hooklatch signs with.
        headers.remove("x-twilio-webhooks-signature-settings");
        self.verifier.sign(Draft::new(body.to_vec().into(), headers, self.now, String::new()))
    }

    /// What the provider's signature protects. Two requests that differ in this must not share a signature.
    ///
    /// HubSpot and Twilio join what they sign without separators, so their schemes allow a byte to move across a join.
    pub fn protected(&self, request: &Request) -> Vec<u8> {
        let header = |name: &str| str::from_utf8(request.headers.get(name)?.as_bytes()).ok().map(str::trim);
        let header = |name| header(name).filter(|value| !value.is_empty());
        let (query, body) = (request.query.as_deref().unwrap_or_default().as_bytes(), &request.body[..]);
        match self.provider() {
            "app" => {
                header("authorization").and_then(|value| value.split_once(' ')).unwrap_or_default().1.trim().into()
            }
            "hubspot" => {
                let time = header("x-hubspot-request-timestamp").unwrap_or_default();
                forms::decode(&[query, body, time.as_bytes()].concat())
            }
            "standard-webhooks" => {
                [header("webhook-id").or(header("svix-id")).unwrap_or_default().as_bytes(), b"\n", body].concat()
            }
            "twilio" => [query, b"\n", body].concat(),
            "twilio-callbacks" => {
                let pairs = BTreeSet::from_iter(form_urlencoded::parse(body));
                [query, String::from_iter(pairs.into_iter().flat_map(|(name, value)| [name, value])).as_bytes()]
                    .concat()
            }
            _ => body.to_vec(),
        }
    }
}

/// The request as a sender makes it who signs first and then compresses.
pub fn gzipped(request: &Request) -> Request {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&request.body).unwrap();
    let mut request = Request { body: encoder.finish().unwrap().into(), ..request.clone() };
    request.headers.insert("content-encoding", "gzip".parse().unwrap());
    request
}
