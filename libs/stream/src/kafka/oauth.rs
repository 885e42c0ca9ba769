//! Signing in with `OAUTHBEARER`, by a token from OAuth's client credentials grant.
//!
//! rdkafka's callback for tokens is never called for its admin client, and cannot give SASL extensions. So each client is
//! handed the current token whenever it is used.

#![allow(unsafe_code)]

use std::{ffi::CString, ptr, sync::Arc, time::Duration};

use config::{Fault, Hidden, Secret, Section};
use jiff::Timestamp;
use rdkafka::{ClientContext, bindings::rd_kafka_oauthbearer_set_token, client::Client, error::RDKafkaErrorCode};
use serde_json::Value;
use tokio::sync::Mutex;
use url::Url;

use crate::Error;

/// The table `[stream.oauth]`.
#[derive(Clone)]
pub(crate) struct Settings {
    token_url: Secret<Url>,
    client_id: Secret,
    client_secret: Secret,
    scope: Option<String>,
    /// Names and values in turn.
    extensions: Vec<String>,
}

impl Settings {
    pub fn read(stream: &Section) -> Option<Self> {
        let section = stream.has("oauth").then(|| stream.section("oauth"))?;
        let parse_url =
            |text: &str| Url::parse(text).map_err(|_| "write the URL of the provider's token endpoint".to_owned());
        let (token_url, table) = (section.required_secret("token_url", parse_url), section.section("extensions"));
        let [client_id, client_secret] =
            ["client_id", "client_secret"].map(|key| section.required_secret(key, Hidden::parse));
        let extensions =
            table.keys().filter_map(|name| Some([name.to_owned(), table.optional(name)?])).flatten().collect();
        Some(Self {
            scope: section.optional("scope"),
            extensions,
            token_url: token_url?,
            client_id: client_id?,
            client_secret: client_secret?,
        })
    }
}

pub(super) struct Tokens {
    url: Url,
    client_id: Hidden,
    client_secret: Hidden,
    scope: Option<String>,
    extensions: Vec<CString>,
    current: Mutex<Option<Arc<Token>>>,
}

struct Token {
    text: CString,
    renew_at: Timestamp,
    expires_at: Timestamp,
}

impl Tokens {
    pub fn new(settings: &Settings) -> Result<Self, Fault> {
        Ok(Self {
            url: settings.token_url.resolve()?,
            client_id: settings.client_id.resolve()?,
            client_secret: settings.client_secret.resolve()?,
            scope: settings.scope.clone(),
            extensions: settings.extensions.iter().map(|text| CString::new(&**text).unwrap_or_default()).collect(),
            current: Mutex::default(),
        })
    }

    pub async fn sign_in<C: ClientContext>(&self, client: &Client<C>) -> Result<(), Error> {
        let token = self.current().await?;
        let mut extensions = Vec::from_iter(self.extensions.iter().map(|text| text.as_ptr()));
        let (expires, count) = (token.expires_at.as_millisecond(), extensions.len());
        // SAFETY: the client and the strings outlive the call, and librdkafka copies the strings. It writes no error text to a
        // buffer of no length.
        let code = unsafe {
            let (client, text, name) = (client.native_ptr(), token.text.as_ptr(), c"hooklatch".as_ptr());
            rd_kafka_oauthbearer_set_token(
                client,
                text,
                expires,
                name,
                extensions.as_mut_ptr(),
                count,
                ptr::null_mut(),
                0,
            )
        };
        match code.into() {
            RDKafkaErrorCode::NoError => Ok(()),
            code => Err(Error::Unavailable(format!(
                "librdkafka did not take the token or `stream.oauth.extensions`: {code}"
            ))),
        }
    }

    async fn current(&self) -> Result<Arc<Token>, Error> {
        let (mut current, now) = (self.current.lock().await, Timestamp::now());
        let token = match current.clone() {
            Some(token) if now < token.renew_at => token,
            old => match (self.fetch().await, old.filter(|old| now < old.expires_at)) {
                (Ok(token), _) => Arc::new(token),
                // The provider may be down for a moment, and the old token still works.
                (Err(_), Some(old)) => Arc::new(Token {
                    text: old.text.clone(),
                    renew_at: old.expires_at.min(now + Duration::from_secs(10)),
                    ..*old
                }),
                (Err(error), None) => return Err(error),
            },
        };
        Ok(current.insert(token).clone())
    }

    async fn fetch(&self) -> Result<Token, Error> {
        let form = Vec::from_iter(
            [("grant_type", "client_credentials")]
                .into_iter()
                .chain(self.scope.as_deref().map(|scope| ("scope", scope))),
        );
        let (asked_at, ask) = (Timestamp::now(), async {
            let client = reqwest::Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .timeout(Duration::from_secs(2))
                .build()?;
            let request =
                client.post(self.url.clone()).basic_auth(self.client_id.expose(), Some(self.client_secret.expose()));
            request.form(&form).send().await?.error_for_status()?.json::<Value>().await
        });
        let answer = ask.await.map_err(|error| match error.status().map(|status| status.as_u16()) {
            Some(400 | 401) => Error::Unfit("the OAuth provider refused the credentials: see `stream.oauth`".into()),
            _ => Error::Unavailable(format!("no OAuth token: {}", telemetry::chain(&error.without_url()))),
        })?;
        let text = answer["access_token"].as_str().and_then(|text| CString::new(text).ok());
        let text =
            text.ok_or_else(|| Error::Unavailable("the OAuth provider's answer has no `access_token`".into()))?;
        let lasts = Duration::from_secs(answer["expires_in"].as_u64().unwrap_or(300).min(86_400));
        Ok(Token { text, renew_at: asked_at + lasts / 2, expires_at: asked_at + lasts })
    }
}
