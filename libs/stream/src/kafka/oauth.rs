//! Signing in with `OAUTHBEARER`, by a token from OAuth's client credentials grant or one for [Amazon MSK](msk).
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

use super::msk;
use crate::Error;

/// Where tokens come from.
#[derive(Clone)]
pub(crate) enum Settings {
    Oidc(OidcSettings),
    MskIam(msk::Settings),
}

impl Settings {
    pub fn read(stream: &Section) -> Option<Self> {
        let table = |key| stream.has(key).then(|| stream.section(key));
        if stream.has("oauth") && stream.has("msk_iam") {
            stream.fault("msk_iam", "`oauth` is another way to sign in", "remove one of the two");
        }
        let oidc = table("oauth").and_then(|section| OidcSettings::read(&section)).map(Self::Oidc);
        table("msk_iam").and_then(|section| msk::Settings::read(&section)).map(Self::MskIam).or(oidc)
    }
}

/// The table `[stream.oauth]`.
#[derive(Clone)]
pub(crate) struct OidcSettings {
    token_url: Secret<Url>,
    client_id: Secret,
    client_secret: Secret,
    scope: Option<String>,
    /// Names and values in turn.
    extensions: Vec<String>,
}

impl OidcSettings {
    fn read(section: &Section) -> Option<Self> {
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
    source: Source,
    extensions: Vec<CString>,
    current: Mutex<Option<Arc<Token>>>,
}

enum Source {
    Oidc(Provider),
    MskIam(msk::Signer),
}

struct Provider {
    url: Url,
    client_id: Hidden,
    client_secret: Hidden,
    scope: Option<String>,
}

pub(super) struct Token {
    text: CString,
    renew_at: Timestamp,
    expires_at: Timestamp,
}

impl Token {
    pub fn new(text: &str, made_at: Timestamp, lasts: Duration) -> Result<Self, Error> {
        let text = CString::new(text).map_err(|_| Error::Unavailable("the OAuth token has a NUL in it".into()))?;
        Ok(Self { text, renew_at: made_at + lasts / 2, expires_at: made_at + lasts })
    }
}

impl Tokens {
    pub fn new(settings: &Settings) -> Result<Self, Fault> {
        let (source, extensions) = match settings {
            Settings::Oidc(settings) => (Source::Oidc(Provider::new(settings)?), &settings.extensions[..]),
            Settings::MskIam(settings) => (Source::MskIam(msk::Signer::new(settings)?), &[][..]),
        };
        let extensions = extensions.iter().map(|text| CString::new(&**text).unwrap_or_default()).collect();
        Ok(Self { source, extensions, current: Mutex::default() })
    }

    /// What to look at when the broker refuses a token.
    pub fn advice(&self) -> &'static str {
        match self.source {
            Source::Oidc(_) => "it does not accept the token from `stream.oauth`",
            Source::MskIam(_) => {
                "check the AWS key, `stream.msk_iam.region`, and that IAM allows `kafka-cluster:Connect`"
            }
        }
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
        match &self.source {
            Source::Oidc(provider) => provider.token().await,
            Source::MskIam(signer) => signer.token().await,
        }
    }
}

impl Provider {
    fn new(settings: &OidcSettings) -> Result<Self, Fault> {
        Ok(Self {
            url: settings.token_url.resolve()?,
            client_id: settings.client_id.resolve()?,
            client_secret: settings.client_secret.resolve()?,
            scope: settings.scope.clone(),
        })
    }

    async fn token(&self) -> Result<Token, Error> {
        let form = Vec::from_iter(
            [("grant_type", "client_credentials")]
                .into_iter()
                .chain(self.scope.as_deref().map(|scope| ("scope", scope))),
        );
        let (asked_at, ask) = (Timestamp::now(), async {
            let client = http_client().build()?;
            let request =
                client.post(self.url.clone()).basic_auth(self.client_id.expose(), Some(self.client_secret.expose()));
            request.form(&form).send().await?.error_for_status()?.json::<Value>().await
        });
        let answer = ask.await.map_err(|error| match error.status().map(|status| status.as_u16()) {
            Some(400 | 401) => Error::Unfit("the OAuth provider refused the credentials: see `stream.oauth`".into()),
            _ => no_token(error),
        })?;
        let text = answer["access_token"].as_str();
        let text =
            text.ok_or_else(|| Error::Unavailable("the OAuth provider's answer has no `access_token`".into()))?;
        Token::new(text, asked_at, Duration::from_secs(answer["expires_in"].as_u64().unwrap_or(300).min(86_400)))
    }
}

/// A redirect would take the secret elsewhere. The timeout is inside ingress's deadline, as a publish may be waiting.
pub(super) fn http_client() -> reqwest::ClientBuilder {
    reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(Duration::from_secs(2))
}

pub(super) fn no_token(error: reqwest::Error) -> Error {
    Error::Unavailable(format!("no token for Kafka: {}", telemetry::chain(&error.without_url())))
}
