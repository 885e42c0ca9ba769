use std::sync::Arc;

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
    #[error("the signature is right, but was made {} s {}", .0.as_secs().abs(), if .0.is_negative() { "in the future" } else { "ago" })]
    Stale(SignedDuration),
}

impl Refusal {
    /// The same word in logs, metrics and `hooklatch verify`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Missing(_) => "signature_missing",
            Self::Malformed(_) => "signature_malformed",
            Self::Mismatch => "signature_mismatch",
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
    pub(crate) request: Request,
    pub secret_index: usize,
}

impl Verifier {
    pub fn new(source: Arc<Source>) -> Result<Self, Fault> {
        let credentials = source.secrets.iter().map(|secret| secret.resolve()).collect::<Result<_, _>>()?;
        Ok(Self { source, credentials })
    }

    pub fn verify(&self, request: &Request, now: Timestamp) -> Result<Verified<'_>, Refusal> {
        let signature = self.source.provider.signature(request, &self.source.public_url)?;
        if signature.offered.is_empty() {
            return Err(Refusal::Malformed("it holds no signature of the expected scheme and encoding"));
        }
        let secret_index = self.credentials.iter().position(|credential| signature.is_from(credential));
        let secret_index = secret_index.ok_or(Refusal::Mismatch)?;

        // After the signature, so that "stale" always means a real request: a replay, or a wrong clock.
        let age = signature.signed_at.map(|signed_at| now.duration_since(signed_at)).unwrap_or_default();
        if age.as_secs().unsigned_abs() > self.source.tolerance.as_secs() {
            return Err(Refusal::Stale(age));
        }
        Ok(Verified { verifier: self, request: request.clone(), secret_index })
    }
}
