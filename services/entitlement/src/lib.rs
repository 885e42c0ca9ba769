//! The entitlement effect: one grant for each subscription, and an API that says what a subject may use.

mod api;
mod stripe;

use std::{collections::BTreeMap, net::SocketAddr};

use effect::{
    Action, Attempt, Definition, Done, Effect, Event, Ledger, Outcome, PlanError, Process, Rule, Schema, Section,
    Setup, Transaction, Transactional, anyhow, clean, column,
    config::{Hidden, Secret},
    sqlx,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub fn define(setup: &Setup) -> Option<Definition> {
    Definition::transactional::<Entitlement>(setup)
}

struct Entitlement {
    api: Option<(SocketAddr, Secret)>,
    /// Each tenant's name in the file, and its name in the grants.
    tenants: BTreeMap<String, String>,
    /// A price or product ID, and a feature that it gives.
    features: Vec<(String, String)>,
}

/// The state of one subscription.
#[derive(Serialize, Deserialize)]
struct Grant {
    tenant: String,
    subject: String,
    id: String,
    status: String,
    active: bool,
    items: Vec<String>,
}

impl Effect for Entitlement {
    type Rule = ();
    type Input = Grant;

    fn configure(setup: &Setup) -> Option<Self> {
        let section = setup.section;
        let table = section.section("features");
        let features = |item: &str| {
            let features = table.optional::<Vec<String>>(item).unwrap_or_default();
            Vec::from_iter(features.into_iter().map(|feature| (item.to_owned(), feature)))
        };
        if table.keys().next().is_none() {
            section.fault(
                "features",
                "no price or product gives a feature",
                r#"add `features = { price_pro = ["pro"] }`"#,
            );
        }
        let features = table.keys().flat_map(features).collect();

        let token = match section.has("listen") {
            true => section.required_secret("token", Hidden::parse),
            false => section.secret("token", Hidden::parse),
        };
        let tenants = setup.sources.iter().map(|source| (source.tenant.clone(), source.scope.tenant.clone())).collect();
        Some(Self { api: section.optional("listen").zip(token), tenants, features })
    }

    fn rule(section: &Section) -> Option<()> {
        section.fault("name", "an entitlement effect takes no rules", "list its sources in `sources`");
        None
    }

    fn built_in_rules(setup: &Setup) -> Vec<Rule<()>> {
        let names: Vec<String> = setup.section.required("sources", r#"["billing"]"#).unwrap_or_default();
        let sources = names.iter().filter_map(|name| setup.sources.refer(setup.section, "sources", name));
        sources.map(|source| Rule::built_in("subscription", source, &stripe::TYPES, (), "")).collect()
    }

    fn plan((): &(), event: &Event) -> Result<Vec<Action<Grant>>, PlanError> {
        stripe::subscription(event).map(|action| vec![action])
    }
}

impl Transactional for Entitlement {
    const SCHEMA: Option<Schema> =
        Some(Schema { kind: "entitlement", steps: &[include_str!("../../../migrations/entitlement/0001_grants.sql")] });

    async fn migrate(&self, tx: &mut Transaction) -> anyhow::Result<()> {
        tx.query("delete from {schema}.features").execute(&mut **tx).await?;
        tx.query("insert into {schema}.features select distinct * from unnest($1::text[], $2::text[])")
            .bind(column(&self.features, |(item, _)| item.as_str()))
            .bind(column(&self.features, |(_, feature)| feature.as_str()))
            .execute(&mut **tx)
            .await?;
        Ok(())
    }

    async fn apply(&self, tx: &mut Transaction, attempts: &[Attempt<Grant>]) -> Result<Vec<Outcome>, sqlx::Error> {
        let items = |grant: &Grant| json!(column(&grant.items, |item| clean(item)));
        let before: Vec<Option<Value>> = (tx.query_scalar(include_str!("grants_write.sql")))
            .bind(column(attempts, |attempt| attempt.resource))
            .bind(column(attempts, |attempt| attempt.input.tenant.as_str()))
            .bind(column(attempts, |attempt| clean(&attempt.input.subject)))
            .bind(column(attempts, |attempt| clean(&attempt.input.id)))
            .bind(column(attempts, |attempt| clean(&attempt.input.status)))
            .bind(column(attempts, |attempt| attempt.input.active))
            .bind(column(attempts, |attempt| items(&attempt.input)))
            .bind(column(attempts, |attempt| attempt.event_key))
            .fetch_all(&mut **tx)
            .await?;
        let done = |(Attempt { input: grant, .. }, before): (&Attempt<Grant>, Option<Value>)| {
            let after = json!({ "status": clean(&grant.status), "items": items(grant) });
            Outcome::Done(Done { id: Some(grant.id.clone()), change: Some((before.unwrap_or_default(), after)) })
        };
        Ok(attempts.iter().zip(before).map(done).collect())
    }

    fn serve(&self, ledger: &Ledger, process: &mut Process) -> anyhow::Result<Option<SocketAddr>> {
        let serve = |(address, token): &(_, Secret)| {
            api::start(*address, token.resolve()?, self.tenants.clone(), ledger.clone(), process)
        };
        self.api.as_ref().map(serve).transpose()
    }
}
