//! Reads from providers' APIs.

use std::time::Duration;

use config::{Fault, Hidden};
use envelope::{Compression, Envelope};
use json::Json;
use providers::Source;
use reqwest::{Client, Url, redirect::Policy};

/// Shorter than the time for which the reader has an action to itself.
const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Api {
    is_stripe: bool,
    url: Url,
    key: Hidden,
    client: Client,
}

impl Api {
    /// Nothing if the source has no `api.key`.
    pub fn of(source: &Source) -> Result<Option<Self>, Fault> {
        let Some(api) = &source.api else { return Ok(None) };
        let is_stripe = source.scope.provider == "stripe";
        let default =
            || (if is_stripe { "https://api.stripe.com" } else { "https://api.paddle.com" }).parse().expect("a URL");
        let url = api.url.as_ref().map(|url| url.resolve()).transpose()?.unwrap_or_else(default);
        let client = Client::builder().timeout(TIMEOUT).redirect(Policy::none()).build().expect("valid settings");
        Ok(Some(Self { is_stripe, url, key: api.key.resolve()?, client }))
    }

    /// The event with its object as the provider has it now. The error holds nothing from the object.
    pub async fn refresh(&self, event: &Envelope) -> Result<Envelope, String> {
        let payload = event.payload().map_err(|error| error.to_string())?;
        let body = Json::parse(&payload).map_err(|error| error.to_string())?;
        let old = if self.is_stripe { body.get("data").get("object") } else { body.get("data") };
        let id = old.get("id").as_id().ok_or("the event's object has no ID")?;

        let mut url = self.url.clone();
        let collection = collection(self.is_stripe, &event.event_type, old.get("object").as_id());
        url.path_segments_mut()
            .map_err(|()| "`api.url` cannot have a path")?
            .pop_if_empty()
            .extend(collection.split('/'))
            .push(&id);
        let headers = match self.is_stripe {
            // In the event's own API version, so that the rules find the same fields.
            true => vec![
                ("stripe-account", event.account.clone()),
                ("stripe-version", body.get("api_version").as_id().unwrap_or_default()),
            ],
            false => vec![("paddle-version", "1".to_owned())],
        };
        let request = self.client.get(url).bearer_auth(self.key.expose());
        let request = headers
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .fold(request, |request, (name, value)| request.header(name, value));
        let answer = async { request.send().await?.error_for_status()?.bytes().await };
        let answer = answer.await.map_err(|error| telemetry::chain(&error.without_url()))?;

        let new = Json::parse(&answer).map_err(|error| error.to_string())?;
        let new = if self.is_stripe { new } else { new.get("data") };
        if new.get("id").as_id() != Some(id) {
            return Err("the answer is not the object that was asked for".into());
        }
        let start = old.raw().as_ptr().addr() - payload.as_ptr().addr();
        let body = [&payload[..start], new.raw().as_bytes(), &payload[start + old.raw().len()..]].concat().into();
        Ok(Envelope { body, compression: Compression::None as i32, ..event.clone() })
    }
}

/// Both providers name a collection after its kind of object, which is also in the event's type.
fn collection(is_stripe: bool, event_type: &str, kind: Option<String>) -> String {
    let from_type = event_type.rsplit('.').nth(1).unwrap_or_default();
    match is_stripe {
        true => format!("v1/{}s", kind.as_deref().unwrap_or(from_type).replace('.', "/")),
        false => format!("{from_type}s"),
    }
}
