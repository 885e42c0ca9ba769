use std::{collections::BTreeMap, sync::Arc, time::Duration};

use config::{Name, Named, Secret, Section, Size};
use envelope::{MAX_BODY, Scope};

use crate::{presets, provider::Provider, signature::Credential};

const TOLERANCE: Duration = Duration::from_secs(300);

/// One configured endpoint of one provider: a table under `[sources]`.
pub struct Source {
    pub name: String,
    pub tenant: String,
    pub scope: Scope,
    pub max_body: usize,
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) secrets: Vec<Secret<Credential>>,
    pub(crate) tolerance: Duration,
    pub(crate) public_url: String,
}

/// The environment and its sources.
#[derive(Clone)]
pub struct Sources {
    pub environment: Named,
    pub retired: Vec<String>,
    all: Vec<Arc<Source>>,
    /// Includes the sources that have a fault, so that a rule which names one is not blamed as well.
    declared: Vec<String>,
}

impl Sources {
    pub fn read(root: &Section) -> Self {
        let name = root.required::<Name>("environment", "\"production\"").map(|name| name.0).unwrap_or_default();
        let environment = root.named(&name, "environment_was");
        let sections = root.named_sections("sources");
        if sections.is_empty() {
            root.fault("sources", "there is no source", "add a table such as [sources.billing]");
        }
        let read = |(name, section): &(Named, Section)| Source::read(section, name, &environment.key).map(Arc::new);
        Self {
            retired: root.names("retired_sources"),
            all: sections.iter().filter_map(read).collect(),
            declared: sections.into_iter().map(|(name, _)| name.name).collect(),
            environment,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Source>> {
        self.all.iter()
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Source>> {
        self.iter().find(|source| source.name == name)
    }

    /// The source that a command names. The error lists those that there are.
    pub fn require(&self, name: &str) -> Result<&Arc<Source>, String> {
        self.get(name)
            .ok_or_else(|| format!("there is no source {name:?}; the sources are: {}", self.declared.join(", ")))
    }

    /// The source that `name`, given under `key`, refers to.
    pub fn refer(&self, section: &Section, key: &str, name: &str) -> Option<Arc<Source>> {
        if !self.declared.iter().any(|declared| declared == name) {
            section.unknown(key, name, self.declared.iter().map(String::as_str));
        }
        self.get(name).cloned()
    }
}

impl Source {
    /// What this source's keys depend on, beside its name.
    pub fn key_facts(&self) -> BTreeMap<String, String> {
        BTreeMap::from([("tenant".into(), self.scope.tenant.clone()), ("provider".into(), self.scope.provider.clone())])
    }

    fn read(section: &Section, name: &Named, environment: &str) -> Option<Self> {
        let tenant = match section.optional::<Name>("tenant") {
            Some(tenant) => section.named(&tenant.0, "tenant_was"),
            None => Named { name: name.name.clone(), ..section.named(&name.key, "tenant_was") },
        };
        let tolerance = section.optional("tolerance").unwrap_or(TOLERANCE);
        let max_body = section.optional("max_body").map_or(MAX_BODY, |Size(bytes)| bytes as usize);
        if max_body > MAX_BODY {
            section.fault("max_body", "is above what hooklatch takes", "write \"25 MiB\" or less");
        }
        let public_url = section.optional::<String>("public_url").unwrap_or_default();

        let Some((kind, provider)) = presets::read(section) else {
            section.skip();
            return None;
        };
        let reader = provider.clone();
        let secrets = section.secrets("secrets", move |secret| reader.credential(secret))?;
        let scope = Scope {
            environment: environment.to_owned(),
            tenant: tenant.key,
            provider: kind.to_owned(),
            source: name.key.clone(),
        };
        Some(Self {
            name: name.name.clone(),
            tenant: tenant.name,
            scope,
            max_body,
            provider,
            secrets,
            tolerance,
            public_url,
        })
    }
}
