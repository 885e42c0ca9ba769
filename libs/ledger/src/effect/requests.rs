//! What admin asks an effect to do in its own tables or at its destination. Only the effect knows those, so it carries the
//! request out itself, whenever it next runs, and leaves the result here.

use std::{collections::BTreeMap, time::Duration};

use envelope::{ResourceKey, SubjectKey};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use uuid::Uuid;

use super::write::to_json;
use crate::{Error, Transaction, erasures::Person, values::brief};

/// Ledgers store this as JSON. Rename nothing in it, and give a new field a default.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Erase(Erasure),
    /// `source` is the source's name in keys.
    Import {
        source: String,
        rows: Vec<ImportRow>,
    },
}

/// A person whose data is to be removed.
#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct Erasure {
    pub provider: String,
    /// The tenant's name in keys, as events give it.
    pub tenant: String,
    /// The provider's ID for the person.
    pub id: String,
    /// Each resource that an action about the person has ever named.
    pub resources: Vec<ResourceKey>,
    /// What the destination called the results of the person's actions, as far back as the history goes.
    pub destination_ids: Vec<String>,
    subject: SubjectKey,
}

impl Erasure {
    pub fn new(person: &Person, found: &super::erasure::Found) -> Self {
        let Person { subject, provider, tenant, id } = person.clone();
        Self {
            provider,
            tenant,
            id,
            resources: found.resources.clone(),
            destination_ids: found.destination_ids.clone(),
            subject,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct ImportRow {
    /// The provider's account, or empty text.
    pub account: String,
    /// The first is the provider's ID for a person.
    pub values: Vec<String>,
}

/// How many things of each kind were removed or added, such as `records`.
pub type Counts = BTreeMap<String, u64>;

pub enum Progress {
    /// No process of the effect has taken it.
    Waiting,
    Underway,
    Failed(String),
    Done(Counts),
}

pub async fn add(tx: &mut Transaction, request: &Request, is_dry_run: bool) -> Result<Uuid, Error> {
    let (id, subject) =
        (Uuid::now_v7(), if let Request::Erase(erasure) = request { Some(erasure.subject) } else { None });
    let insert =
        tx.query("insert into {schema}.requests (id, is_dry_run, subject_key, request) values ($1, $2, $3, $4::json)");
    insert
        .bind(id)
        .bind(is_dry_run)
        .bind(subject.filter(|_| !is_dry_run))
        .bind(to_json(request))
        .execute(&mut **tx)
        .await?;
    Ok(id)
}

pub async fn progress(tx: &mut Transaction, id: Uuid) -> Result<Progress, Error> {
    let query = tx.query_as("select result, failure, due_at > created_at from {schema}.requests where id = $1");
    Ok(match query.bind(id).fetch_one(&mut **tx).await? {
        (Some(Json(counts)), _, _) => Progress::Done(counts),
        (_, Some(failure), _) => Progress::Failed(failure),
        (_, _, true) => Progress::Underway,
        (_, _, false) => Progress::Waiting,
    })
}

/// Takes a request back unless the effect has begun it, and gives whether it did.
pub async fn take_back(tx: &mut Transaction, id: Uuid) -> Result<bool, Error> {
    let delete = tx.query("delete from {schema}.requests where id = $1 and due_at = created_at");
    Ok(delete.bind(id).execute(&mut **tx).await?.rows_affected() == 1)
}

/// Takes the oldest request that is due, and says whether it is a dry run. It is due again after `lease`.
pub async fn take(tx: &mut Transaction, lease: Duration) -> Result<Option<(Uuid, Request, bool)>, Error> {
    let query = tx.query_as::<(Uuid, Json<Request>, bool)>(
        "update {schema}.requests set due_at = now() + make_interval(secs => $1)
         where id = (select id from {schema}.requests where request is not null and due_at <= now() order by id limit 1 for update skip locked)
         returning id, request, is_dry_run",
    );
    let taken = query.bind(lease.as_secs_f64()).fetch_optional(&mut **tx).await?;
    Ok(taken.map(|(id, request, is_dry_run)| (id, request.0, is_dry_run)))
}

pub async fn finish(tx: &mut Transaction, id: Uuid, counts: &Counts) -> Result<(), Error> {
    let update =
        tx.query("update {schema}.requests set request = null, failure = null, result = $2::json where id = $1");
    update.bind(id).bind(to_json(counts)).execute(&mut **tx).await?;
    Ok(())
}

/// With `is_final`, it is not tried again.
pub async fn fail(tx: &mut Transaction, id: Uuid, failure: &str, is_final: bool) -> Result<(), Error> {
    let update = tx
        .query("update {schema}.requests set failure = $2, request = case when not $3 then request end where id = $1");
    update.bind(id).bind(brief(failure)).bind(is_final).execute(&mut **tx).await?;
    Ok(())
}

/// How many erasures have failed, or have waited for a minute.
pub async fn overdue_erasures(tx: &mut Transaction) -> Result<i64, Error> {
    let query = tx.query_scalar(
        "select count(*) from {schema}.requests
         where request is not null and subject_key is not null and (failure is not null or created_at < now() - interval '1 minute')",
    );
    Ok(query.fetch_one(&mut **tx).await?)
}
