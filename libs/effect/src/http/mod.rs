//! For effects that call an HTTP API.

mod headers;
mod oauth;

use std::time::Duration;

use jiff::Timestamp;
use machine::Outcome;
pub use providers::{Headers, parse_url};
use reqwest::redirect::Policy;
pub use reqwest::{self, Client, RequestBuilder, StatusCode, Url};
use serde_json::Value;
use telemetry::trace::Traced;

pub use self::{
    headers::EventHeaders,
    oauth::{OAuth, OAuthSettings},
};
use crate::{
    Section,
    config::{Fault, Secret},
};

const MAX_ANSWER: usize = 4 << 20;

/// A client that follows no redirects. An unrepeatable effect should not reuse connections: a request on one that
/// the server has just closed would be unknown.
pub fn client(reuses_connections: bool) -> anyhow::Result<Client> {
    let builder = Client::builder()
        .redirect(Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(Duration::from_secs(10));
    let builder = builder.user_agent(concat!("hooklatch/", env!("CARGO_PKG_VERSION")));
    Ok(builder.pool_max_idle_per_host(if reuses_connections { usize::MAX } else { 0 }).build()?)
}

/// A destination's base URL: the key `base_url` of `section`, or its usual one.
pub struct BaseUrl(Option<Secret<Url>>, &'static str);

impl BaseUrl {
    pub fn read(section: &Section, usual: &'static str) -> Self {
        Self(section.secret("base_url", parse_url), usual)
    }

    /// Without a slash at its end.
    pub fn resolve(&self) -> Result<String, Fault> {
        let url = self.0.as_ref().map(Secret::resolve).transpose()?;
        Ok(url.as_ref().map_or(self.1, Url::as_str).trim_end_matches('/').to_owned())
    }
}

pub struct Answer {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    /// As much as came, up to a limit. The status alone says whether the request succeeded.
    pub body: Vec<u8>,
}

/// Without an answer, the error is a pause if no connection was made, and otherwise unknown.
pub async fn send(request: RequestBuilder) -> Result<Answer, Outcome> {
    let traceparent = tracing::Span::current().traceparent();
    let request = if traceparent.is_empty() { request } else { request.header("traceparent", traceparent) };
    let mut response = request.send().await.map_err(|error| {
        // A URL can hold a secret, or something from an event.
        let (is_connect, is_builder) = (error.is_connect(), error.is_builder());
        match telemetry::chain(&error.without_url()) {
            cause if is_connect => Outcome::pause(format_args!("no connection: {cause}")),
            cause if is_builder => Outcome::Rejected(cause),
            cause => Outcome::Unknown(format!("no answer: {cause}")),
        }
    })?;
    let retry_after = provider_api::retry_after(response.headers(), Timestamp::now());
    let mut body = Vec::new();
    while body.len() < MAX_ANSWER
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend(chunk);
    }
    Ok(Answer { status: response.status(), retry_after, body })
}

impl Answer {
    /// Null if the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The status and the start of the body, for an action's reason.
    pub fn describe(&self) -> String {
        format!("{} {}", self.status, String::from_utf8_lossy(&self.body[..self.body.len().min(500)]))
            .trim_end()
            .to_owned()
    }

    /// A pause that names only the status, since its reason is logged.
    pub fn pause(&self) -> Outcome {
        Outcome::Pause { reason: format!("the destination answers {}", self.status), after: self.retry_after }
    }

    pub fn retry(&self) -> Outcome {
        Outcome::Retry { reason: self.describe(), after: self.retry_after }
    }

    /// What the status means where a destination says nothing else. `docs/effects.md` has this as a table.
    pub fn outcome(&self) -> Outcome {
        match self.status.as_u16() {
            200..300 => Outcome::done(),
            // Servers also answer so after they have handled a POST.
            302 | 303 => Outcome::Inconclusive(self.describe()),
            300..400 | 401 | 407 | 410 | 429 => self.pause(),
            // A 403 or 404 may be about this action or about all. If all, the runtime pauses.
            403 | 404 | 405 | 408 | 423 | 425 | 501 | 503 => self.retry(),
            400..=499 => Outcome::Rejected(self.describe()),
            500 => Outcome::Inconclusive(self.describe()),
            // A gateway gives these while the server behind it may still be at work.
            _ => Outcome::Unknown(self.describe()),
        }
    }
}
