use std::{borrow::Cow, collections::BTreeMap, sync::Arc, time::Duration};

use config::{Id, Name, Named, Secret, Section, Size};
use envelope::{Envelope, Scope};

use crate::{Api, Feed, overrides::Overrides, presets, provider::Provider, signature::Credential};

const TOLERANCE: Duration = Duration::from_secs(300);

/// One configured endpoint of one provider: a table under `[sources]`.
pub struct Source {
    pub name: String,
    pub tenant: String,
    pub scope: Scope,
    pub max_body: usize,
    pub api: Option<Api>,
    /// After how long without a delivery something must be wrong.
    pub silent_after: Option<Duration>,
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) secrets: Vec<Secret<Credential>>,
    pub(crate) tolerance: Duration,
    pub(crate) public_url: String,
    pub(crate) accounts: Option<Vec<String>>,
    pub(crate) overrides: Overrides,
    /// Only for an effect's facts, which can be of any tenant: each tenant's name in the file, by its name in keys.
    tenants: Option<BTreeMap<String, String>>,
}

/// Reads a configured URL. The error says what to write.
pub fn parse_url(text: &str) -> Result<url::Url, String> {
    let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| "write a URL that starts with https:// or http://".into())
}

/// The environment and its sources.
#[derive(Clone)]
pub struct Sources {
    pub environment: Named,
    pub retired: Vec<String>,
    all: Vec<Arc<Source>>,
    /// `effects.NAME`, for each effect. Only rules can name these.
    facts: Vec<Arc<Source>>,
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
        let (all, glance) = (Vec::from_iter(sections.iter().filter_map(read)), root.glance_at_root());
        let of_effect = |(name, _): &(Named, Section)| Source::of_facts(name, &environment.key, &all).into();
        Self {
            retired: root.names("retired_sources"),
            facts: glance.named_sections("effects").iter().map(of_effect).collect(),
            all,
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

    /// The sources and the effects' facts.
    pub fn with_facts(&self) -> impl Iterator<Item = &Arc<Source>> {
        self.all.iter().chain(&self.facts)
    }

    /// The same as [`Sources::refer`], where `name` may also be an effect's facts.
    pub fn refer_with_facts(&self, section: &Section, key: &str, name: &str) -> Option<Arc<Source>> {
        self.refer_among(section, key, name, &self.facts)
    }

    fn refer_among(&self, section: &Section, key: &str, name: &str, facts: &[Arc<Source>]) -> Option<Arc<Source>> {
        let known = self.declared.iter().chain(facts.iter().map(|facts| &facts.name));
        if !known.clone().any(|known| known == name) {
            section.unknown(key, name, known.map(String::as_str));
        }
        self.all.iter().chain(facts).find(|source| source.name == name).cloned()
    }

    /// The source that a command names. The error lists those that there are.
    pub fn require(&self, name: &str) -> Result<&Arc<Source>, String> {
        self.get(name)
            .ok_or_else(|| format!("there is no source {name:?}; the sources are: {}", self.declared.join(", ")))
    }

    /// The source that `name`, given under `key`, refers to.
    pub fn refer(&self, section: &Section, key: &str, name: &str) -> Option<Arc<Source>> {
        self.refer_among(section, key, name, &[])
    }
}

impl Source {
    /// The name of the source that an effect's facts come from.
    pub fn facts_of(effect: &str) -> String {
        format!("effects.{effect}")
    }

    pub fn is_facts(&self) -> bool {
        self.tenants.is_some()
    }

    /// The names that go into the keys for one of its events. A fact has the tenant and provider of its cause.
    pub fn scope_of(&self, event: &Envelope) -> Cow<'_, Scope> {
        let inherited =
            || Scope { tenant: event.tenant.clone(), provider: event.provider.clone(), ..self.scope.clone() };
        if self.is_facts() { Cow::Owned(inherited()) } else { Cow::Borrowed(&self.scope) }
    }

    /// The name in the file of the tenant of one of its events.
    pub fn tenant_of<'a>(&'a self, event: &'a Envelope) -> &'a str {
        self.tenants.as_ref().map_or(&self.tenant, |tenants| tenants.get(&event.tenant).unwrap_or(&event.tenant))
    }

