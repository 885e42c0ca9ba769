//! Reads what the checker needs: the sender's log, the destinations, and last the ledgers' unknown and dead actions.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs,
    path::Path,
};

use sqlx::AssertSqlSafe;

use crate::{
    check::{self, Arrival, Verdict},
    cluster::Cluster,
    traffic::{Delivery, PERIODS, Route},
};

pub async fn examine(cluster: &Cluster, log: &Path) -> anyhow::Result<BTreeMap<&'static str, Verdict>> {
    let log: Vec<Delivery> = fs::read_to_string(log)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let objects: HashMap<_, _> =
        log.iter().map(|delivery| (delivery.event.as_str(), delivery.object.as_str())).collect();
    let mut verdicts = BTreeMap::new();
    for (name, expected) in check::expectations(&log) {
        let arrivals = arrivals(cluster, name).await?;
        let listed = async |state: &str| {
            // Only a destination that cannot deduplicate has outcomes that the ledger must speak for.
            if !["mail", "plain"].contains(&name) {
                return anyhow::Ok(HashSet::new());
            }
            let events = format!(
                "select event_id from hooklatch_effect_{name}.actions join hooklatch_effect_{name}.receipts using (event_key)
                 where state = '{state}'"
            );
            let events: Vec<String> = sqlx::query_scalar(AssertSqlSafe(events)).fetch_all(&cluster.database).await?;
            Ok(events.iter().filter_map(|event| objects.get(event.as_str()).copied()).collect())
        };
        verdicts.insert(name, check::judge(&expected, &arrivals, &listed("unknown").await?, &listed("dead").await?));
    }
    Ok(verdicts)
}

async fn arrivals(cluster: &Cluster, destination: &str) -> anyhow::Result<Vec<Arrival>> {
    let query = match destination {
        "keyed" => return Ok(cluster.receiver.arrivals(Route::Keyed)),
        "plain" => return Ok(cluster.receiver.arrivals(Route::Plain)),
        "mail" => {
            let split = |mail: local::Mail| {
                let (invoice, amount) = mail.subject.split_once(' ').unwrap_or_default();
                (invoice.to_owned(), amount.to_owned())
            };
            return Ok(cluster.mailpit.messages().await?.into_iter().map(split).collect());
        }
        "credits" => "select object, amount::text from shop.credits",
        "contacts" => "select match_value, fields ->> 'name' from hooklatch_effect_contacts.records",
        "access" => &format!(
            "select grant_id, case when active then 'active ' else 'ended ' end || extract(epoch from period_end)::bigint - {PERIODS}
             from hooklatch_effect_access.grants"
        ),
        // These tables are where the inbox's own work ends.
        "inbox" => "select event_id, '' from hooklatch_inbox.events
             join (select unnest(deliveries) as delivery_id from hooklatch_inbox.payloads) kept using (delivery_id)",
        "quarantine" => "select event_id, '' from hooklatch_inbox.quarantine",
        other => anyhow::bail!("there is no destination {other}"),
    };
    Ok(sqlx::query_as(AssertSqlSafe(query)).fetch_all(&cluster.database).await?)
}
