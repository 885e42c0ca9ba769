//! The entitlement effect: one grant for each subscription or purchase, and an API that says what a subject may use.

mod announce;
mod api;
mod grant;
mod paddle;
mod store;
mod stripe;

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use effect::{
    Action, Attempt, Counts, Definition, Effect, Erasure, Event, Fact, Import, Ledger, Lineage, Outcome, PlanError,
    Process, Rule, Schema, Section, Setup, Transaction, Transactional, anyhow,
    config::{Hidden, Secret},
    sqlx,
};

use crate::{
    grant::{Change, Metadata},
    store::Terms,
};

pub fn define(setup: &Setup) -> Option<Definition> {
    Definition::transactional::<Entitlement>(setup)
}

struct Entitlement {
    api: Option<(SocketAddr, Secret)>,
    /// Each tenant's name in the file, and its name in the grants.
    tenants: BTreeMap<String, String>,
    terms: Terms,
    /// Whether a rule follows the facts `access.*`.
    is_followed: bool,
    /// By tenant, for a change of access that no event has caused.
    lineages: BTreeMap<String, Lineage>,
}

/// Reads one kind of a provider's events.
type Read = fn(&Event, &Metadata) -> Result<Vec<Action<Change>>, PlanError>;

/// A rule's name, its event types, and its reader.
type BuiltIn = (&'static str, &'static [&'static str], Read);

impl Effect for Entitlement {
    type Rule = (Read, Metadata);
    type Input = Change;

    const ORDERS: bool = true;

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
        let terms = Terms {
            features: table.keys().flat_map(features).collect(),
            // As long as Stripe goes on retrying the event that renews a subscription.
            grace: section.optional("grace").unwrap_or(Duration::from_secs(3 * 86_400)),
            past_due_for: section.optional("past_due_for"),
        };
        let token = match section.has("listen") {
            true => section.required_secret("token", Hidden::parse),
            false => section.secret("token", Hidden::parse),
        };
        let tenants = setup.sources.iter().map(|source| (source.tenant.clone(), source.scope.tenant.clone())).collect();
        let own = section.optional::<Vec<String>>("sources").into_iter().flatten();
        let scopes = own.filter_map(|name| Some(&setup.sources.get(&name)?.scope));
        Some(Self {
            api: section.optional("listen").zip(token),
            is_followed: announce::TYPES.iter().any(|fact_type| setup.is_followed(fact_type)),
            lineages: scopes.map(|scope| (scope.tenant.clone(), Lineage::without_event(scope))).collect(),
            tenants,
            terms,
        })
    }

    fn rule(section: &Section) -> Option<Self::Rule> {
        section.fault("name", "an entitlement effect takes no rules", "list its sources in `sources`");
        None
    }

    fn built_in_rules(Setup { section, sources, .. }: &Setup) -> Vec<Rule<Self::Rule>> {
        let metadata = Metadata::read(section);
        let names: Vec<String> = section.required("sources", r#"["billing"]"#).unwrap_or_default();
        let mut rules = Vec::new();
        for source in names.iter().filter_map(|name| sources.refer(section, "sources", name)) {
            let built_in: &[BuiltIn] = match source.scope.provider.as_str() {
                "stripe" => &stripe::RULES,
                "paddle" => &paddle::RULES,
                _ => {
                    section.fault(
                        "sources",
                        format_args!("{} is not a Stripe or Paddle source", source.name),
                        "use an sql effect for it",
                    );
                    &[]
                }
            };
            let metadata = Metadata { trusts_accounts: source.lists_accounts(), ..metadata.clone() };
            let rule = |(name, types, read): &BuiltIn| {
                Rule::built_in(name, source.clone(), types, (*read, metadata.clone()), &metadata.to_string())
            };
            rules.extend(built_in.iter().map(rule));
        }
        rules
    }

    fn plan((read, metadata): &Self::Rule, event: &Event) -> Result<Vec<Action<Change>>, PlanError> {
        if event.account.is_none() || metadata.trusts_accounts { read(event, metadata) } else { Ok(Vec::new()) }
    }
}

impl Transactional for Entitlement {
    const SCHEMA: Option<Schema> = Some(Schema {
        kind: "entitlement",
        steps: &[
            include_str!("../../../migrations/entitlement/0001_grants.sql"),
            include_str!("../../../migrations/entitlement/0002_announcements.sql"),
        ],
    });

    const FACTS: &[&str] = &announce::TYPES;

    async fn migrate(&self, tx: &mut Transaction) -> anyhow::Result<()> {
        self.terms.write(tx).await?;
        Ok(announce::migrate(tx, self.is_followed.then(|| serde_json::json!(self.terms).to_string())).await?)
    }

    async fn apply(&self, tx: &mut Transaction, attempts: &[Attempt<Change>]) -> Result<Vec<Outcome>, sqlx::Error> {
        announce::touch(tx, attempts).await?;
        store::write(tx, attempts).await
    }

    async fn announce(&self, tx: &mut Transaction) -> Result<(Vec<Fact>, bool), sqlx::Error> {
        announce::announce(tx, &self.lineages).await
    }

    async fn recall(&self, tx: &mut Transaction, facts: &[Fact]) -> Result<(), sqlx::Error> {
        announce::recall(tx, facts).await
    }

    async fn erase(&self, tx: &mut Transaction, erasure: &Erasure) -> anyhow::Result<Counts> {
        Ok(store::erase(tx, erasure).await?)
    }

    async fn import(&self, tx: &mut Transaction, import: &Import<'_>) -> anyhow::Result<u64> {
        let is_link = |row: &effect::ImportRow| row.values.len() == 2;
        anyhow::ensure!(import.rows.iter().all(is_link), "a link has two values: the customer's ID, and your own");
        Ok(store::import_links(tx, import).await?)
    }

    fn serve(&self, ledger: &Ledger, process: &mut Process) -> anyhow::Result<Option<SocketAddr>> {
        let serve = |(address, token): &(_, Secret)| {
            api::start(*address, token.resolve()?, self.tenants.clone(), ledger.clone(), process)
        };
        self.api.as_ref().map(serve).transpose()
    }
}
