//! Reads from providers' APIs: one object for a rule or to settle a tie, or a feed a page at a time.

mod feeds;
mod fetch;
mod refresh;
mod waits;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use config::{Fault, Hidden};
use jiff::Timestamp;
use json::Json;
use providers::{Feed, Source};
use reqwest::{Client, RequestBuilder, StatusCode, Url, header::HeaderMap, redirect::Policy};

pub use crate::{
    feeds::{Item, Page, Place},
    waits::retry_after,
};

/// Shorter than the time for which the reader has an action to itself.
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_ANSWER: usize = 64 << 20;

pub struct Api {
    pub source: Arc<Source>,
    url: Option<Url>,
    keys: BTreeMap<String, Hidden>,
    headers: HeaderMap,
    /// An OAuth token, and until when it is good.
    token: Mutex<Option<(String, Timestamp)>>,
    client: Client,
}

/// The reason is logged, so it holds nothing from an answer.
#[derive(Debug)]
pub struct Failure {
    pub reason: String,
    /// How long the provider asks to be left alone.
    pub wait: Option<Duration>,
    status: Option<StatusCode>,
}

impl<T: Into<String>> From<T> for Failure {
    fn from(reason: T) -> Self {
        Self { reason: reason.into(), wait: None, status: None }
    }
}

struct Answer {
    headers: HeaderMap,
    body: Bytes,
}

impl Answer {
    fn json(&self) -> Result<Json<'_>, Failure> {
        Json::parse(&self.body).map_err(|_| "the answer is not JSON".into())
    }

    fn next_link(&self) -> Option<String> {
        parse_link_header::parse_with_rel(self.headers.get("link")?.to_str().ok()?)
            .ok()?
            .remove("next")
            .map(|link| link.raw_uri)
    }
}

impl Api {
    /// Nothing if the source has no `api`.
    pub fn of(source: &Arc<Source>) -> Result<Option<Self>, Fault> {
        let Some(api) = &source.api else { return Ok(None) };
        let client = Client::builder().timeout(TIMEOUT).redirect(Policy::none()).user_agent("hooklatch");
        Ok(Some(Self {
            source: source.clone(),
            url: api.url.as_ref().map(|url| url.resolve()).transpose()?,
            keys: api
                .keys
                .iter()
                .map(|(account, key)| Ok((account.clone(), key.resolve()?)))
                .collect::<Result<_, Fault>>()?,
            headers: if let Feed::Poll { headers, .. } = &api.feed { headers.resolve()? } else { HeaderMap::new() },
            token: Mutex::default(),
            client: client.build().expect("valid settings"),
        }))
    }

    pub fn settings(&self) -> &providers::Api {
        self.source.api.as_ref().expect("`of` has checked")
    }

    /// `account` matters to Shopify, where each shop has a host of its own.
    fn address<'a>(&self, account: &str, path: impl IntoIterator<Item = &'a str>) -> Result<Url, String> {
        let host = match self.settings().feed {
            Feed::Stripe => "api.stripe.com",
            Feed::Paddle => "api.paddle.com",
            Feed::GitHub { .. } => "api.github.com",
            Feed::HubSpot { .. } => "api.hubapi.com",
            Feed::Shopify { .. } | Feed::Poll { .. } => account,
        };
        let mut url = self.url.clone().map_or_else(|| providers::parse_url(&format!("https://{host}")), Ok)?;
        url.path_segments_mut().map_err(|()| "`api.url` cannot have a path")?.pop_if_empty().extend(path);
        Ok(url)
    }

    fn key(&self, account: &str) -> Result<&str, String> {
        Ok(self.keys.get(account).or(self.keys.get("")).ok_or("`api` has no key for the account")?.expose())
    }

    fn get(&self, account: &str, url: Url) -> Result<RequestBuilder, String> {
        let request = self.client.get(url).bearer_auth(self.key(account)?);
        Ok(match self.settings().feed {
            Feed::Stripe if !account.is_empty() => request.header("stripe-account", account),
            Feed::Paddle => request.header("paddle-version", "1"),
            _ => request,
        })
    }

    async fn send(&self, request: RequestBuilder) -> Result<Answer, Failure> {
        self.send_for(request, MAX_ANSWER).await
    }

    async fn send_for(&self, request: RequestBuilder, most: usize) -> Result<Answer, Failure> {
        let lost = |error: reqwest::Error| telemetry::chain(&error.without_url());
        let mut response = request.send().await.map_err(lost)?;
        let (status, headers, mut body) = (response.status(), response.headers().clone(), Vec::new());
        if !status.is_success() {
            let wait = waits::before_fetching(&headers, Timestamp::now())
                .or((status == StatusCode::TOO_MANY_REQUESTS).then_some(Duration::from_secs(2)));
            return Err(Failure { reason: format!("the provider answers {status}"), wait, status: Some(status) });
        }
        while let Some(chunk) = response.chunk().await.map_err(lost)? {
            body.extend(chunk);
            if body.len() > most {
                let reason = format!("the answer is larger than {} MiB", most >> 20);
                return Err(Failure { reason, wait: None, status: Some(StatusCode::PAYLOAD_TOO_LARGE) });
            }
        }
        Ok(Answer { headers, body: body.into() })
    }
}
