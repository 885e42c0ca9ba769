//! What an earlier system knew. An import is one transaction, so it loads everything or nothing.

use std::sync::Arc;

use axum::{Json, extract::DefaultBodyLimit};
use envelope::EffectKey;
use jiff::Timestamp;
use ledger::{
    column,
    effect::{
        Caution,
        requests::{self, ImportRow, Progress, Request},
        transact_with,
    },
    journal,
    manifest::{self, Manifest},
    names::{Entry, Kind},
};
use machine::{Command, Policy};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{Admin, Effect, Error, Result, State, auth::Operator, query};

pub const MAX_ROWS: usize = 500_000;

/// How many keys the machine is given at a time.
const SLICE: usize = 10_000;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Import {
    pub effect: String,
    /// The rule that is not to act on these keys. Without one, the rows are for the effect itself, such as an entitlement
    /// effect's links.
    pub rule: Option<String>,
    /// Needed if the rule or effect reads sources of several tenants.
    pub source: Option<String>,
    pub rows: Vec<Row>,
    pub dry_run: bool,
    pub note: String,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Row {
    /// The provider's account, where its events have one.
    #[serde(default)]
    pub account: String,
    /// The parts of `once_per`; or a customer's ID, and the user's own ID for them.
    pub values: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Imported {
    pub added: u64,
    /// Rows that the ledger had, or that came twice.
    pub known: u64,
}

pub(super) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(import)).layer(DefaultBodyLimit::max(128 << 20))
}

/// Load business keys that were acted on elsewhere, or links from customers to your own IDs
#[utoipa::path(post, path = "/v1/imports", request_body = Import, responses((status = OK, body = Imported)))]
async fn import(Operator(actor): Operator, admin: State, Json(import): Json<Import>) -> Result<Json<Imported>> {
    let is_whole = |row: &Row| !row.values.is_empty() && !row.values.contains(&String::new());
    if import.rows.len() > MAX_ROWS || !import.rows.iter().all(is_whole) {
        return Err(Error::Invalid(format!("an import has up to {MAX_ROWS} rows, with no empty value")));
    }
    let effect = admin.effect(&import.effect)?;
    let manifest = manifest::current(&mut effect.ledger.begin().await?).await?;
    let decision = if import.dry_run { None } else { Some((actor.as_str(), query::note(&import.note)?)) };
    let added = match &import.rule {
        Some(rule) => {
            let (keys, per_row) = keys(&admin, effect, &manifest, rule, &import)?;
            ledger::retry_races(|| spend(effect, &keys, per_row, decision)).await?
        }
        None => hand_over(&admin, effect, &manifest, &import, decision).await?,
    };
    Ok(Json(Imported { added, known: import.rows.len() as u64 - added }))
}

/// The one scope of the sources that `is_read` accepts.
fn scope<'a>(admin: &'a Admin, named: Option<&str>, is_read: impl Fn(&str) -> bool) -> Result<&'a envelope::Scope> {
    let sources = admin
        .sources
        .iter()
        .filter(|source| is_read(&source.scope.source) && named.is_none_or(|name| name == source.name));
    let scopes = Vec::from_iter(sources.map(|source| &source.scope));
    match scopes.first() {
        None => Err(Error::Invalid("it does not read that source".into())),
        Some(first)
            if scopes.iter().all(|scope| (&scope.tenant, &scope.provider) == (&first.tenant, &first.provider)) =>
        {
            Ok(first)
        }
        Some(_) => Err(Error::Invalid("it reads sources of several tenants, so name one".into())),
    }
}

type KeyAndValue = (EffectKey, Arc<str>);

