//! Keys are stored in users' ledgers. A change to how one is made would run past work again.

use ring::digest::{Context, SHA256};

use crate::{EffectKey, EventKey, ResourceKey, SubjectKey};

/// The first 128 bits of a SHA-256. As a UUID it is PostgreSQL's cheapest index entry of that width.
pub type Key = uuid::Uuid;

/// Hashes length-prefixed parts, so that no separator can make two different lists collide.
#[derive(Clone)]
pub struct KeyBuilder(Context);

impl KeyBuilder {
    /// `purpose` keeps keys of different kinds apart.
    pub fn new(purpose: &str) -> Self {
        Self(Context::new(&SHA256)).part(purpose)
    }

    pub fn part(mut self, part: impl AsRef<[u8]>) -> Self {
        let part = part.as_ref();
        self.0.update(&(part.len() as u64).to_be_bytes());
        self.0.update(part);
        self
    }

    pub fn finish(self) -> Key {
        Key::from_slice(&self.0.finish().as_ref()[..16]).expect("16 bytes")
    }
}

/// The names of a source as they go into keys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    pub environment: String,
    pub tenant: String,
    pub provider: String,
    pub source: String,
}

impl Scope {
    pub fn event_key(&self, account: &str, event_id: &str) -> EventKey {
        self.begin("event").part(&self.source).part(account).part(event_id).finish().into()
    }

    /// Leaves the source out, so that two sources of one tenant share their actions.
    pub fn effect_key(&self, account: &str, effect: &str, rule: (&str, u32), once_per: &str, item: &str) -> EffectKey {
        let (rule, version) = rule;
        let rule = self.begin("action").part(account).part(effect).part(rule).part(version.to_be_bytes());
        rule.part(once_per).part(item).finish().into()
    }

    /// Leaves the rule out too, so that all of an effect's rules order their work on a resource together.
    pub fn resource_key(&self, account: &str, effect: &str, resource: &str) -> ResourceKey {
        let tenant = KeyBuilder::new("resource").part(&self.environment).part(&self.tenant);
        tenant.part(account).part(effect).part(resource).finish().into()
    }

    /// For a resource that all tenants and accounts write to.
    pub fn shared_resource_key(&self, effect: &str, resource: &str) -> ResourceKey {
        KeyBuilder::new("shared resource").part(&self.environment).part(effect).part(resource).finish().into()
    }

    pub fn subject_key(&self, subject: &str) -> SubjectKey {
        self.begin("subject").part(subject).finish().into()
    }

    fn begin(&self, purpose: &str) -> KeyBuilder {
        KeyBuilder::new(purpose).part(&self.environment).part(&self.tenant).part(&self.provider)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope(source: &str) -> Scope {
        Scope {
            environment: "production".into(),
            tenant: "shop".into(),
            provider: "stripe".into(),
            source: source.into(),
        }
    }

    /// The expected values were computed apart from this code, with Python's hashlib.
    #[test]
    fn keys_never_change() {
        let scope = scope("billing");
        assert_eq!(scope.event_key("", "evt_1").to_string(), "0a9f5483-5326-af7b-e465-6574657cc2d2");
        assert_eq!(
            scope.effect_key("", "mail", ("receipt", 1), "in_1", "").to_string(),
            "631f294f-a6e2-212b-956c-eb6af4f24d62"
        );
        assert_eq!(scope.resource_key("", "access", "sub_1").to_string(), "8f3e1d13-136d-4cec-d0dd-aac1f0dc662c");
    }

    #[test]
    fn moving_a_boundary_changes_the_key() {
        assert_ne!(scope("a").event_key("b", "c"), scope("a").event_key("", "bc"));
    }

    #[test]
    fn sources_of_one_tenant_share_actions_but_not_events() {
        let action = |source| scope(source).effect_key("", "mail", ("receipt", 1), "in_1", "");
        assert_eq!(action("old"), action("new"));
        assert_ne!(scope("old").event_key("", "evt_1"), scope("new").event_key("", "evt_1"));
    }
}
