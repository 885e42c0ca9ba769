//! `plan`: what a payload would cause, worked out offline.

use std::{io::Read, path::PathBuf, sync::Arc};

use ::http::{HeaderName, HeaderValue};
use anyhow::{Context, anyhow};
use envelope::Envelope;
use jiff::Timestamp;
use machine::{Command, Needs, Reason, Slice};
use providers::{Draft, Source, Sources};
use serde_json::{Value, json};

use crate::{Definition, planner::Planned};

/// A payload, and the source that it is meant for.
#[derive(clap::Args)]
pub struct PayloadArguments {
    /// The source's name
    #[arg(long)]
    source: String,
    /// Give the event a new ID and the present time
    #[arg(long)]
    fresh: bool,
    /// A header to send, such as 'X-GitHub-Event: push'
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE", value_parser = header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// The request's body, or - for standard input
    file: PathBuf,
}

#[derive(clap::Args)]
pub struct PlanArguments {
    #[command(flatten)]
    payload: PayloadArguments,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn header(text: &str) -> anyhow::Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').context("write it as 'Name: value'")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

impl PayloadArguments {
    pub fn read(&self, sources: &Sources) -> anyhow::Result<(Arc<Source>, Draft)> {
        let source = sources.require(&self.source).map_err(|error| anyhow!(error))?;
        let mut body = Vec::new();
        let read = match self.file.to_str() {
            Some("-") => std::io::stdin().read_to_end(&mut body),
            _ => std::fs::File::open(&self.file).and_then(|mut file| file.read_to_end(&mut body)),
        };
        read.with_context(|| format!("cannot read {}", self.file.display()))?;

        let unique = uuid::Uuid::new_v4().simple().to_string();
        let mut draft = Draft::new(body.into(), self.headers.iter().cloned().collect(), Timestamp::now(), unique);
        if self.fresh && !source.refresh(&mut draft) {
            anyhow::bail!("--fresh cannot tell where this source's event ID is; change it in the file instead");
        }
        Ok((source.clone(), draft))
    }
}

impl PlanArguments {
    /// Prints the plan, and gives whether every event and rule could be planned.
    pub fn show(&self, sources: &Sources, effects: &[&Definition]) -> anyhow::Result<bool> {
        let (source, draft) = self.payload.read(sources)?;
        let events: Vec<_> = source.preview(draft).iter().map(|event| describe(event, effects)).collect();
        if self.json {
            println!("{:#}", json!({ "events": events }));
        } else {
            events.iter().flat_map(lines).for_each(|line| println!("{}", printable(&line)));
        }
        let has_failed = |event: &Value| {
            !event["quarantine"].is_null() || list(&event["actions"]).any(|action| action["state"] == "dead")
        };
        Ok(!events.iter().any(has_failed))
    }
}

fn describe(event: &Envelope, effects: &[&Definition]) -> Value {
    let (mut all_actions, mut signals) = (Vec::new(), Vec::new());
    for effect in effects {
        let planned = effect.planner.plan(event).unwrap_or_default();
        signals.extend(planned.signals.iter().map(|signal| {
            let kind = if signal.body.is_some() { "wait_for" } else { "cancel_on" };
            json!({ "effect": effect.name.name, "rule": signal.rule, "kind": kind })
        }));
        all_actions.extend(actions(event, effect, planned));
    }
    let quarantine = Some(&event.quarantine_reason).filter(|reason| !reason.is_empty());
    json!({
        "id": event.event_id,
        "type": event.event_type,
        "quarantine": quarantine,
        "actions": all_actions,
        "signals": signals,
    })
}

/// What the machine makes of the event on an empty ledger.
fn actions(event: &Envelope, effect: &Definition, mut planned: Planned) -> Vec<Value> {
    let (plans, resources) = (planned.plans.clone(), std::mem::take(&mut planned.resources));
    let command = Command::Plan(planned.offer(Arc::new(event.clone()), None));
    let (mut slice, mut needs) = (Slice::default(), Needs::default());
    command.add_needs(&mut needs);
    slice.resources.extend(needs.resources.into_iter().map(|key| (key, Default::default())));
    let _ = machine::step(&mut slice, command, &effect.policy, Timestamp::now());

    let describe = |plan: &machine::Plan| {
        let (action, work) = (slice.action(plan.key)?, plan.work.as_ref().ok());
        Some(json!({
            "effect": effect.name.name,
            "rule": plan.rule.name,
            "key": plan.key,
            "state": action.status(),
            "reason": action.reason().map(Reason::to_string),
            "reason_code": action.reason().map(Reason::code),
            "once_per": plan.once_per.as_deref().unwrap_or(event.unique_id()),
            "item": Some(&plan.item).filter(|item| !item.is_empty()),
            "resource": resources.iter().find(|(key, _)| *key == plan.key).map(|(_, name)| name),
            "not_before": work.and_then(|work| work.not_before),
            "followers": effect.followers.get(&plan.rule.name),
            "input": work.and_then(|work| serde_json::from_str::<Value>(&work.input).ok()),
        }))
    };
    plans.iter().filter_map(describe).collect()
}

fn lines(event: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut lines = vec![format!("event {} {}", text(&event["id"]), text(&event["type"]))];
    if let Some(reason) = event["quarantine"].as_str() {
        lines.push(format!("  quarantined: {reason}"));
    } else if list(&event["actions"]).chain(list(&event["signals"])).next().is_none() {
        lines.push("  no rule matches".into());
    }
    for action in list(&event["actions"]) {
        lines.push(format!(
            "  {}, rule {}: action {}",
            text(&action["effect"]),
            text(&action["rule"]),
            text(&action["key"])
        ));
        lines.extend(action["reason"].as_str().map(|reason| format!("    {}: {reason}", text(&action["state"]))));
        let settings =
            ["once_per", "item", "resource", "not_before"].into_iter().filter(|name| !action[name].is_null());
        lines.push(format!(
            "    ({})",
            Vec::from_iter(settings.map(|name| format!("{name} {}", text(&action[name])))).join(", ")
        ));
        match &action["input"] {
            Value::Null => {}
            Value::Object(input) => lines.extend(input.iter().map(|(name, value)| format!("    {name}: {value}"))),
            input => lines.push(format!("    {input}")),
        }
        lines.extend(list(&action["followers"]).map(|follower| format!("    then {}", text(follower))));
    }
    for signal in list(&event["signals"]) {
        let [effect, rule, kind] = ["effect", "rule", "kind"].map(|name| text(&signal[name]));
        lines.push(format!("  {effect}, rule {rule}: it matches `{kind}`"));
    }
    lines
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Text from a payload, with the characters that could steer a terminal spelt out.
pub fn printable(text: &str) -> String {
    let steers = |character: char| {
        character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|character| if steers(character) { character.escape_default().collect() } else { character.to_string() })
        .collect()
}
