use std::{borrow::Cow, io::Read, sync::Arc};

use bytes::Bytes;

use config::Fault;
use jiff::{SignedDuration, Timestamp};

use crate::{Request, Source, signature::Credential};

/// Why a request is not taken as the provider's. No text in it comes from the request or from a secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the {0} header is missing")]
    Missing(String),
    #[error("the signature is malformed: {0}")]
    Malformed(&'static str),
    #[error("the signature matches no secret: the secret is wrong, or the body was altered on its way")]
    Mismatch,
    #[error("the body does not have the hash that the URL gives, so it was altered on its way")]
    Altered,
    #[error("the body inflates to more than {0} bytes")]
    TooLarge(usize),
    #[error("there is no room to inflate the body")]
    NoRoom,
    #[error("the signature is right, but was made {} s {}", .0.as_secs().abs(), if .0.is_negative() { "in the future" } else { "ago" })]
    Stale(SignedDuration),
}

impl Refusal {
    /// The same word in logs, metrics and `hooklatch verify`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Missing(_) => "signature_missing",
            Self::Malformed(_) => "signature_malformed",
            Self::Mismatch | Self::Altered => "signature_mismatch",
            Self::TooLarge(_) => "too_large",
            Self::NoRoom => "overloaded",
            Self::Stale(_) => "signature_stale",
        }
    }
}

/// A source with its secrets.
pub struct Verifier {
    pub source: Arc<Source>,
    pub(crate) credentials: Vec<Credential>,
}

/// A request that the provider signed.
pub struct Verified<'a> {
    pub(crate) verifier: &'a Verifier,
    pub(crate) request: Cow<'a, Request>,
    pub secret_index: usize,
}

impl Verifier {
    pub fn new(source: Arc<Source>) -> Result<Self, Fault> {
        let credentials = source.secrets.iter().map(|secret| secret.resolve()).collect::<Result<_, _>>()?;
        Ok(Self { source, credentials })
    }

    pub fn verify<'a>(&'a self, request: &'a Request, now: Timestamp) -> Result<Verified<'a>, Refusal> {
        self.verify_within(request, now, |_| true)
    }

    /// `reserve` is asked for the bytes that a gzipped body inflates to, piece by piece.
    pub fn verify_within<'a>(
        &'a self,
        request: &'a Request,
        now: Timestamp,
        reserve: impl FnMut(usize) -> bool,
    ) -> Result<Verified<'a>, Refusal> {
        let verified = |request, secret_index| Verified { verifier: self, request, secret_index };
        let on_the_wire = self.check(request, now).map(|secret_index| verified(Cow::Borrowed(request), secret_index));
        // Some senders sign what they send, and others sign before they compress.
        if !request.is_gzipped() || !matches!(on_the_wire, Ok(_) | Err(Refusal::Mismatch | Refusal::Altered)) {
            return on_the_wire;
        }
        let Some(body) = inflate(&request.body, self.source.max_body, reserve)? else { return on_the_wire };
        let inflated = Request { body, ..request.clone() };
        let secret_index = on_the_wire.map(|verified| verified.secret_index).or_else(|_| self.check(&inflated, now))?;
        Ok(verified(Cow::Owned(inflated), secret_index))
    }

    /// Gives which secret signed it.
    fn check(&self, request: &Request, now: Timestamp) -> Result<usize, Refusal> {
        let signature = self.source.provider.signature(request, &signed_url(&self.source.public_url, request))?;
        if signature.offered.is_empty() && signature.ed25519.is_empty() {
            return Err(Refusal::Malformed("it holds no signature of the expected scheme and encoding"));
        }
        let secret_index = self.credentials.iter().position(|credential| signature.is_from(credential));
        let secret_index = secret_index.ok_or(Refusal::Mismatch)?;

        // After the signature, so that "stale" always means a real request: a replay, or a wrong clock.
        let age = signature.signed_at.map(|signed_at| now.duration_since(signed_at)).unwrap_or_default();
        if age.as_secs().unsigned_abs() > self.source.tolerance.as_secs() {
            return Err(Refusal::Stale(age));
        }
        Ok(secret_index)
    }
}

/// The configured URL with the request's query. Scheme, host and path never come from the request, where a proxy
/// or a stranger could set them.
pub(crate) fn signed_url(public_url: &str, request: &Request) -> String {
    match &request.query {
        Some(query) => format!("{}?{query}", public_url.split('?').next().unwrap_or_default()),
        None => public_url.to_owned(),
    }
}

/// Gives nothing if the bytes are not gzip after all.
fn inflate(gzipped: &[u8], limit: usize, mut reserve: impl FnMut(usize) -> bool) -> Result<Option<Bytes>, Refusal> {
    let (mut decoder, mut body) = (flate2::bufread::MultiGzDecoder::new(gzipped), Vec::new());
    loop {
        match decoder.by_ref().take(64 << 10).read_to_end(&mut body) {
            Err(_) => return Ok(None),
            Ok(0) => return Ok(Some(body.into())),
            Ok(_) if body.len() > limit => return Err(Refusal::TooLarge(limit)),
            Ok(piece) if !reserve(piece) => return Err(Refusal::NoRoom),
            Ok(_) => {}
        }
    }
}