    /// It takes no requests, as a polling source does not.
    fn of_facts(effect: &Named, environment: &str, sources: &[Arc<Self>]) -> Self {
        let (tenant, provider, source) = (String::new(), String::new(), Self::facts_of(&effect.key));
        Self {
            name: Self::facts_of(&effect.name),
            tenant: String::new(),
            scope: Scope { environment: environment.to_owned(), tenant, provider, source },
            max_body: 0,
            api: None,
            silent_after: None,
            provider: Arc::new(presets::Poll),
            secrets: Vec::new(),
            tolerance: TOLERANCE,
            public_url: String::new(),
            accounts: None,
            overrides: Overrides::default(),
            tenants: Some(sources.iter().map(|source| (source.scope.tenant.clone(), source.tenant.clone())).collect()),
        }
    }

    /// Whether its API can be asked for one object, and for every subscription.
    pub fn can_read_objects(&self) -> bool {
        self.api.as_ref().is_some_and(|api| matches!(api.feed, Feed::Stripe | Feed::Paddle))
    }

    /// What this source's keys depend on, beside its name.
    pub fn key_facts(&self) -> BTreeMap<String, String> {
        let own = [("tenant", self.scope.tenant.clone()), ("provider", self.scope.provider.clone())];
        own.into_iter().chain(self.overrides.key_facts()).map(|(fact, value)| (fact.to_owned(), value)).collect()
    }

    /// How long after an event its provider may still send it again, by itself or when asked.
    pub fn resend_window(&self) -> Duration {
        let days = match self.scope.provider.as_str() {
            "paddle" | "standard-webhooks" | "hmac" => 90,
            "stripe" | "semitexa" => 30,
            _ => 7,
        };
        Duration::from_secs(days * 86_400)
    }

    pub fn lists_accounts(&self) -> bool {
        self.accounts.is_some()
    }

    /// The URL that the provider signs, without a query, if it signs one.
    pub fn signed_url(&self) -> Option<&str> {
        self.public_url.split('?').next().filter(|_| self.provider.signs_url())
    }

    fn read(section: &Section, name: &Named, environment: &str) -> Option<Self> {
        let tenant = match section.optional::<Name>("tenant") {
            Some(tenant) => section.named(&tenant.0, "tenant_was"),
            None => Named { name: name.name.clone(), ..section.named(&name.key, "tenant_was") },
        };
        let tolerance = section.optional("tolerance").unwrap_or(TOLERANCE);
        let public_url = section.optional::<String>("public_url");
        let accounts =
            section.optional::<Vec<Id>>("accounts").map(|accounts| accounts.into_iter().map(|Id(id)| id).collect());

        let Some((kind, provider)) = presets::read(section) else {
            section.skip();
            return None;
        };
        let overrides = Overrides::read(section, !provider.knows_identity());
        let max_body = section.optional("max_body").map_or(provider.max_body(), |Size(bytes)| bytes as usize);
        if max_body > provider.max_body() {
            section.fault(
                "max_body",
                "is above what hooklatch takes",
                format_args!("write \"{} KiB\" or less", provider.max_body() >> 10),
            );
        }
        let fix =
            format!("give the URL as the provider has it, such as \"https://hooks.example.com/hooks/{}\"", name.name);
        match public_url.as_deref().map(parse_url) {
            None if provider.signs_url() => {
                section.fault("public_url", "is missing, and this provider signs the URL", fix)
            }
            Some(Err(_)) => section.fault("public_url", "is not a URL", fix),
            _ => {}
        }
        // Twilio reads its retry settings from the fragment, and leaves that out of what it signs.
        let public_url = public_url.unwrap_or_default().split('#').next().unwrap_or_default().to_owned();

        let api = Api::read(section, kind);
        let reader = provider.clone();
        let silent_after = section.optional("silent_after");
        let secrets = match kind {
            "poll" => Vec::new(),
            _ => section.secrets("secrets", move |secret| reader.credential(secret))?,
        };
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
            api,
            silent_after,
            provider,
            secrets,
            tolerance,
            public_url,
            accounts,
            overrides,
            tenants: None,
        })
    }
}
