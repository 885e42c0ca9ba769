//! What each provider can list. A feed has lanes, such as accounts, and each lane has pages.

mod github;
mod hubspot;
mod paddle;
mod poll;
mod shopify;
mod stripe;

use envelope::{Envelope, Origin, Reach};
use jiff::Timestamp;
use json::{Json, Kind};
use providers::{Feed, Request};
use reqwest::Url;
use serde_json::Value;

use crate::{Api, Failure};

pub struct Place<'a> {
    pub lane: &'a str,
    pub cursor: Option<&'a str>,
    pub since: Timestamp,
    pub until: Timestamp,
    /// Current subscriptions rather than events. The text makes their event IDs differ from another fetch's.
    pub objects: Option<&'a str>,
}

pub struct Page {
    pub items: Vec<Item>,
    /// The next page's cursor, if there is one.
    pub next: Option<String>,
}

#[derive(Default)]
pub struct Item {
    pub envelope: Envelope,
    /// The provider has to be asked for this one here. Its envelope then has only an ID and a type.
    pub redelivery: Option<Url>,
    /// A subscription's `status`, `prices` and `period_end`.
    pub state: Option<Value>,
}

impl Api {
    pub fn lanes(&self) -> Vec<String> {
        let accounts = self.keys.keys().filter(|account| self.source.expects(account));
        match &self.settings().feed {
            Feed::Stripe => accounts.cloned().collect(),
            Feed::Shopify { objects, .. } => {
                accounts.flat_map(|shop| objects.iter().map(move |(kind, _)| format!("{shop} {kind}"))).collect()
            }
            _ => vec![String::new()],
        }
    }

    /// Whether the feed is a log, which a schedule reads on from its last cursor rather than by time.
    pub fn is_log(&self) -> bool {
        matches!(self.settings().feed, Feed::HubSpot { .. })
    }

    pub async fn page(&self, place: &Place<'_>) -> Result<Page, Failure> {
        match &self.settings().feed {
            Feed::Stripe => stripe::page(self, place).await,
            Feed::Paddle => paddle::page(self, place).await,
            Feed::GitHub { hook } => github::page(self, hook, place).await,
            Feed::Shopify { version, objects } => shopify::page(self, version, objects, place).await,
            Feed::HubSpot { client_id } => hubspot::page(self, client_id, place).await,
            Feed::Poll { next, cursor_parameter, .. } => {
                poll::page(self, next.as_ref(), cursor_parameter.as_deref(), place).await
            }
        }
    }

    pub async fn redeliver(&self, url: Url) -> Result<(), Failure> {
        self.send(self.client.post(url).bearer_auth(self.key("")?)).await.map(drop)
    }

    /// One event, in the shape in which the provider would push it.
    fn item(
        &self,
        body: String,
        headers: &[(&'static str, &str)],
        account: &str,
        reach: Reach,
    ) -> Result<Item, Failure> {
        let headers =
            headers.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?))).collect();
        let envelope = self
            .source
            .adopt(&Request { headers, query: None, body: body.into() }, account, Origin::Fetched)?
            .remove(0);
        Ok(Item { envelope: Envelope { reach: reach as i32, ..envelope }, ..Item::default() })
    }
}

/// An answer without its list must not pass for an empty one.
fn list(value: Json) -> Result<Vec<Json>, Failure> {
    let mut elements = Vec::new();
    value.for_each_element(|element| elements.push(element));
    if value.kind() == Kind::Array { Ok(elements) } else { Err("the answer lacks its list".into()) }
}

fn time(value: Json) -> Option<Timestamp> {
    rules::parse_time(&value.as_id()?)
}

/// Credentials go with the request for the next page, so that must be where the first one was.
fn same_origin(first: &Url, next: &str) -> Result<Url, Failure> {
    first
        .join(next)
        .ok()
        .filter(|next| next.origin() == first.origin())
        .ok_or_else(|| "the next page is not on the API's host".into())
}
