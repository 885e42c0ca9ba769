//! Lines up what the provider has, what the inbox has, and what each effect made of it.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::Path};
use envelope::ReplayId;
use jiff::Timestamp;
use ledger::journal;
use providers::{Feed, Source};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

use super::{
    backfills::{self, Fetch, New},
    differences::{self, Difference, Kind},
};
use crate::{
    Admin, Error, Result, State,
    auth::{Operator, Viewer},
    effects::Note,
    query::{self, At},
    replays,
};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Comparison {
    pub since: String,
    /// By default a minute ago, as newer events may be on their way.
    pub until: Option<String>,
    /// By default all.
    pub source: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Report {
    pub id: Uuid,
    pub since: At,
    pub until: At,
    /// Until then the fetcher is still listing, and there are no differences.
    pub is_complete: bool,
    pub listings: Vec<Fetch>,
    /// The sources that could not be compared with their provider.
    pub unlisted: Vec<String>,
    pub differences: Vec<Difference>,
    /// There are more differences than one report holds.
    pub is_cut: bool,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Repair {
    pub backfills: Vec<Uuid>,
    pub replays: Vec<ReplayId>,
}

pub(super) fn router() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new().routes(routes!(reconcile)).routes(routes!(get_report)).routes(routes!(repair))
}

/// Whether the provider lists its events under the IDs that it pushes them with.
fn has_events(source: &Source) -> bool {
    source.api.as_ref().is_some_and(|api| matches!(api.feed, Feed::Stripe | Feed::Paddle | Feed::GitHub { .. }))
}

/// Start a comparison. It changes nothing, but uses the provider's quota.
#[utoipa::path(post, path = "/v1/reconciliations", request_body = Comparison, responses((status = OK, body = Report)))]
async fn reconcile(Operator(actor): Operator, admin: State, Json(request): Json<Comparison>) -> Result<Json<Report>> {
    let until = At::parse(request.until.as_deref().unwrap_or("1m"))?.min(Timestamp::now().into());
    let (id, window) = (Uuid::now_v7(), (At::parse(&request.since)?, until));
    if window.0 >= until {
        return Err(Error::Invalid("`since` must be before `until`, which by default is a minute ago".into()));
    }
    let sources = request
        .source
        .map_or_else(|| Ok(admin.sources.iter().collect()), |name| Ok::<_, Error>(vec![admin.source(&name)?]))?;
    let mut granted = Vec::new();
    for effect in &admin.effects {
        let manifest = ledger::manifest::current(&mut effect.ledger.begin().await?).await?;
        granted.extend(manifest.starts.into_keys().filter(|_| manifest.schemas.contains_key("entitlement")));
    }

    let mut tx = admin.inbox.begin().await?;
    let insert =
        tx.query("insert into {schema}.reconciliations values ($1, $2, $3, $4)").bind(id).bind(window.0).bind(window.1);
    insert.bind(ledger::column(&sources, |source| source.scope.source.as_str())).execute(&mut *tx).await?;
    for source in sources {
        let lists_objects = source.can_read_objects() && granted.contains(&source.scope.source);
        for objects in [has_events(source).then_some(false), lists_objects.then_some(true)].into_iter().flatten() {
            let (only_ids, named_effects) = Default::default();
            New { source, actor: &actor, window, objects, only_ids, named_effects, reconciliation: Some(id) }
                .store(&mut tx)
                .await?;
        }
    }
    tx.commit().await?;
    Ok(Json(report(&admin, id).await?))
}

/// The differences, once the provider's side has been listed
#[utoipa::path(get, path = "/v1/reconciliations/{id}", responses((status = OK, body = Report)))]
async fn get_report(_: Viewer, admin: State, Path(id): Path<Uuid>) -> Result<Json<Report>> {
    Ok(Json(report(&admin, id).await?))
}

async fn report(admin: &Admin, id: Uuid) -> Result<Report> {
    let found = {
        let mut tx = admin.inbox.begin().await?;
        let query = tx.query_as::<(At, At, Vec<String>)>(
            "select since, until, sources from {schema}.reconciliations where id = $1",
        );
        query.bind(id).fetch_optional(&mut *tx).await?
    };
    let (since, until, keys) = found.ok_or_else(|| Error::NotFound("there is no such reconciliation".into()))?;
    let listings = backfills::find(admin, |conditions| Ok(_ = conditions.and("reconciliation = ?", Some(id)))).await?;
    let is_complete = listings.iter().all(|listing| listing.state != "running");
    let sources = Vec::from_iter(admin.sources.iter().filter(|source| keys.contains(&source.scope.source)));
    let unlisted = sources.iter().filter(|source| !has_events(source)).map(|source| source.name.clone()).collect();

    let mut differences =
        if is_complete { differences::find(admin, &sources, (since, until), &listings).await? } else { Vec::new() };
    let is_cut = differences.len() > differences::LIMIT;
    differences.truncate(differences::LIMIT);
    Ok(Report { id, since, until, is_complete, listings, unlisted, differences, is_cut })
}

/// Backfill or replay just the differences. Unfinished actions are left to a person.
#[utoipa::path(post, path = "/v1/reconciliations/{id}/repair", request_body = Note, responses((status = OK, body = Repair)))]
async fn repair(
    Operator(actor): Operator,
    admin: State,
    Path(id): Path<Uuid>,
    Json(body): Json<Note>,
) -> Result<Json<Repair>> {
    let (note, report) = (query::note(&body.note)?, report(&admin, id).await?);
    if !report.is_complete {
        return Err(Error::Invalid("the provider's side is still being listed".into()));
    }
    let (mut to_fetch, mut to_replay) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for Difference { kind, source, id, effect, event_key, .. } in report.differences {
        match kind {
            Kind::NeverArrived => _ = to_fetch.entry((source, false)).or_default(),
            Kind::EntitlementDiffers => to_fetch.entry((source, true)).or_default().push(id),
            Kind::NeverSeen => {
                to_replay.entry(effect).or_default().extend(event_key.map(|key| (key, ledger::slot::of(&id, *key))))
            }
            Kind::Unfinished => {}
        }
    }

    let (mut tx, mut repair, window) = (admin.inbox.begin().await?, Repair::default(), (report.since, report.until));
    for ((source, objects), only_ids) in to_fetch {
        let source = admin.source(&source)?;
        let new =
            New { source, actor: &actor, window, objects, only_ids, named_effects: Vec::new(), reconciliation: None };
        repair.backfills.push(new.store(&mut tx).await?);
    }
    for (effect, events) in to_replay {
        let (event_keys, slots) = events.into_iter().unzip();
        let request = replays::Request {
            effects: Vec::from_iter(effect),
            event_keys,
            note: note.to_owned(),
            ..Default::default()
        };
        repair.replays.push(
            replays::create(&admin, &mut tx, &actor, request, replays::Powers { slots, ..Default::default() })
                .await?
                .id,
        );
    }
    journal::add_decision(&mut tx, &actor, "repair", &[id], note).await?;
    tx.commit().await?;
    Ok(Json(repair))
}
