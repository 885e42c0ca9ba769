//! An effect as configured, with its types put away, so that a program can hold several kinds in one list.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use anyhow::Context;
use config::{Named, Section};
use consumer::{Consumer, Shared};
use envelope::{Key, KeyBuilder};
use ledger::{
    Schema,
    names::{Entry, Kind, Names},
};
use machine::{Followed, Guarantee, Policy};
use providers::{Source, Sources};
use stream::Stream;
use telemetry::Process;

use crate::{
    Effect, Handler, Remote, Rule, Transactional,
    handler::Handled,
    planner::{Plan, Planner},
    runtime::{self, Destination},
    settings::{self, Calls},
    workflow::{Outline, endings},
};

/// What an effect is configured from.
pub struct Setup<'a> {
    pub name: &'a Named,
    /// The table `[effects.NAME]`.
    pub section: &'a Section<'a>,
    pub sources: &'a Sources,
    pub(crate) outline: Outline<'a>,
    shared: &'a Shared,
}

impl<'a> Setup<'a> {
    pub fn new(name: &'a Named, section: &'a Section<'a>, shared: &'a Shared) -> Self {
        Self { name, section, sources: &shared.sources, outline: Outline::read(section, &shared.sources), shared }
    }

    /// Whether any rule of the file takes this type of the effect's facts.
    pub fn is_followed(&self, fact_type: &str) -> bool {
        self.outline.is_followed(&self.name.name, fact_type)
    }
}

pub struct Definition {
    pub name: Named,
    pub(crate) planner: Arc<dyn Plan>,
    pub(crate) policy: Policy,
    pub(crate) retention: ledger::Retention,
    pub(crate) destination: Destination,
    /// The sources that may be asked to settle a tie, and those that rules fetch from.
    pub(crate) readable: Vec<Arc<Source>>,
    pub(crate) fetched: Vec<Arc<Source>>,
    /// Every type of fact that it can produce.
    pub(crate) fact_types: Vec<String>,
    /// Those of [`Transactional::FACTS`] that a rule follows.
    pub(crate) announced: Vec<&'static str>,
    /// By rule, what may follow from its actions, for people.
    pub(crate) followers: BTreeMap<String, Vec<String>>,
    pub(crate) has_gates: bool,
    database: ledger::Settings,
    has_own_database: bool,
    schema: Option<Schema>,
    pub(crate) rules_hash: Key,
    names: Names,
    /// Those that it has rules for, by their names in keys.
    pub(crate) sources: BTreeMap<String, Arc<Source>>,
}

impl Definition {
    pub fn transactional<E: Transactional>(setup: &Setup) -> Option<Self> {
        let policy = settings::policy(setup.section, Guarantee::UPSERT);
        let destination = E::configure(setup).map(|effect| Destination::Transactional(Arc::new(effect)));
        Self::new::<E>(setup, policy, destination, E::SCHEMA, E::FACTS)
    }

    pub fn handler<H: Handler>(setup: &Setup) -> Option<Self> {
        Self::remote::<Handled<H>>(setup)
    }

    pub fn remote<E: Remote>(setup: &Setup) -> Option<Self> {
        let effect = E::configure(setup);
        let own_keys = setup.section.asked();
        // Without an effect there is a fault already, and this stand-in keeps `dedupe_window` from adding one.
        let mut policy = settings::policy(setup.section, effect.as_ref().map_or(Guarantee::KEYED, E::guarantee));
        let calls = Box::new(Calls::read::<E>(setup.section, &own_keys, &mut policy));
        Self::new::<E>(setup, policy, effect.map(|effect| Destination::Remote(Arc::new(effect), calls)), None, &[])
    }

