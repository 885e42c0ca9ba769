//! OAuth 2's client credentials grant.

use std::time::Duration;

use config::{Fault, Hidden, Secret, Section};
use machine::Outcome;
use tokio::{sync::Mutex, time::Instant};

use super::{Answer, Client, RequestBuilder, Url, parse_url, send};

/// A table such as `[effects.NAME.oauth]`.
pub struct OAuthSettings {
    token_url: Secret<Url>,
    client_id: Secret,
    client_secret: Secret,
    credentials_in_body: bool,
    /// `scope`, and whatever else the provider wants, such as `audience`.
    parameters: Vec<(String, String)>,
}

pub struct OAuth {
    token_url: Url,
    basic: Option<(Hidden, Hidden)>,
    form: Vec<(String, String)>,
    /// The token, and when it is renewed. It is held while one is asked for, so that only one call asks.
    token: Mutex<Option<(String, Instant)>>,
}

impl OAuthSettings {
    pub fn read(section: &Section) -> Option<Self> {
        let token_url = section.required_secret("token_url", parse_url);
        let [client_id, client_secret] =
            ["client_id", "client_secret"].map(|key| section.required_secret(key, Hidden::parse));
        let table = section.section("parameters");
        let others = table.keys().filter_map(|name| Some((name.to_owned(), table.optional(name)?)));
        Some(Self {
            parameters: others.chain(section.optional("scope").map(|scope| ("scope".into(), scope))).collect(),
            credentials_in_body: section.optional("credentials_in_body").unwrap_or(false),
            token_url: token_url?,
            client_id: client_id?,
            client_secret: client_secret?,
        })
    }

    pub fn resolve(&self) -> Result<OAuth, Fault> {
        let (id, secret) = (self.client_id.resolve()?, self.client_secret.resolve()?);
        let credentials = [("client_id", id.expose()), ("client_secret", secret.expose())];
        let own = [("grant_type", "client_credentials")].into_iter();
        let own = own.chain(credentials.into_iter().filter(|_| self.credentials_in_body));
        Ok(OAuth {
            form: own.map(|(name, value)| (name.into(), value.into())).chain(self.parameters.clone()).collect(),
            basic: (!self.credentials_in_body).then_some((id, secret)),
            token_url: self.token_url.resolve()?,
            token: Mutex::default(),
        })
    }
}

impl OAuth {
    /// Like [`send`], with a token. A 401 says that nothing was done, so the request then goes once more with a new token.
    pub async fn send(&self, client: &Client, request: impl Fn() -> RequestBuilder) -> Result<Answer, Outcome> {
        let token = self.token(client, None).await?;
        let answer = send(request().bearer_auth(&token)).await?;
        if answer.status != 401 {
            return Ok(answer);
        }
        send(request().bearer_auth(self.token(client, Some(&token)).await?)).await
    }

    /// Without a token nothing has been sent, so every failure is a pause.
    async fn token(&self, client: &Client, refused: Option<&str>) -> Result<String, Outcome> {
        let mut current = self.token.lock().await;
        if let Some((token, _)) =
            current.as_ref().filter(|(token, at)| Instant::now() < *at && Some(&**token) != refused)
        {
            return Ok(token.clone());
        }
        let (asked_at, mut request) = (Instant::now(), client.post(self.token_url.clone()).form(&self.form));
        if let Some((id, secret)) = &self.basic {
            // RFC 6749 has both form-encoded before they are joined.
            let [id, secret] = [id, secret]
                .map(|part| String::from_iter(url::form_urlencoded::byte_serialize(part.expose().as_bytes())));
            request = request.basic_auth(id, Some(secret));
        }
        let failure = |cause: &str, after| Outcome::Pause { reason: format!("no OAuth token: {cause}"), after };
        let answer = send(request.timeout(Duration::from_secs(10))).await;
        let answer = answer.map_err(|outcome| failure(outcome.detail().unwrap_or_default(), None))?;
        let json = answer.json();
        let token = json["access_token"].as_str().filter(|_| answer.status.is_success());
        let token = token
            .ok_or_else(|| failure(&format!("`oauth.token_url` answers {}", answer.status), answer.retry_after))?;
        // Some providers give the seconds as text.
        let lifetime = json["expires_in"].as_u64().or_else(|| json["expires_in"].as_str()?.parse().ok());
        let renew_at = asked_at + Duration::from_secs(lifetime.unwrap_or(3600).min(86_400)).mul_f64(0.8);
        Ok(current.insert((token.to_owned(), renew_at)).0.clone())
    }
}
