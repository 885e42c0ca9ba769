//! Asks the destination whether an unknown action happened.

use std::{sync::Arc, time::Duration};

use config::{Secret, Section};
use envelope::EffectKey;
use futures_util::future::join_all;
use ledger::Error;
use machine::{Command, Status, Text};
use reqwest::header::HeaderMap;
use rules::{Context, Escape, Expression, Template};
use serde_json::{Value, json};

use super::{Runtime, Taken};
use crate::http::{self, Client, Headers};

const TIMEOUT: Duration = Duration::from_secs(10);

/// An effect's `lookup.*` keys.
#[derive(Clone)]
pub(crate) struct Settings {
    url: Secret<Arc<Template>>,
    headers: Headers,
    found_when: Expression,
    /// How long to go on asking.
    pub lasts: Option<Duration>,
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
        Some(Self { url: url?, headers, found_when: found_when?, lasts })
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
        let (mut turn, keys) = match runtime.take(Status::Unknown, 8, Command::LookUp).await? {
            Taken::Nothing { wait } => return Ok(wait),
            Taken::Some(turn, keys) => (turn, keys),
        };
        let inputs = turn.inputs(&keys).await?;
        let (_, slice) = turn.commit().await?;

        let ask = async |key: &EffectKey| {
            let found = self.finds(slice.action(*key)?.attempt_key(), &inputs.get(key)?.json).await;
            Some(Command::Found(*key, found.map_err(Text::from)))
        };
        runtime.transact(join_all(keys.iter().map(ask)).await.into_iter().flatten().collect()).await?;
        Ok(Duration::ZERO)
    }

    async fn finds(&self, key: EffectKey, input: &str) -> Result<bool, String> {
        let action = json!({ "key": key, "input": serde_json::from_str::<Value>(input).unwrap_or_default() });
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