    fn new<E: Effect>(
        setup: &Setup,
        policy: Policy,
        destination: Option<Destination>,
        schema: Option<Schema>,
        own_facts: &[&'static str],
    ) -> Option<Self> {
        let Setup { name, section, sources, shared, .. } = *setup;
        let database = shared.database.for_effect(section);
        let retention = shared.retention.for_effect(section);
        let max_age = section.optional("max_age").or(E::MAX_AGE);
        let mut names = consumer::shared_names(sources);
        names.retired.extend(section.names("retired_rules").into_iter().map(|name| (Kind::Rule, name)));

        let mut rules: Vec<_> = E::built_in_rules(setup).into_iter().map(Some).collect();
        rules.extend(section.list("rules").iter().map(|rule| Rule::read::<E>(rule, setup)));
        if rules.is_empty() && !section.has("rules") && !section.has("sources") && !section.has_faults() {
            section.fault(
                "rules",
                "the effect has no rule",
                format_args!("add one under [[effects.{}.rules]]", name.name),
            );
        }
        let mut rules: Vec<_> = rules.into_iter().collect::<Option<_>>()?;
        Rule::note_business_keys(&mut rules);
        let announced = Vec::from_iter(own_facts.iter().copied().filter(|fact_type| setup.is_followed(fact_type)));
        let own_facts = ledger::column(own_facts, ToString::to_string);
        let (mut fact_types, mut followers) = (own_facts.clone(), BTreeMap::new());
        for rule in &mut rules {
            let endings @ [done, dead] = &endings(&rule.name.name);
            rule.followed = Followed { done: setup.is_followed(done), dead: setup.is_followed(dead) };
            let types = [&own_facts[..], endings].concat();
            followers.insert(rule.name.name.clone(), setup.outline.describe_followers(&name.name, &types));
            fact_types.extend_from_slice(endings);
        }
        names.entries.extend(merged(rules.iter().map(Rule::entry)));

        let is_readable =
            |rule: &&Rule<_>| rule.source.can_read_objects() && (E::ORDERS || rule.order.resource.is_some());
        let hash = |hash: KeyBuilder, rule: &Rule<_>| {
            let scope = &rule.source.scope;
            hash.part(&rule.revision)
                .part(&scope.environment)
                .part(&scope.tenant)
                .part(&scope.provider)
                .part(&scope.source)
        };
        // A process that does not know that a fact is followed must not claim events, or the fact would never be made.
        let followed = fact_types.iter().filter(|fact_type| setup.is_followed(fact_type));
        let rules_hash = followed.fold(rules.iter().fold(KeyBuilder::new("rules"), hash), KeyBuilder::part).finish();
        let (fetches, read) = (rules.iter().flat_map(|rule| &rule.steps.fetches), rules.iter().flat_map(Rule::sources));
        Some(Self {
            fetched: fetches.map(|fetch| fetch.source.clone()).collect(),
            has_gates: rules.iter().any(|rule| rule.steps.has_gate()),
            fact_types,
            announced,
            followers,
            name: name.clone(),
            policy: Policy {
                history: retention.history,
                revisions: rules.iter().map(|rule| rule.revision.clone()).collect(),
                ..policy
            },
            retention,
            destination: destination?,
            readable: Vec::from_iter(rules.iter().filter(is_readable).map(|rule| rule.source.clone())),
            database,
            has_own_database: section.section("database").has("url"),
            schema,
            rules_hash,
            names,
            sources: read.map(|source| (source.scope.source.clone(), source.clone())).collect(),
            planner: Arc::new(Planner::<E> { effect: name.key.clone(), rules, max_age }),
        })
    }

    /// The tables of the configuration whose secrets the effect uses, beside the stream's.
    pub fn tables(&self) -> Vec<String> {
        let apis = self.readable.iter().chain(&self.fetched).map(|source| format!("sources.{}.api", source.name));
        let shared_database = (!self.has_own_database).then(|| "database".to_owned());
        [format!("effects.{}", self.name.name)].into_iter().chain(shared_database).chain(apis).collect()
    }

    /// Resolves the database's URL.
    pub fn consumer(&self) -> Result<Consumer, config::Fault> {
        Ok(Consumer {
            name: consumer::effect_name(&self.name),
            ledger: self.database.effect(&self.name.key)?,
            schemas: [Schema::JOURNAL, Schema::EFFECT].into_iter().chain(self.schema).collect(),
            rules_hash: self.rules_hash,
            names: self.names.clone(),
            sources: self.sources.keys().cloned().collect(),
        })
    }

    pub(crate) fn is_transactional(&self) -> bool {
        matches!(self.destination, Destination::Transactional(_))
    }

    /// The effect's own part of `migrate`.
    pub(crate) async fn migrate(&self, tx: &mut ledger::Transaction) -> anyhow::Result<()> {
        let Destination::Transactional(effect) = &self.destination else { return Ok(()) };
        effect.migrate(tx).await.with_context(|| format!("the effect {}", self.name.name))
    }

    /// Starts claiming and working, and gives the address of the effect's own API if it has one.
    pub fn start(&self, stream: Arc<dyn Stream>, process: &mut Process) -> anyhow::Result<Option<SocketAddr>> {
        runtime::start(self, stream, process).with_context(|| format!("the effect {}", self.name.name))
    }
}

/// One entry for the rules that share a name and version, in an order that does not depend on the file's.
fn merged(entries: impl Iterator<Item = Entry>) -> Vec<Entry> {
    let mut entries = Vec::from_iter(entries);
    entries.sort();
    entries.dedup_by(|later, kept| {
        let is_same = (&later.key, later.version) == (&kept.key, kept.version);
        if is_same {
            kept.facts.append(&mut later.facts);
        }
        is_same
    });
    entries
}
