//! How to reach a provider's API: a source's keys `api.*`.

use std::{collections::BTreeMap, time::Duration};

use config::{Hidden, Rate, Secret, Section};
use rules::Expression;

use crate::{Headers, parse_url};

pub struct Api {
    pub feed: Feed,
    pub url: Option<Secret<url::Url>>,
    /// By account. The empty name is the source's own.
    pub keys: BTreeMap<String, Secret>,
    /// How often to fetch unasked.
    pub every: Option<Duration>,
    /// The time between two pages, or two fetches of a rule.
    pub pace: Duration,
}

/// What can be fetched, with the settings that only this provider has.
pub enum Feed {
    Stripe,
    Paddle,
    GitHub {
        hook: String,
    },
    /// Each kind of object, with its fields in GraphQL.
    Shopify {
        version: String,
        objects: Vec<(String, String)>,
    },
    HubSpot {
        client_id: String,
    },
    Poll {
        headers: Headers,
        next: Option<Expression>,
        cursor_parameter: Option<String>,
    },
}

impl Api {
    pub(crate) fn read(source: &Section, provider: &str) -> Option<Self> {
        let has_api = ["stripe", "paddle", "github", "shopify", "hubspot"].contains(&provider) && source.has("api");
        let api = (has_api || provider == "poll").then(|| source.section("api"))?;
        let (keys, is_poll) = (read_keys(&api, provider), provider == "poll");
        let url = if is_poll { api.required_secret("url", parse_url) } else { api.secret("url", parse_url) };
        let pace = api.optional("rate").map_or(Duration::from_millis(500), |Rate { interval }| interval);

        let every = api.optional("every").or(is_poll.then_some(Duration::from_secs(300)));
        // Stripe promises only 10,000 reads a month, which is one in 4.3 minutes.
        let least = 5 * keys.len() as u64;
        if provider == "stripe" && every.is_some_and(|every| every.as_secs() < least * 60) {
            api.fault(
                "every",
                "it could use up Stripe's monthly allowance of reads",
                format_args!("write \"{least}m\" or more"),
            );
        }
        Some(Self { feed: Feed::read(&api, provider)?, url, keys, every, pace })
    }
}

fn read_keys(api: &Section, provider: &str) -> BTreeMap<String, Secret> {
    let mut keys = BTreeMap::new();
    if matches!(provider, "stripe" | "shopify") {
        let table = api.section("keys");
        let name = |account: &str| if provider == "shopify" { account.to_lowercase() } else { account.to_owned() };
        keys.extend(table.keys().filter_map(|account| Some((name(account), table.secret(account, Hidden::parse)?))));
    }
    if provider == "shopify" {
        if keys.is_empty() {
            api.fault(
                "keys",
                "no shop has a key",
                r#"add `api.keys."example.myshopify.com" = { env = "SHOP_TOKEN" }`"#,
            );
        }
        return keys;
    }
    let accounts: Vec<String> =
        if provider == "stripe" { api.optional("accounts").unwrap_or_default() } else { Vec::new() };
    let is_needed = provider != "poll" && (keys.is_empty() || !accounts.is_empty());
    let own = if is_needed { api.required_secret("key", Hidden::parse) } else { api.secret("key", Hidden::parse) };
    for (account, key) in accounts.into_iter().chain([String::new()]).zip(own.iter().cycle()) {
        keys.entry(account).or_insert_with(|| key.clone());
    }
    keys
}

impl Feed {
    /// Whether a rule can fetch with its credentials. HubSpot's are good only for its journal.
    pub fn can_fetch(&self) -> bool {
        !matches!(self, Self::HubSpot { .. })
    }

    fn read(api: &Section, provider: &str) -> Option<Self> {
        Some(match provider {
            "stripe" => Self::Stripe,
            "paddle" => Self::Paddle,
            "github" => Self::GitHub { hook: api.required("hook", "\"repos/OWNER/NAME/hooks/ID\"")? },
            "hubspot" => Self::HubSpot { client_id: api.required("client_id", "\"the app's client ID\"")? },
            "shopify" => {
                let table = api.section("objects");
                let read = |kind: &str| Some((kind.to_owned(), table.optional(kind)?));
                let objects = Vec::from_iter(["orders", "customers", "products"].into_iter().filter_map(read));
                if objects.is_empty() {
                    api.fault("objects", "nothing is to be fetched", r#"add `api.objects.orders = "email"`"#);
                }
                Self::Shopify { version: api.required("version", "\"2026-07\"")?, objects }
            }
            _ => Self::Poll {
                headers: Headers::read(&api.section("headers")),
                next: Expression::over_request(api, "next"),
                cursor_parameter: api.optional("cursor_parameter"),
            },
        })
    }
}