/// Gives the keys, and how many there are for each row: one for each version of the rule.
fn keys(
    admin: &Admin,
    effect: &Effect,
    manifest: &Manifest,
    rule: &str,
    import: &Import,
) -> Result<(Vec<KeyAndValue>, u64)> {
    let entries = Vec::from_iter(manifest.names.iter().filter(|entry| entry.kind == Kind::Rule && entry.name == rule));
    let Some(first) = entries.first() else {
        return Err(Error::NotFound(format!("{} has no migrated rule {rule:?}", import.effect)));
    };
    // A rule's facts are its `once_per`, by "SOURCE TYPE".
    let read =
        Vec::from_iter(entries.iter().flat_map(|entry| entry.facts.keys()).filter_map(|fact| fact.split(' ').next()));
    // A fact has the keys of the source at which its chain began, which may be any.
    let takes_facts =
        admin.sources.with_facts().any(|source| source.is_facts() && read.contains(&&*source.scope.source));
    let is_read = |source: &str| takes_facts || read.contains(&source);
    let scope = scope(admin, import.source.as_deref(), is_read)?;

    // A key that is made otherwise than the rule's would match nothing, and nobody would know.
    let once_per = first.facts.values().next().map_or("", String::as_str);
    if once_per.contains(Entry::EACH) {
        return Err(Error::Invalid(
            "the rule has `for_each`, so a row cannot say which of its actions were done".into(),
        ));
    }
    let is_list = once_per.starts_with('[');
    if import.rows.iter().any(|row| row.values.len() != parts(once_per)) {
        return Err(Error::Invalid(format!(
            "the rule happens once per {once_per}: give one column for each of its parts"
        )));
    }
    if ["shopify", "github", "hubspot", "slack", "twilio-callbacks"].contains(&scope.provider.as_str())
        && import.rows.iter().any(|row| row.account.is_empty())
    {
        return Err(Error::Invalid("this provider's keys include the account, so every row needs one".into()));
    }

    let mut keys = Vec::new();
    for Row { account, values } in &import.rows {
        let value = if is_list { rules::join_identifier(values) } else { values[0].clone() };
        let account = if scope.provider == "shopify" { account.to_lowercase() } else { account.clone() };
        keys.extend(
            entries
                .iter()
                .map(|entry| scope.effect_key(&account, &effect.name.key, (&entry.key, entry.version), &value, ""))
                .map(|key| (key, value.as_str().into())),
        );
    }
    Ok((keys, entries.len() as u64))
}

/// The keys go into the ledger at once, so they hold even for an effect that is not running. Without a `decision`, which is
/// an actor and a note, it is a dry run.
async fn spend(
    effect: &Effect,
    keys: &[KeyAndValue],
    per_row: u64,
    decision: Option<(&str, &str)>,
) -> Result<u64, ledger::Error> {
    let (policy, now) = (Policy::default(), Timestamp::now());
    effect.ledger.add_partitions(now).await?;
    let (mut tx, mut added) = (effect.ledger.begin().await?, 0);
    for keys in keys.chunks(SLICE) {
        // For a rule without `once_per`, the value is an event's ID.
        let (commands, caution) =
            (column(keys, |(key, _)| Command::Import(*key)), Caution { event_ids: keys, ..Caution::default() });
        let answers;
        (answers, tx) = transact_with(tx, commands, &policy, now, caution).await?.store().await?;
        let new = keys.iter().zip(answers).filter(|(_, answer)| answer.is_ok());
        let new = Vec::from_iter(new.map(|((key, _), _)| ledger::marks::Mark::Imported(*key)));
        ledger::marks::add(&mut tx, &new).await?;
        added += new.len() as u64;
    }
    if let Some((actor, note)) = decision {
        journal::add_decision(&mut tx, actor, "import", &[], &format!("{} rows: {note}", added / per_row)).await?;
        tx.commit().await?;
    }
    Ok(added / per_row)
}

/// How many values an expression lists: one more than the commas directly inside its outer brackets.
fn parts(expression: &str) -> usize {
    let (mut depth, mut quote, mut count) = (0, None, 1);
    for character in expression.replace(",]", "]").chars() {
        match (quote, character) {
            (Some(open), _) => quote = quote.filter(|_| character != open),
            (_, '\'' | '"') => quote = Some(character),
            (_, '[' | '(' | '{') => depth += 1,
            (_, ']' | ')' | '}') => depth -= 1,
            (_, ',') if depth == 1 && expression.starts_with('[') => count += 1,
            _ => {}
        }
    }
    count
}

/// Has the effect load the rows into its own tables.
async fn hand_over(
    admin: &Admin,
    effect: &Effect,
    manifest: &Manifest,
    import: &Import,
    decision: Option<(&str, &str)>,
) -> Result<u64> {
    let source = scope(admin, import.source.as_deref(), |source| manifest.starts.contains_key(source))?.source.clone();
    let rows = column(&import.rows, |row| ImportRow { account: row.account.clone(), values: row.values.clone() });
    let mut tx = effect.ledger.begin().await?;
    let id = requests::add(&mut tx, &Request::Import { source, rows }, import.dry_run).await?;
    if let Some((actor, note)) = decision {
        journal::add_decision(&mut tx, actor, "import", &[id], &format!("{} rows: {note}", import.rows.len())).await?;
    }
    tx.commit().await?;

    let name = &import.effect;
    match effect.await_request(id).await? {
        Progress::Done(counts) => Ok(counts.values().sum()),
        Progress::Failed(error) => Err(Error::Invalid(format!("{name} imported nothing: {error}"))),
        Progress::Waiting if effect.take_back(id).await? => Err(Error::Unavailable(format!(
            "nothing was imported, as {name} is not running; start it and import again"
        ))),
        _ => Err(Error::Unavailable(format!(
            "{name} is still importing; import again later to see that all rows are known"
        ))),
    }
}
