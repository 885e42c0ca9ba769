//! Removes what the ledgers hold of one person. Keys stay, so nothing repeats; a tombstone keeps the rest from coming
//! back. Every step can be repeated, so an erasure that fails halfway is simply run again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use axum::Json;
use envelope::{Key, Scope};
use jiff::Timestamp;
use ledger::{
    Transaction, erasures, journal,
    names::{Entry, Kind},
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::has_schema;
use crate::{Admin, Effect, Error, Result, State, auth::Operator, query};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Erasure {
    /// The provider's ID for the person.
    pub subject: String,
    /// Needed if there are several tenants or providers, where one ID can mean different people.
    pub source: Option<String>,
    pub dry_run: bool,
    pub note: String,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Erased {
    pub events: usize,
    /// By ledger and kind of row, how many were removed or emptied.
    pub rows: BTreeMap<String, BTreeMap<String, i64>>,
    /// What is out of this erasure's reach.
    pub remains: Vec<String>,
}

pub(super) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(erase))
}

/// Erase a person's data
#[utoipa::path(post, path = "/v1/erasures", request_body = Erasure, responses((status = OK, body = Erased)))]
async fn erase(Operator(actor): Operator, admin: State, Json(request): Json<Erasure>) -> Result<Json<Erased>> {
    let (scope, id) = (scope(&admin, request.source.as_deref())?, ledger::clean(request.subject.trim()));
    let (subject, now) = (scope.subject_key(&id), Timestamp::now());
    if id.is_empty() {
        return Err(Error::Invalid("the subject is empty".into()));
    }
    if !request.dry_run {
        for ledger in admin.effects.iter().map(|effect| &effect.ledger).chain([&admin.inbox]) {
            let mut tx = ledger.begin().await?;
            erasures::add(&mut tx, subject, now).await?;
            journal::add_decision(&mut tx, &actor, "erase", &[subject], query::note(&request.note)?).await?;
            tx.commit().await?;
        }
        await_inbox(&admin).await?;
    }
    // A dry run does the same, and takes it back.
    let finish = async |tx: Transaction| if request.dry_run { Ok(()) } else { tx.commit().await };

    let mut tx = admin.inbox.begin().await?;
    // Before any row is locked, as pruning does, or the two could deadlock.
    let exclusive = ledger::payloads::exclude_rewrites(&mut tx).await?;
    let find =
        tx.query_as::<(Key, query::At)>("select event_key, received_at from {schema}.events where subject_key = $1");
    let (events, times): (Vec<_>, Vec<_>) = find.bind(subject).fetch_all(&mut *tx).await?.into_iter().unzip();
    let scrub = tx.query_as::<(Vec<Key>, i64)>(include_str!("../../sql/erase_inbox.sql")).bind(&events).bind(subject);
    let (deliveries, entries) = scrub.fetch_one(&mut *tx).await?;
    let payloads = ledger::payloads::remove(&mut tx, exclusive, &deliveries).await? as i64;
    let counts = BTreeMap::from([("payloads".into(), payloads), ("quarantine entries".into(), entries)]);
    let mut erased =
        Erased { events: events.len(), rows: BTreeMap::from([("inbox".into(), counts)]), remains: Vec::new() };
    finish(tx).await?;

    for effect in &admin.effects {
        let mut tx = effect.ledger.begin().await?;
        erase_in(effect, &mut tx, (scope, &id), &events, &mut erased).await?;
        finish(tx).await?;
    }
    for name in retired_effects(&admin).await? {
        erased
            .remains
            .push(format!("{name}: it is retired, so its schema was not searched. Drop it if it is still there."));
    }
    if !times.is_empty() {
        let retention = admin.stream.inspect().await.ok().and_then(|extent| extent.retention);
        let end = retention
            .map_or_else(|| "as its settings say".to_owned(), |retention| format!("by {:.0}", now + retention));
        erased.remains.push(format!("The stream's copies expire {end}. Backups keep theirs."));
    }
    Ok(Json(erased))
}

