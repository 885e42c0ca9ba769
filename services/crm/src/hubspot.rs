//! HubSpot's batch upsert. It never searches: the search lags writes, and would create a record twice.

use std::{collections::HashSet, slice, time::Duration};

use effect::{
    Action, Attempt, Effect, Event, Guarantee, Outcome, PlanError, Remote, Section, Setup, anyhow,
    config::{Hidden, Secret},
    http::{self, Answer, BaseUrl},
};
use serde_json::{Map, Value, json};

use crate::{
    batch::{conflict, in_halves},
    mapping::{Mapping, Upsert, newest_fields},
};

pub(crate) struct HubSpot {
    token: Secret,
    base_url: BaseUrl,
    path: String,
    /// The fields of all its rules.
    mapped: HashSet<String>,
}

pub(crate) struct Client {
    token: Hidden,
    url: String,
    http: http::Client,
    mapped: HashSet<String>,
}

impl Effect for HubSpot {
    type Rule = Mapping;
    type Input = Upsert;

    const ORDERS: bool = true;

    fn configure(Setup { section, .. }: &Setup) -> Option<Self> {
        let path = section.optional("path").unwrap_or_else(|| "/crm/v3/objects/contacts/batch/upsert".to_owned());
        let base_url = BaseUrl::read(section, "https://api.hubapi.com");
        let fields = |rule: &Section| Vec::from_iter(rule.section("fields").keys().map(str::to_owned));
        let mapped = section.list("rules").iter().flat_map(fields).collect();
        Some(Self { token: section.required_secret("token", Hidden::parse)?, base_url, path, mapped })
    }

    fn rule(section: &Section) -> Option<Mapping> {
        Mapping::read(section)
    }

    /// HubSpot does not support partial upserts by email, so there each write carries every field.
    fn plan(mapping: &Mapping, event: &Event) -> Result<Vec<Action<Upsert>>, PlanError> {
        Ok(vec![mapping.plan(event, mapping.is_by_email())?.shared()])
    }
}

impl Remote for HubSpot {
    type Client = Client;

    const BATCH: usize = 100;
    /// The smaller plans allow 100 calls in 10 seconds.
    const INTERVAL: Option<Duration> = Some(Duration::from_millis(110));

    fn guarantee(&self) -> Guarantee {
        Guarantee::UPSERT
    }

    fn client(&self) -> anyhow::Result<Client> {
        Ok(Client {
            token: self.token.resolve()?,
            url: self.base_url.resolve()? + &self.path,
            http: http::client(true)?,
            mapped: self.mapped.clone(),
        })
    }

    async fn apply(client: &Client, attempt: &Attempt<Upsert>) -> Outcome {
        Self::apply_batch(client, slice::from_ref(attempt)).await.remove(0)
    }

    async fn apply_batch(client: &Client, attempts: &[Attempt<Upsert>]) -> Vec<Outcome> {
        in_halves(attempts, |rows| client.upsert(rows)).await
    }
}

impl Client {
    async fn upsert(&self, attempts: &[Attempt<Upsert>]) -> Result<Option<Vec<Outcome>>, Outcome> {
        let body = json!({ "inputs": Vec::from_iter(attempts.iter().map(|attempt| input(attempt, &self.mapped))) });
        let answer = http::send(self.http.post(&self.url).bearer_auth(self.token.expose()).json(&body)).await?;
        let body = answer.json();
        match (answer.status.as_u16(), attempts) {
            (200..300, _) => Ok(Some(attempts.iter().map(|attempt| row_outcome(attempt, &body)).collect())),
            (400 | 409, [_, _, ..]) => Ok(None),
            (409, [attempt]) => Err(conflict(attempt, answer.describe())),
            _ => Err(call_outcome(answer, &body)),
        }
    }
}

fn input(attempt: &Attempt<Upsert>, mapped: &HashSet<String>) -> Value {
    // Values are strings, and an empty one clears. A list is a property with several choices.
    fn text(value: &Value) -> String {
        match value {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            Value::Array(choices) => Vec::from_iter(choices.iter().map(text)).join(";"),
            other => other.to_string(),
        }
    }
    // A value that was kept under a mistaken rule would otherwise fail the contact's writes for ever.
    let fields =
        newest_fields(attempt).filter(|(name, _)| attempt.input.fields.contains_key(*name) || mapped.contains(*name));
    let properties = Map::from_iter(fields.map(|(name, value)| (name.clone(), text(value).into())));
    json!({ "id": attempt.input.value, "idProperty": attempt.input.property, "properties": properties, "objectWriteTraceId": attempt.key })
}

/// Results come in any order, so they are matched by trace ID.
fn row_outcome(attempt: &Attempt<Upsert>, body: &Value) -> Outcome {
    let (trace, rows) = (json!(attempt.key), |name: &str| body[name].as_array().into_iter().flatten());
    if let Some(result) = rows("results").find(|result| result["objectWriteTraceId"] == trace) {
        return Outcome::done_as(result["id"].as_str().unwrap_or_default());
    }
    let is_its = |error: &&Value| {
        error["context"]["objectWriteTraceId"].as_array().is_some_and(|traces| traces.contains(&trace))
    };
    let Some(error) = rows("errors").find(is_its) else {
        return Outcome::Unknown("HubSpot's answer does not mention this record".into());
    };
    let (category, message) =
        (error["category"].as_str().unwrap_or_default(), error["message"].as_str().unwrap_or_default());
    match category {
        "CONFLICT" => conflict(attempt, format!("{category}: {message}")),
        "VALIDATION_ERROR" => Outcome::Rejected(format!("{category}: {message}")),
        _ => Outcome::retry(format_args!("{category}: {message}")),
    }
}

fn call_outcome(mut answer: Answer, body: &Value) -> Outcome {
    let (wait, status) = (|seconds| answer.retry_after.or(Some(Duration::from_secs(seconds))), answer.status.as_u16());
    answer.retry_after = match status {
        429 if body["policyName"] == "DAILY" => wait(1800),
        429 => wait(10),
        423 => wait(2),
        _ => answer.retry_after,
    };
    // 403 is a missing scope, and 477 an account that is being moved.
    if matches!(status, 403 | 477) { answer.pause() } else { answer.outcome() }
}
