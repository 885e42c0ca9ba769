//! Every answer but 200. The sender learns only the status; the log and a metric have the reason.

use std::num::NonZeroU32;

use axum::{
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use governor::{DefaultKeyedRateLimiter, Quota};
use providers::Refusal;

pub(crate) enum Rejection {
    UnknownSource,
    Method,
    TooLarge { limit: usize },
    Incomplete,
    Signature(Refusal),
    Overloaded,
    Stream(stream::Error),
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::TooLarge(limit) => Self::TooLarge { limit },
            Refusal::NoRoom => Self::Overloaded,
            refusal => Self::Signature(refusal),
        }
    }
}

impl Rejection {
    /// Whatever may pass is a 503: some senders never retry a 4xx, 429 included.
    fn status_and_code(&self) -> (StatusCode, &'static str) {
        match self {
            Self::UnknownSource => (StatusCode::NOT_FOUND, "unknown_source"),
            Self::Method => (StatusCode::METHOD_NOT_ALLOWED, "wrong_method"),
            Self::TooLarge { .. } => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::Stream(stream::Error::TooLarge { .. }) => (StatusCode::PAYLOAD_TOO_LARGE, "too_large_for_broker"),
            Self::Incomplete => (StatusCode::REQUEST_TIMEOUT, "incomplete_body"),
            Self::Signature(refusal) => (StatusCode::UNAUTHORIZED, refusal.code()),
            Self::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            Self::Stream(_) => (StatusCode::SERVICE_UNAVAILABLE, "stream_unavailable"),
        }
    }

    fn explain(&self) -> String {
        match self {
            Self::UnknownSource => "no source has that name; the path is /hooks/NAME".into(),
            Self::Method => "the method is not POST".into(),
            Self::TooLarge { limit } => format!("the body exceeds {limit} bytes"),
            Self::Incomplete => "the body broke off or came too slowly".into(),
            Self::Signature(refusal) => refusal.to_string(),
            Self::Overloaded => "the requests in flight fill ingress.max_in_flight".into(),
            Self::Stream(error) => error.to_string(),
        }
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        match self.status_and_code().0 {
            status @ StatusCode::SERVICE_UNAVAILABLE => (status, [(header::RETRY_AFTER, "5")]).into_response(),
            status @ StatusCode::METHOD_NOT_ALLOWED => (status, [(header::ALLOW, "POST")]).into_response(),
            status => status.into_response(),
        }
    }
}

/// Counts every rejection, and logs a few of each kind: anyone on the internet can cause them.
pub(crate) struct Reporter(DefaultKeyedRateLimiter<(String, &'static str)>);

impl Reporter {
    pub fn new() -> Self {
        let quota = Quota::per_minute(NonZeroU32::new(6).expect("not zero"));
        Self(DefaultKeyedRateLimiter::keyed(quota))
    }

    /// `source` is a configured name or empty, never the request's own text.
    pub fn report(&self, source: &str, rejection: &Rejection) {
        let (status, reason) = rejection.status_and_code();
        metrics::counter!("hooklatch_requests_refused_total", "source" => source.to_owned(), "reason" => reason)
            .increment(1);
        if self.0.check_key(&(source.to_owned(), reason)).is_ok() {
            tracing::warn!(source, reason, status = status.as_u16(), "request refused: {}", rejection.explain());
        }
    }
}
