//! A source's `identity.*` keys, which replace what its preset says about an event.

use config::Section;
use json::Json;
use rules::{Context, Expression, Lookup};

use crate::{Draft, Request, fingerprint, provider::Identity, time::parse_time};

#[derive(Default)]
pub(crate) struct Overrides {
    id: Option<Id>,
    delivery_id: Option<Expression>,
    event_type: Option<Expression>,
    object_id: Option<Expression>,
    subject: Option<Expression>,
    account: Option<Expression>,
    occurred_at: Option<Expression>,
    version: Option<Expression>,
    pub batch: Option<Expression>,
    pub ignore: Vec<String>,
}

enum Id {
    Expression(Expression),
    /// Only when asked for: two real events can have equal bodies.
    BodyHash,
}

impl Overrides {
    pub fn read(source: &Section, needs_id: bool) -> Self {
        let section = source.section("identity");
        let expression = |key| Expression::over_request(&section, key);
        let (has_id, is_hashed) = (section.has("event_id"), section.optional("hash_body") == Some(true));
        if has_id && is_hashed {
            section.fault("hash_body", "the event's ID is given twice", "remove this or `event_id`");
        } else if needs_id && !has_id && !is_hashed {
            let fix =
                "add `identity.event_id = \"body.id\"`, or `identity.hash_body = true` if equal bodies are one event";
            section.fault("event_id", "is missing", fix);
        }
        let ignore = section.optional::<Vec<String>>("ignore").unwrap_or_default();
        Self {
            id: expression("event_id").map(Id::Expression).or(is_hashed.then_some(Id::BodyHash)),
            delivery_id: expression("delivery_id"),
            event_type: expression("event_type"),
            object_id: expression("object_id"),
            subject: expression("subject"),
            account: expression("account"),
            occurred_at: expression("occurred_at"),
            version: expression("version"),
            batch: expression("batch"),
            ignore: ignore.iter().map(|path| path.strip_prefix("body.").unwrap_or(path).to_owned()).collect(),
        }
    }

    /// What event keys depend on, for `migrate` to guard.
    pub fn key_facts(&self) -> [(&'static str, String); 2] {
        let preset = || "the preset's".to_owned();
        let id = self.id.as_ref().map_or_else(preset, |id| match id {
            Id::Expression(expression) => expression.normalized(),
            Id::BodyHash => format!("a hash of the body without [{}]", self.ignore.join(", ")),
        });
        [
            ("identity.event_id", id),
            ("identity.account", self.account.as_ref().map_or_else(preset, Expression::normalized)),
        ]
    }

    pub fn context(document: Json, request: &Request) -> Context {
        let headers = request.headers.keys().filter_map(|name| Some((name.as_str(), request.header(name.as_str())?)));
        Context::of_request(document, headers)
    }

    /// `context` is the event's, and is made only if an expression needs it.
    pub fn apply(&self, identity: &mut Identity, event: Json, ignored: &[&str], context: impl FnOnce() -> Context) {
        let context = std::cell::LazyCell::new(context);
        if let Some(id) = &self.id {
            let id = match id {
                Id::Expression(expression) => expression.identifier(&context),
                Id::BodyHash => Ok(hex::encode(fingerprint::of_identity(event, ignored))),
            };
            let failure = id.as_ref().err().map(|error| format!("the event has no ID: {error}"));
            (identity.id, identity.qualifier) = (id.ok(), None);
            identity.unexpected = identity.unexpected.take().or(failure);
        }
        for (expression, field) in [
            (&self.delivery_id, &mut identity.delivery_id),
            (&self.event_type, &mut identity.event_type),
            (&self.object_id, &mut identity.object_id),
            (&self.subject, &mut identity.subject),
            (&self.account, &mut identity.account),
        ] {
            if let Some(expression) = expression {
                *field = expression.identifier(&context).ok();
            }
        }
        if let Some(time) = &self.occurred_at {
            identity.occurred_at = time.identifier(&context).ok().as_deref().and_then(parse_time);
        }
        if let Some(version) = &self.version {
            identity.version = version.position(&context).ok();
        }
    }

    /// Gives a new ID and time, where their expressions are plain enough to be written to.
    pub fn refresh(&self, draft: &mut Draft) {
        let (unique, now) = (draft.unique.clone(), draft.now.to_string());
        if let Some(Id::Expression(id)) = &self.id {
            write(draft, id, |index| format!("{unique}{index}"));
        }
        if let Some(time) = &self.occurred_at {
            write(draft, time, |_| now.clone());
        }
    }
}

fn write(draft: &mut Draft, expression: &Expression, value: impl Fn(usize) -> String) {
    match expression.first_lookup() {
        Some(Lookup::Header(name)) => draft.set_header(&name, &value(0)),
        Some(Lookup::Body(path)) => draft.set_each(&Vec::from_iter(path.iter().map(String::as_str)), value),
        None => {}
    }
}
