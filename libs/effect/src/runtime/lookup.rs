//! Settles unknown outcomes by asking the destination. Finding the result means done. Finding nothing proves nothing,
//! as an index may lag, so the action stays unknown.

use std::{sync::Arc, time::Duration};

use config::{Secret, Section};
use futures_util::future::join_all;
use jiff::Timestamp;
use ledger::{
    Error,
    effect::{Action, State, actions},
};
use reqwest::header::HeaderMap;
use rules::{Context, Escape, Expression, Template};
use serde_json::{Value, json};

use super::{Runtime, until};
use crate::http::{self, Client, Headers};

const TIMEOUT: Duration = Duration::from_secs(10);

/// An effect's `lookup.*` keys.
#[derive(Clone)]
pub(crate) struct Settings {
    url: Secret<Arc<Template>>,
    headers: Headers,
    found_when: Expression,
    lasts: Duration,
}

impl Settings {
    pub fn read(effect: &Section) -> Option<Self> {
        let section = effect.has("lookup").then(|| effect.section("lookup"))?;
        let url = section.required_secret("url", |text| {
            // Where a request goes is for the configuration alone to say.
            let fixed = text.split('{').next().unwrap_or_default();
            http::parse_url(fixed)
                .ok()
                .filter(|_| fixed.matches('/').count() > 2)
                .ok_or("write a URL whose host has no template in it")?;
            Template::compile("lookup.url", text.to_owned(), Escape::Path, &["action"])
                .map(Arc::new)
                .map_err(|(_, fix)| fix)
        });
        if !section.has("found_when") {
            section.required::<String>("found_when", "\"response.total > 0\"");
        }
        let found_when = Expression::over(&section, "found_when", &["action", "status", "response"]);
        let (headers, lasts) = (Headers::read(&section.section("headers")), section.optional("for"));
        Some(Self { url: url?, headers, found_when: found_when?, lasts: lasts.unwrap_or(Duration::from_secs(3600)) })
    }
}

pub(super) struct Lookup {
    settings: Settings,
    url: Arc<Template>,
    headers: HeaderMap,
    client: Client,
}

impl Lookup {
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        Ok(Self {
            url: settings.url.resolve()?,
            headers: settings.headers.resolve()?,
            client: http::client(true)?,
            settings: settings.clone(),
        })
    }

    /// Looks up the unknown actions that are due, and gives how long to wait.
    pub async fn step(&self, runtime: &Runtime) -> Result<Duration, Error> {
        let (mut tx, now) = (runtime.ledger.begin().await?, Timestamp::now());
        let mut due = actions::due(&mut tx, State::Unknown, 8, now).await?;
        if due.is_empty() {
            return Ok(until(actions::next_due(&mut tx, State::Unknown).await?));
        }
        // Asking twice does no harm, so the next time to ask serves as a lease.
        for action in &mut due {
            let since = *action.attempt_at.get_or_insert(now);
            action.due_at = (now < since + self.settings.lasts).then(|| runtime.retries.recheck(since, now));
        }
        actions::update(&mut tx, &due).await?;
        tx.commit().await?;

        let answers = join_all(due.iter().map(|action| self.finds(action))).await;
        let mut tx = runtime.ledger.begin().await?;
        for (action, found) in due.iter().zip(answers) {
            let Some(mut action) =
                actions::lock(&mut tx, action.key).await?.filter(|action| action.state == State::Unknown)
            else {
                continue;
            };
            let reason = action
                .reason
                .as_deref()
                .and_then(|reason| reason.split(" (lookup: ").next())
                .unwrap_or_default()
                .to_owned();
            match found {
                Ok(true) => {
                    action.in_doubt = false;
                    action.stop(
                        State::Done,
                        Some("the outcome was unknown, and the lookup found the result".into()),
                        Timestamp::now(),
                    );
                    runtime.report([&action]);
                }
                Ok(false) => action.reason = Some(format!("{reason} (lookup: not found, which proves nothing)")),
                Err(error) => action.reason = Some(format!("{reason} (lookup: {error})")),
            }
            actions::update(&mut tx, &[action]).await?;
        }
        tx.commit().await?;
        Ok(Duration::ZERO)
    }

    async fn finds(&self, action: &Action) -> Result<bool, String> {
        let input: Value =
            action.content.input.as_deref().and_then(|input| serde_json::from_str(input).ok()).unwrap_or_default();
        let action = json!({ "key": action.attempt_key(), "input": input });
        let url = self.url.render(&Context::of_values(&json!({ "action": action }))).map_err(|error| error.0)?;
        let answer = http::send(self.client.get(url).headers(self.headers.clone()).timeout(TIMEOUT)).await;
        let answer = answer.map_err(|outcome| outcome.detail().unwrap_or_default().to_owned())?;
        // An error page must never pass for a result, whatever the condition says.
        match answer.status.as_u16() {
            status @ 200..300 => {
                let context =
                    Context::of_values(&json!({ "action": action, "status": status, "response": answer.json() }));
                self.settings.found_when.is_true(&context).map_err(|error| error.0)
            }
            404 => Ok(false),
            _ => Err(answer.status.to_string()),
        }
    }
}
