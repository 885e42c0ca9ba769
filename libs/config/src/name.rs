use toml::Value;

use crate::{Section, Setting};

const RULE: &str = "a name of 1 to 40 letters, digits, `-` and `_`";

/// A name that is safe in a URL, a subject, a topic and a metric label.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(pub String);

impl Name {
    fn new(text: &str) -> Option<Self> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        ((1..=40).contains(&text.len()) && text.bytes().all(allowed)).then(|| Self(text.to_owned()))
    }
}

impl Setting for Name {
    fn expected() -> String {
        RULE.to_owned()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        Self::new(value.as_str()?)
    }
}

/// Something that can be renamed without changing the keys made from its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Named {
    /// What it is called now.
    pub name: String,
    /// The name that goes into keys: `was`, if the file gives it.
    pub key: String,
}

impl<'a> Section<'a> {
    /// Pairs `name` with the former name under the key `was`.
    pub fn named(&self, name: &str, was: &str) -> Named {
        let key = self.optional::<Name>(was).map_or_else(|| name.to_owned(), |was| was.0);
        Named { name: name.to_owned(), key }
    }

    /// The tables under `key`, such as `[sources.billing]`, each with its name.
    pub fn named_sections(&self, key: &str) -> Vec<(Named, Section<'a>)> {
        let parent = self.section(key);
        let mut found: Vec<(Named, Section)> = Vec::new();
        for name in parent.keys() {
            if Name::new(name).is_none() {
                parent.fault(name, "this name cannot be used", format_args!("use {RULE}"));
            }
            let section = parent.section(name);
            let named = section.named(name, "was");
            // Schemas and consumers are named after these, where letter case and `-` or `_` make no difference.
            let plain = |named: &Named| named.key.to_lowercase().replace('-', "_");
            if let Some((other, _)) = found.iter().find(|(other, _)| plain(other) == plain(&named)) {
                let problem = format!("it would share its records with `{}`", other.name);
                parent.fault(name, problem, "give the two clearly different names, also in `was`");
            }
            found.push((named, section));
        }
        found
    }

    /// The names in an optional list, such as `retired_sources`.
    pub fn names(&self, key: &str) -> Vec<String> {
        if self.is_empty_list(key) {
            return Vec::new();
        }
        self.optional::<Vec<Name>>(key).into_iter().flatten().map(|name| name.0).collect()
    }
}
