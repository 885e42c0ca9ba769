//! The whole configuration, gathered from the crates that own its parts.

use std::collections::BTreeMap;

use config::{Document, Faults, Named};
use consumer::{Consumer, Shared};
use effect::{
    Definition, Setup,
    program::{self, Installation, MigrateArguments},
};
use ledger::names::{Entry, Kind, Names};

type Define = fn(&Setup) -> Option<Definition>;

/// An external effect is defined by its own binary.
const KINDS: [(&str, Option<Define>); 7] = [
    ("crm", Some(crm::define)),
    ("email", Some(email::define)),
    ("entitlement", Some(entitlement::define)),
    ("http", Some(http_effect::define)),
    ("publish", Some(publish::define)),
    ("sql", Some(sql::define)),
    ("external", None),
];

pub struct Settings {
    pub shared: Shared,
    pub ingress: ingress::Settings,
    pub admin: admin::Settings,
    pub outboxes: Vec<fetcher::Outbox>,
    /// Every effect's database, for admin.
    pub ledgers: Vec<(Named, ledger::Settings)>,
    /// Those that this binary runs.
    pub effects: Vec<Definition>,
    /// Those too, and the external ones.
    effect_names: Names,
}

impl Settings {
    pub fn read(document: &Document) -> Result<Self, Faults> {
        let root = document.root();
        let (shared, ingress) = (Shared::read(&root), ingress::Settings::read(&root));
        let (admin, mut ledgers) = (admin::Settings::read(&root), Vec::new());

        let outboxes = fetcher::Outbox::read(&root, &shared);
        let retired = root.names("retired_effects").into_iter().map(|name| (Kind::Effect, name)).collect();
        let (mut effects, mut effect_names) = (Vec::new(), Names { entries: Vec::new(), retired });
        for (name, section) in root.named_sections("effects") {
            let chosen = section.required_choice("kind", &KINDS.map(|kind| (kind.0, kind)));
            effect_names.entries.extend(chosen.map(|(kind, _)| entry(&name, kind)));
            ledgers.push((name.clone(), shared.database.for_effect(&section)));
            match chosen.and_then(|(_, define)| define) {
                Some(define) => effects.push(define(&Setup::new(&name, &section, &shared))),
                None => section.skip(),
            }
        }
        let effects = effects.into_iter().collect::<Option<Vec<_>>>();
        // An effect with a fault has no definition to say which facts it produces.
        if let Some(effects) = &effects {
            effect::workflow::check(&root, &shared.sources, &Vec::from_iter(effects));
        }
        document.finish(effects.map(|effects| Self {
            shared,
            ingress,
            admin,
            outboxes,
            ledgers,
            effects,
            effect_names,
        }))
    }

    pub fn summary(&self) -> String {
        let list = |names: Vec<&str>| if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        let sources = list(self.shared.sources.iter().map(|source| source.name.as_str()).collect());
        format!(
            "sources {sources}; effects {}",
            list(self.effect_names.entries.iter().map(|entry| entry.name.as_str()).collect())
        )
    }

    pub fn external_effects(&self) -> impl Iterator<Item = &str> {
        let names = self.effect_names.entries.iter().map(|entry| entry.name.as_str());
        names.filter(|name| self.effects.iter().all(|effect| effect.name.name != *name))
    }

    pub fn effect(&self, name: &str) -> anyhow::Result<&Definition> {
        let is_external = self.external_effects().any(|external| external == name);
        self.effects.iter().find(|effect| effect.name.name == name).ok_or_else(|| match is_external {
            true => anyhow::anyhow!("the effect {name} is external, so its own binary runs it"),
            false => anyhow::anyhow!("there is no effect {name:?}; the configuration has {}", self.summary()),
        })
    }

    pub fn inbox(&self) -> Result<Consumer, config::Fault> {
        inbox::consumer(&self.shared, self.effect_names.clone())
    }

    /// The tables whose secrets `migrate` needs.
    pub fn migrate_tables(&self) -> Vec<String> {
        let outboxes = self.outboxes.iter().map(|outbox| format!("sources.{}.outbox", outbox.source.name));
        outboxes.chain(self.ledger_tables()).collect()
    }

    pub fn ledger_tables(&self) -> Vec<String> {
        let databases = self.effects.iter().map(|effect| format!("effects.{}.database", effect.name.name));
        databases.chain(["stream".into(), "database".into()]).collect()
    }

    pub async fn migrate(&self, arguments: MigrateArguments) -> anyhow::Result<Vec<String>> {
        let outboxes = self.outboxes.iter().map(fetcher::Outbox::schema).collect::<Result<_, _>>()?;
        let parts = Installation { inbox: Some(self.inbox()?), effects: self.effects.iter().collect(), outboxes };
        let mut notes = program::migrate(&self.shared, parts, arguments).await?;
        let external =
            self.external_effects().map(|name| format!("effect {name}: it is external, so run its own `migrate` too"));
        notes.extend(external);
        Ok(notes)
    }
}

fn entry(name: &Named, kind: &str) -> Entry {
    let facts = BTreeMap::from([("kind".to_owned(), kind.to_owned())]);
    Entry { kind: Kind::Effect, key: name.key.clone(), name: name.name.clone(), version: 1, facts }
}