/// Those that an earlier configuration had.
async fn retired_effects(admin: &Admin) -> Result<BTreeSet<String>> {
    let names = ledger::manifest::history(&admin.inbox).await?.into_iter().flat_map(|manifest| manifest.names);
    let is_gone = |entry: &Entry| admin.effects.iter().all(|effect| effect.name.key != entry.key);
    Ok(names.filter(|entry| entry.kind == Kind::Effect && is_gone(entry)).map(|entry| entry.key).collect())
}

fn scope<'a>(admin: &'a Admin, source: Option<&str>) -> Result<&'a Scope> {
    let scopes = Vec::from_iter(admin.sources.iter().map(|source| &source.scope));
    match source {
        Some(name) => Ok(&admin.source(name)?.scope),
        None if scopes.iter().all(|scope| scope.subject_key("") == scopes[0].subject_key("")) => Ok(scopes[0]),
        None => Err(Error::Invalid("one ID can mean different people in different sources, so name the source".into())),
    }
}

/// The person's events are found through the inbox, so it must have read all that an effect may have.
async fn await_inbox(admin: &Admin) -> Result<()> {
    let since = Timestamp::now();
    for _ in 0..100 {
        let backlog = admin.stream.backlog("inbox").await.map_err(|error| Error::Unavailable(error.to_string()))?;
        if backlog.messages == 0 || backlog.oldest.is_some_and(|oldest| oldest > since) {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Err(Error::Unavailable("the inbox is behind; erase again when it has caught up".into()))
}

async fn erase_in(
    effect: &Effect,
    tx: &mut Transaction,
    (scope, id): (&Scope, &str),
    events: &[Key],
    erased: &mut Erased,
) -> Result<()> {
    let name = &effect.name.name;
    let unfinished = tx.query_scalar::<Key>(
        "select event_key from {schema}.contents join {schema}.actions using (effect_key) where subject_key = $1",
    );
    let events = [events, &unfinished.bind(scope.subject_key(id)).fetch_all(&mut **tx).await?].concat();
    let scrub = tx.query_as::<(i64, i64, i64, Vec<Key>)>(include_str!("../../sql/erase_effect.sql"));
    let (actions, running, sent, mut resources) = scrub.bind(events).fetch_one(&mut **tx).await?;
    let mut counts = BTreeMap::from([("actions".to_owned(), actions)]);

    // The results that hooklatch keeps itself. They outlast the history, so they are also found by ID, where that
    // says what kind of thing it names: a bare number could be an order's as well.
    let id = ["stripe", "paddle"].contains(&scope.provider.as_str()).then_some(id);
    let own = [
        (
            "crm",
            "records",
            "delete from {schema}.records where id = any ($1) or (tenant = $2 and match_value = $3) returning id",
        ),
        // Before the grants, through which a subscription's link is found.
        (
            "entitlement",
            "links",
            "delete from {schema}.links where resource = any ($1) or (tenant = $2 and target = any (
                $3 || array(select grant_id from {schema}.grants where tenant = $2 and customer = $3)
             )) returning resource",
        ),
        (
            "entitlement",
            "grants",
            "delete from {schema}.grants where resource = any ($1) or (tenant = $2 and customer = $3) returning resource",
        ),
    ];
    for (kind, table, delete) in own {
        if has_schema(tx, kind).await? {
            let gone: Vec<Key> =
                tx.query_scalar(delete).bind(&resources).bind(&scope.tenant).bind(id).fetch_all(&mut **tx).await?;
            counts.insert(table.to_owned(), gone.len() as i64);
            resources.extend(gone);
        }
    }
    erasures::forget_values(tx, &resources).await?;

    if running > 0 {
        erased.remains.push(format!("{name}: {running} actions are running; erase again when they have ended."));
    }
    if sent > 0 && counts.len() == 1 {
        erased
            .remains
            .push(format!("{name}: {sent} actions reached its destination, or may have. Erase the person there."));
    }
    erased.rows.insert(name.clone(), counts);
    Ok(())
}
