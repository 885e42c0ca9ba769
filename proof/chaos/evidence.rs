//! Reads what the checker needs: the sender's log, the destinations, and last the ledgers' unknown and dead actions.

use std::collections::{BTreeMap, HashMap, HashSet};

use hooklatch_proof::{Arrival, Verdict, judge};
use sqlx::AssertSqlSafe;

use crate::{
    check,
    cluster::Cluster,
    traffic::{Delivery, PERIODS},
};

pub async fn examine(cluster: &Cluster, log: &[Delivery]) -> anyhow::Result<BTreeMap<&'static str, Verdict>> {
    let operator = cluster.interventions.lock().unwrap().clone();
    let objects: HashMap<_, _> =
        log.iter().map(|delivery| (delivery.event.as_str(), delivery.object.as_str())).collect();
    let mut verdicts = BTreeMap::new();
    for (name, expected) in check::expectations(log, &operator) {
        let mut arrivals = arrivals(cluster, name).await?;
        // An erasure leaves what has reached these, and the IDs in quarantine.
        if ["ordered", "hubspot", "salesforce", "quarantine"].contains(&name) {
            arrivals.retain(|(id, _)| !operator.erased.contains(*objects.get(id.as_str()).unwrap_or(&id.as_str())));
        }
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
        verdicts.insert(name, judge(&expected, &arrivals, &listed("unknown").await?, &listed("dead").await?));
    }
    Ok(verdicts)
}

pub async fn arrivals(cluster: &Cluster, destination: &str) -> anyhow::Result<Vec<Arrival>> {
    let query = match destination {
        "keyed" | "plain" => return Ok(cluster.receiver.arrivals(destination)),
        // Each call takes the place of the one before.
        "ordered" => return Ok(HashMap::<_, _>::from_iter(cluster.receiver.arrivals(destination)).into_iter().collect()),
        "hubspot" | "salesforce" => return Ok(cluster.crm.records(destination)),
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
             join (select unnest(deliveries) as delivery_id from hooklatch_inbox.payloads) kept using (delivery_id)
             where origin <> 'fact'",
        "quarantine" => "select event_id, '' from hooklatch_inbox.quarantine",
        other => anyhow::bail!("there is no destination {other}"),
    };
    Ok(sqlx::query_as(AssertSqlSafe(query)).fetch_all(&cluster.database).await?)
}
