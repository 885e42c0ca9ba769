//! Salesforce's upsert of a collection by external ID, signed in with client credentials.

use std::{slice, time::Duration};

use effect::{
    Action, Attempt, Effect, Event, Guarantee, Outcome, PlanError, Remote, Section, Setup, anyhow,
    config::{Hidden, Secret},
    http::{self, Answer, Url},
};
use serde_json::{Map, Value, json};
use tokio::sync::Mutex;

use crate::{
    batch::{conflict, in_halves},
    mapping::{Mapping, Upsert, newest_fields},
};

pub(crate) struct Salesforce {
    base_url: Secret<Url>,
    client_id: Secret,
    client_secret: Secret,
    object: String,
    api_version: String,
}

pub(crate) struct Client {
    token_url: Url,
    credentials: (Hidden, Hidden),
    object: String,
    api_version: String,
    http: http::Client,
    /// Held while signing in, so that only one call does.
    session: Mutex<Option<Session>>,
}

#[derive(Clone, PartialEq)]
struct Session {
    token: String,
    instance: Url,
}

impl Effect for Salesforce {
    type Rule = Mapping;
    type Input = Upsert;

    const ORDERS: bool = true;

    fn configure(Setup { section, .. }: &Setup) -> Option<Self> {
        let base_url = section.required_secret("base_url", http::parse_url);
        let [client_id, client_secret] =
            ["client_id", "client_secret"].map(|key| section.required_secret(key, Hidden::parse));
        Some(Self {
            object: section.optional("object").unwrap_or_else(|| "Contact".into()),
            api_version: section.optional("api_version").unwrap_or_else(|| "v62.0".into()),
            base_url: base_url?,
            client_id: client_id?,
            client_secret: client_secret?,
        })
    }

    fn rule(section: &Section) -> Option<Mapping> {
        Mapping::read(section)
    }

    fn plan(mapping: &Mapping, event: &Event) -> Result<Vec<Action<Upsert>>, PlanError> {
        Ok(vec![mapping.plan(event, false)?.shared()])
    }
}

impl Remote for Salesforce {
    type Client = Client;

    const BATCH: usize = 200;
    /// A collection runs each record's triggers.
    const TIMEOUT: Duration = Duration::from_secs(120);

    fn guarantee(&self) -> Guarantee {
        Guarantee::UPSERT
    }

    fn client(&self) -> anyhow::Result<Client> {
        Ok(Client {
            token_url: self.base_url.resolve()?.join("/services/oauth2/token")?,
            credentials: (self.client_id.resolve()?, self.client_secret.resolve()?),
            object: self.object.clone(),
            api_version: self.api_version.clone(),
            http: http::client(true)?,
            session: Mutex::default(),
        })
    }

    async fn apply(client: &Client, attempt: &Attempt<Upsert>) -> Outcome {
        Self::apply_batch(client, slice::from_ref(attempt)).await.remove(0)
    }

    async fn apply_batch(client: &Client, attempts: &[Attempt<Upsert>]) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        // A call has one external ID field.
        for group in attempts.chunk_by(|a, b| a.input.property == b.input.property) {
            outcomes.extend(in_halves(group, |rows| client.upsert(rows)).await);
        }
        outcomes
    }
}

impl Client {
    async fn upsert(&self, attempts: &[Attempt<Upsert>]) -> Result<Option<Vec<Outcome>>, Outcome> {
        let body = json!({ "allOrNone": false, "records": Vec::from_iter(attempts.iter().map(|attempt| self.record(attempt))) });
        let send = async |session: &Session| {
            let mut url = session.instance.clone();
            url.set_path(&format!(
                "/services/data/{}/composite/sobjects/{}/{}",
                self.api_version, self.object, attempts[0].input.property
            ));
            http::send(self.http.patch(url).bearer_auth(&session.token).json(&body)).await
        };
        let session = self.session(None).await?;
        let mut answer = send(&session).await?;
        // A token says nothing of when it ends.
        if answer.status == 401 {
            answer = send(&self.session(Some(&session)).await?).await?;
        }

        // It answers 200 even when records fail, with a result for each in their order.
        match answer.json() {
            Value::Array(rows) if answer.status.is_success() && rows.len() == attempts.len() => {
                Ok(Some(attempts.iter().zip(&rows).map(row_outcome).collect()))
            }
            _ if answer.status.is_success() => {
                Err(Outcome::Unknown("Salesforce's answer has no result for each record".into()))
            }
            _ if answer.status == 400 && attempts.len() > 1 => Ok(None),
            errors => Err(call_outcome(&answer, errors[0]["errorCode"].as_str())),
        }
    }

    fn record(&self, attempt: &Attempt<Upsert>) -> Value {
        let mut record = Map::from_iter(newest_fields(attempt).map(|(name, value)| (name.clone(), value.clone())));
        record.insert("attributes".into(), json!({ "type": self.object }));
        record.insert(attempt.input.property.clone(), attempt.input.value.clone().into());
        record.into()
    }

    /// The session, or a new one if there is none or it is the one that was `refused`.
    async fn session(&self, refused: Option<&Session>) -> Result<Session, Outcome> {
        let mut session = self.session.lock().await;
        if let Some(session) = session.as_ref().filter(|session| Some(*session) != refused) {
            return Ok(session.clone());
        }
        let form = [
            ("grant_type", "client_credentials"),
            ("client_id", self.credentials.0.expose()),
            ("client_secret", self.credentials.1.expose()),
        ];
        // However this fails, no record was sent.
        let cannot = |why: &str| Outcome::pause(format_args!("cannot sign in to Salesforce: {why}"));
        let request = self.http.post(self.token_url.clone()).form(&form).timeout(Duration::from_secs(20));
        let answer = http::send(request).await.map_err(|outcome| cannot(outcome.detail().unwrap_or_default()))?;
        let body = answer.json();
        let new = || {
            Some(Session {
                token: body["access_token"].as_str()?.into(),
                instance: body["instance_url"].as_str()?.parse().ok()?,
            })
        };
        let new = new()
            .ok_or_else(|| cannot(&format!("{} {}", answer.status, body["error"].as_str().unwrap_or_default())))?;
        Ok(session.insert(new).clone())
    }
}

fn row_outcome((attempt, row): (&Attempt<Upsert>, &Value)) -> Outcome {
    if row["success"] == true {
        return Outcome::done_as(row["id"].as_str().unwrap_or_default());
    }
    let error = &row["errors"][0];
    let code = error["statusCode"].as_str().or(error["errorCode"].as_str()).unwrap_or_default();
    let reason = format!("{code}: {}", error["message"].as_str().unwrap_or_default());
    match code {
        "UNABLE_TO_LOCK_ROW" => Outcome::retry(reason),
        "DUPLICATE_VALUE" => conflict(attempt, reason),
        _ => Outcome::Rejected(reason),
    }
}

fn call_outcome(answer: &Answer, code: Option<&str>) -> Outcome {
    match (code, answer.status.as_u16()) {
        // The quota is a 403, not a 429.
        (Some("REQUEST_LIMIT_EXCEEDED"), _) => Outcome::Pause {
            reason: "Salesforce's API quota is used up".into(),
            after: answer.retry_after.or(Some(Duration::from_secs(600))),
        },
        // A permission is missing, or the object or its external ID field does not exist.
        (_, 403 | 404) => answer.pause(),
        (_, 300) => Outcome::Rejected(answer.describe()),
        _ => answer.outcome(),
    }
}
