//! Resend remembers an idempotency key for 24 hours, so within that time an attempt in doubt can be made again.

use std::time::Duration;

use effect::{
    Action, Attempt, Effect, Event, Guarantee, Outcome, PlanError, Remote, Section, Setup, anyhow,
    config::{Hidden, Secret},
    http::{self, BaseUrl},
    serde_json::json,
};
use lettre::message::Mailbox;

use crate::letter::{self, Letter, Templates};

pub(crate) struct Resend {
    from: Mailbox,
    api_key: Secret,
    base_url: BaseUrl,
}

pub(crate) struct Client {
    from: Mailbox,
    api_key: Hidden,
    url: String,
    http: http::Client,
}

impl Effect for Resend {
    type Rule = Templates;
    type Input = Letter;

    const NEEDS_ONCE_PER: bool = true;
    const MAX_AGE: Option<Duration> = letter::MAX_AGE;

    fn configure(setup: &Setup) -> Option<Self> {
        let resend = setup.section.section("resend");
        let (api_key, base_url) =
            (resend.required_secret("api_key", Hidden::parse), BaseUrl::read(&resend, "https://api.resend.com"));
        Some(Self { from: letter::read_sender(setup.section)?, api_key: api_key?, base_url })
    }

    fn rule(section: &Section) -> Option<Templates> {
        Templates::read(section)
    }

    fn plan(templates: &Templates, event: &Event) -> Result<Vec<Action<Letter>>, PlanError> {
        templates.plan(event)
    }
}

impl Remote for Resend {
    type Client = Client;

    /// The lower of the limits that Resend has documented.
    const INTERVAL: Option<Duration> = Some(Duration::from_millis(500));
    const DESTINATION_KEYS: Option<&[&str]> = Some(&["resend"]);

    fn guarantee(&self) -> Guarantee {
        Guarantee::KEYED
    }

    fn client(&self) -> anyhow::Result<Client> {
        let url = format!("{}/emails", self.base_url.resolve()?);
        Ok(Client { from: self.from.clone(), api_key: self.api_key.resolve()?, url, http: http::client(true)? })
    }

    async fn apply(client: &Client, attempt: &Attempt<Letter>) -> Outcome {
        let mut email = json!(attempt.input);
        email["from"] = client.from.to_string().into();
        email["headers"] = json!({ "Message-ID": letter::message_id(attempt, &client.from) });
        let request = client.http.post(&client.url).bearer_auth(client.api_key.expose()).json(&email);
        let answer = match http::send(request.header("idempotency-key", attempt.key.to_string())).await {
            Ok(answer) => answer,
            Err(outcome) => return outcome,
        };
        let body = answer.json();
        match (answer.status.as_u16(), body["name"].as_str()) {
            (200..300, _) => Outcome::done_as(body["id"].as_str().unwrap_or_default()),
            // The key was used for other content, so a mail may have gone. A rejection in doubt ends as unknown.
            (409, Some("invalid_idempotent_request")) if attempt.in_doubt => Outcome::Rejected(answer.describe()),
            // Otherwise, the first request with this key is still running.
            (409, _) => Outcome::Unknown(answer.describe()),
            // The key or the sender's domain is refused.
            (403, _) => answer.pause(),
            _ => answer.outcome(),
        }
    }
}
