//! The facts `access.*`. A subject's access can rest on several grants and links, which different processes may write at once,
//! and it also changes by the clock. So a write only notes what it has touched. One process at a time then compares each subject's
//! access with what was last announced, and announces the difference.

use std::collections::{BTreeMap, BTreeSet};

use effect::{
    Attempt, Fact, Key, KeyBuilder, Lineage, Transaction, clean, clean_json, column,
    jiff::Timestamp,
    sqlx::{self, types::Json},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::grant::Change;

pub(crate) const TYPES: [&str; 3] = ["access.granted", "access.revoked", "access.changed"];

const BATCH: i64 = 200;

/// A subject whose access may have changed.
#[derive(Default, Serialize, Deserialize)]
struct Subject {
    tenant: String,
    subject: String,
    customer: Option<String>,
    /// Nothing if the access is only to be noted.
    reason: Option<String>,
    is_by_time: bool,
    lineage: Option<Lineage>,
    grants: Vec<Key>,
    features: BTreeSet<String>,
    expires_at: Option<Timestamp>,
    /// What was last announced, and by which fact.
    before: BTreeSet<String>,
    fact_id: Option<Key>,
    fact_at: Option<Timestamp>,
}

/// `terms` stands for all settings that access depends on. It is nothing if no rule follows these facts.
pub(crate) async fn migrate(tx: &mut Transaction, terms: Option<String>) -> Result<(), sqlx::Error> {
    let forget = "with terms as (delete from {schema}.announcing), touched as (delete from {schema}.touched)
        delete from {schema}.announced";
    let query = terms.map_or_else(|| tx.query(forget), |terms| tx.query(include_str!("terms_note.sql")).bind(terms));
    query.execute(&mut **tx).await.map(drop)
}

pub(crate) async fn touch(tx: &mut Transaction, attempts: &[Attempt<Change>]) -> Result<(), sqlx::Error> {
    let rows = Vec::from_iter(attempts.iter().filter_map(|attempt| {
        let (tenant, target, reason) = match &attempt.input {
            Change::Grant(grant) => (&grant.tenant, &grant.id, grant.status.as_str()),
            Change::Link(link) => (&link.tenant, &link.target, "linked"),
        };
        Some(([tenant, target, reason].map(clean), attempt.lineage.as_ref()?))
    }));
    if rows.is_empty() {
        return Ok(());
    }
    let insert = tx.query(
        "insert into {schema}.touched (tenant, target, reason, is_quiet, lineage)
         select tenant, target, reason, is_quiet, lineage::json
         from unnest($1, $2, $3, $4, $5) as new (tenant, target, reason, is_quiet, lineage)",
    );
    let insert = (0..3).fold(insert, |insert, place| insert.bind(column(&rows, |(texts, _)| texts[place].to_string())));
    let insert = insert.bind(column(&rows, |(_, lineage)| lineage.is_quiet()));
    insert.bind(column(&rows, |(_, lineage)| clean_json(json!(lineage)).to_string())).execute(&mut **tx).await.map(drop)
}

/// `without_event` has, by tenant, the lineage of a change that no event has caused.
pub(crate) async fn announce(
    tx: &mut Transaction,
    without_event: &BTreeMap<String, Lineage>,
) -> Result<(Vec<Fact>, bool), sqlx::Error> {
    let take = tx.query_as::<(bool, Option<Json<Vec<Subject>>>)>(include_str!("subjects_take.sql"));
    let (has_more, subjects) = take.bind(BATCH).fetch_one(&mut **tx).await?;
    let Some(Json(mut subjects)) = subjects else { return Ok((Vec::new(), has_more)) };
    let now = Timestamp::now();
    let facts = subjects.iter_mut().filter_map(|subject| subject.announce(without_event, now)).collect();
    tx.query(include_str!("subjects_write.sql")).bind(Json(&subjects)).execute(&mut **tx).await?;
    Ok((facts, has_more))
}

pub(crate) async fn recall(tx: &mut Transaction, facts: &[Fact]) -> Result<(), sqlx::Error> {
    let row = |Fact { id, at, body, lineage, .. }: &Fact| {
        let mut row = body.clone();
        (row["tenant"], row["fact_id"], row["fact_at"]) = (json!(lineage.tenant()), json!(id), json!(at));
        row
    };
    let rows = facts.iter().filter(|fact| fact.body["subject"].is_string()).map(row);
    tx.query(include_str!("facts_recall.sql")).bind(Value::from_iter(rows)).execute(&mut **tx).await.map(drop)
}

impl Subject {
    /// The fact for the difference, if there is one. It then counts as the subject's last.
    fn announce(&mut self, without_event: &BTreeMap<String, Lineage>, now: Timestamp) -> Option<Fact> {
        let [granted, revoked, changed] = TYPES;
        let fact_type = match (self.before.is_empty(), self.features.is_empty()) {
            _ if self.before == self.features || self.reason.is_none() => return None,
            (true, _) => granted,
            (_, true) => revoked,
            _ => changed,
        };
        let lineage = self.lineage.as_ref().or(without_event.get(&self.tenant))?.clone();
        let lineage = if self.is_by_time { lineage.by_time() } else { lineage };
        // Each ID follows from the last, so a restored ledger that announces a change again gives it the same one. The first
        // follows from its cause, so that it is new for a person who was erased and has come back.
        let last = self.fact_id.or(lineage.event_key().map(|key| *key)).unwrap_or_default();
        let id = KeyBuilder::new("access").part(&self.tenant).part(&self.subject).part(last);
        let id = self.features.iter().fold(id, KeyBuilder::part).finish();
        (self.fact_id, self.fact_at) = (Some(id), Some(now));
        let body = json!({
            "subject": self.subject,
            "customer": self.customer,
            "features": self.features,
            "gained": &self.features - &self.before,
            "lost": &self.before - &self.features,
            "plan": null,
            "limits": {},
            "reason": self.reason,
        });
        let lineage = self.customer.iter().fold(lineage, |lineage, customer| lineage.about(customer));
        Some(Fact { id, fact_type: fact_type.into(), object_id: self.subject.clone(), at: now, body, lineage })
    }
}
