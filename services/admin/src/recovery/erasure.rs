//! Removes what the ledgers hold of one person, and asks each effect to remove what it holds itself. Keys stay, so nothing
//! repeats; a tombstone keeps the rest from coming back. Every step can be repeated, so an erasure that fails halfway is
//! simply run again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use axum::Json;
use envelope::{EventKey, Scope, SubjectKey};
use futures_util::future::join_all;
use jiff::Timestamp;
use ledger::{
    effect::{
        erasure::{self, Found},
        requests::{self, Progress, Request},
    },
    erasures::{self, Person},
    inbox, journal, manifest,
    marks::{self, Mark},
    names::{Entry, Kind},
};
use machine::Policy;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};
use uuid::Uuid;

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
    let (person, now) = (Person::new(scope, &id), Timestamp::now());
    let subject = person.subject;
    if id.is_empty() {
        return Err(Error::Invalid("the subject is empty".into()));
    }
    let ledgers = || admin.effects.iter().map(|effect| &effect.ledger).chain([&admin.inbox]);
    for ledger in ledgers() {
        let is_usable = async { manifest::current(&mut ledger.begin().await?).await };
        is_usable.await.map_err(|error| Error::Unavailable(format!("{}: {error}", ledger.schema())))?;
    }
    if !request.dry_run {
        let note = query::note(&request.note)?;
        for ledger in ledgers() {
            let add_tombstone = || async {
                let mut tx = ledger.begin().await?;
                erasures::add(&mut tx, subject, now).await?;
                marks::add(&mut tx, &[Mark::Erased(person.clone(), now)]).await?;
                journal::add_decision(&mut tx, &actor, "erase", &[*subject], note).await?;
                tx.commit().await
            };
            ledger::patiently(add_tombstone).await?;
        }
        await_inbox(&admin).await?;
    }
    let mut erased = Erased::default();
    let events = erase_in_inbox(&admin, subject, request.dry_run, &mut erased).await?;

    let mut asked = Vec::new();
    for effect in &admin.effects {
        asked.push(ledger::retry_races(|| erase_in_ledger(effect, &person, &events, request.dry_run)).await?);
    }
    let answers = join_all(admin.effects.iter().zip(&asked).map(|(effect, (id, _))| effect.await_request(*id))).await;
    for ((effect, (id, found)), progress) in admin.effects.iter().zip(asked).zip(answers) {
        if request.dry_run {
            effect.take_back(id).await?;
        }
        erased.add(&effect.name.name, &found, progress?, request.dry_run);
    }
    for name in retired_effects(&admin).await? {
        erased
            .remains
            .push(format!("{name}: it is retired, so its schema was not searched. Drop it if it is still there."));
    }
    if !events.is_empty() {
        let retention = admin.stream.inspect().await.ok().and_then(|extent| extent.retention);
        let end = retention
            .map_or_else(|| "as its settings say".to_owned(), |retention| format!("by {:.0}", now + retention));
        erased.remains.push(format!("The stream's copies expire {end}. Backups keep theirs."));
    }
    Ok(Json(erased))
}

/// Those that an earlier configuration had.
async fn retired_effects(admin: &Admin) -> Result<BTreeSet<String>> {
    let names = manifest::history(&admin.inbox).await?.into_iter().flat_map(|manifest| manifest.names);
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

/// Gives the person's events, with their IDs. A dry run does the same, and takes it back.
async fn erase_in_inbox(
    admin: &Admin,
    subject: SubjectKey,
    is_dry_run: bool,
    erased: &mut Erased,
) -> Result<Vec<(EventKey, String)>> {
    let mut tx = admin.inbox.begin().await?;
    let found = inbox::erasure::erase(&mut tx, subject).await?;
    if !is_dry_run {
        tx.commit().await?;
    }
    erased.events = found.events.len();
    let rows = [("payloads".into(), found.payloads), ("quarantine entries".into(), found.quarantine_entries)];
    erased.rows.insert("inbox".into(), rows.into());
    Ok(found.events)
}

/// The ledger is erased at once, whether or not the effect runs. Gives the request that leaves the rest to the effect.
async fn erase_in_ledger(
    effect: &Effect,
    person: &Person,
    events: &[(EventKey, String)],
    is_dry_run: bool,
) -> Result<(Uuid, Found), ledger::Error> {
    let (tx, policy) = (effect.ledger.begin().await?, Policy::default());
    let (mut turn, found) = erasure::erase(tx, person.subject, events, &policy, Timestamp::now()).await?;
    let request = Request::Erase(requests::Erasure::new(person, &found));
    if is_dry_run {
        drop(turn);
        let mut tx = effect.ledger.begin().await?;
        let request = requests::add(&mut tx, &request, true).await?;
        return tx.commit().await.map(|()| (request, found));
    }
    let request = requests::add(&mut turn.tx, &request, false).await?;
    turn.commit().await.map(|_| (request, found))
}

impl Erased {
    fn add(&mut self, effect: &str, found: &Found, progress: Progress, is_dry_run: bool) {
        let mut counts = BTreeMap::from([("actions".to_owned(), found.actions as i64)]);
        let unfinished = match progress {
            Progress::Done(own) => {
                let (sent, erases_there) = (found.may_have_arrived, !own.is_empty());
                counts.extend(own.into_iter().map(|(what, count)| (what, count as i64)));
                (sent > 0 && !erases_there)
                    .then(|| format!("{sent} actions reached its destination, or may have. Erase the person there."))
            }
            Progress::Failed(error) if is_dry_run => Some(format!("its own part would fail: {error}")),
            _ if is_dry_run => Some("it did not answer, so what it keeps itself is not counted.".into()),
            Progress::Failed(error) => Some(format!("its own part failed, and will be tried again: {error}")),
            Progress::Waiting => Some("it is not running. It will erase what it keeps itself when it starts.".into()),
            Progress::Underway => Some("it is still erasing what it keeps itself.".into()),
        };
        let running = (found.running > 0)
            .then(|| format!("{} actions were being sent, and may reach its destination yet.", found.running));
        self.remains.extend([running, unfinished].into_iter().flatten().map(|rest| format!("{effect}: {rest}")));
        self.rows.insert(effect.to_owned(), counts);
    }
}
