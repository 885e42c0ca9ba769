//! What an earlier system knew. An import is one transaction, so it loads everything or nothing.

use std::sync::Arc;

use axum::{Json, extract::DefaultBodyLimit};
use ledger::{Transaction, column, journal, manifest, names::Kind};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{Admin, Effect, Error, Result, State, auth::Operator, query};

pub const MAX_ROWS: usize = 500_000;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Import {
    pub effect: String,
    /// The rule that is not to act on these keys. Without one, the rows are links for an entitlement effect.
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
    let is_whole = |row: &Row| {
        !row.values.is_empty()
            && !row.values.contains(&String::new())
            && (import.rule.is_some() || row.values.len() == 2)
    };
    if import.rows.len() > MAX_ROWS || !import.rows.iter().all(is_whole) {
        return Err(Error::Invalid(format!(
            "an import has up to {MAX_ROWS} rows, with no empty value; a link has two"
        )));
    }
    let effect = admin.effect(&import.effect)?;
    let mut tx = effect.ledger.begin().await?;
    let added = match &import.rule {
        Some(rule) => keys(&admin, effect, rule, &import, &mut tx).await?,
        None => links(&admin, effect, &import, &mut tx).await?,
    };
    if !import.dry_run {
        journal::add_decision(&mut tx, &actor, "import", &[], &format!("{added} rows: {}", query::note(&import.note)?))
            .await?;
        tx.commit().await?;
    }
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

async fn keys(admin: &Admin, effect: &Effect, rule: &str, import: &Import, tx: &mut Transaction) -> Result<u64> {
    let names = manifest::current(tx).await?.names;
    let entries = Vec::from_iter(names.iter().filter(|entry| entry.kind == Kind::Rule && entry.name == rule));
    let Some(first) = entries.first() else {
        return Err(Error::NotFound(format!("{} has no migrated rule {rule:?}", import.effect)));
    };
    // A rule's facts are its `once_per`, by "SOURCE TYPE".
    let is_read = |source: &str| {
        entries.iter().flat_map(|entry| entry.facts.keys()).any(|fact| fact.split(' ').next() == Some(source))
    };
    let scope = scope(admin, import.source.as_deref(), is_read)?;

    // A key that is made otherwise than the rule's would match nothing, and nobody would know.
    let once_per = first.facts.values().next().map_or("", String::as_str);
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
                .map(|entry| scope.effect_key(&account, &effect.name.key, (&entry.key, entry.version), &value, "")),
        );
    }
    let (taken, withdrawn) = ledger::effect::actions::taken(tx, &keys).await?;
    // No action takes the place of these, and pruning and erasure find attempts only through one.
    let forget = tx.query("delete from {schema}.attempts where effect_key = any ($1)");
    forget.bind(column(&withdrawn, |action| action.key)).execute(&mut **tx).await?;
    keys.retain(|key| !taken.contains(key));
    let insert = tx.query("insert into {schema}.spent_keys select unnest($1), now() on conflict do nothing");
    Ok(insert.bind(keys).execute(&mut **tx).await?.rows_affected() / entries.len() as u64)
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

async fn links(admin: &Admin, effect: &Effect, import: &Import, tx: &mut Transaction) -> Result<u64> {
    if !super::has_schema(tx, "entitlement").await? {
        return Err(Error::Invalid(format!(
            "{} is not an entitlement effect; for business keys, name a rule",
            import.effect
        )));
    }
    let read = manifest::current(tx).await?.starts;
    let (scope, rows) = (scope(admin, import.source.as_deref(), |source| read.contains_key(source))?, &import.rows);
    let insert = tx.query(include_str!("../../sql/links_import.sql")).bind(&scope.tenant);
    let insert = insert.bind(column(rows, |row| {
        scope.resource_key(&row.account, &effect.name.key, &format!("link {}", row.values[0]))
    }));
    let insert = insert
        .bind(column(rows, |row| ledger::clean(&row.values[0])))
        .bind(column(rows, |row| ledger::clean(&row.values[1])));
    Ok(insert.bind(column(rows, |row| scope.subject_key(&row.values[0]))).execute(&mut **tx).await?.rows_affected())
}
