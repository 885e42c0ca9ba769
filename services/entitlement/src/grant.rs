//! What an event changes, in terms that no longer depend on its provider.

use std::{collections::BTreeMap, fmt};

use effect::{
    Action, Event, PlanError, Section,
    jiff::Timestamp,
    json::Json,
    rules::{Error, parse_time},
};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Change {
    Grant(Grant),
    Link(Link),
}

/// The state of one subscription or purchase.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub tenant: String,
    pub id: String,
    pub customer: Option<String>,
    pub subject: Option<String>,
    pub status: String,
    pub active: bool,
    pub items: Vec<String>,
    /// The `items` of each line that can be refunded alone, by the line's ID.
    pub lines: Option<BTreeMap<String, Vec<String>>>,
    pub period_start: Option<Timestamp>,
    pub period_end: Option<Timestamp>,
    pub note: Option<String>,
}

/// The user's own ID for a subscription or a customer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Link {
    pub tenant: String,
    pub target: String,
    pub subject: String,
}

/// The names under which the user puts things in Stripe's `metadata` or Paddle's `custom_data`.
#[derive(Clone)]
pub(crate) struct Metadata {
    pub subject: Option<String>,
    pub item: String,
    /// A connected account chooses its own product IDs and metadata, so it could otherwise name the platform's.
    pub trusts_accounts: bool,
}

impl Metadata {
    pub fn read(effect: &Section) -> Self {
        Self {
            subject: effect.optional("subject_metadata"),
            item: effect.optional("item_metadata").unwrap_or_else(|| "price".into()),
            trusts_accounts: false,
        }
    }

    pub fn subject(&self, metadata: Json) -> Option<String> {
        metadata.get(self.subject.as_ref()?).as_id()
    }

    pub fn items(&self, metadata: Json) -> Vec<String> {
        metadata
            .get(&self.item)
            .as_id()
            .iter()
            .flat_map(|list| list.split(','))
            .map(|item| item.trim().to_owned())
            .collect()
    }
}

impl fmt::Display for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {}, {}", self.subject.as_deref().unwrap_or_default(), self.item, self.trusts_accounts)
    }
}

impl Grant {
    pub fn new(event: &Event, id: String, status: &str) -> Self {
        Self { tenant: event.tenant.to_owned(), id, status: status.to_owned(), ..Self::default() }
    }

    /// The end of a purchase, whether or not that has been seen.
    pub fn revoked(event: &Event, id: Option<String>, status: &str) -> Vec<Action<Change>> {
        Vec::from_iter(id.map(|id| Self::new(event, id, status).into_action(true)))
    }

    /// `paths` are where the event should have had the prices, and the end of the period.
    pub fn subscription(mut self, terminal: bool, paths: (&str, &str)) -> Result<Vec<Action<Change>>, PlanError> {
        // While a subscription is past due, the provider is still trying to collect.
        self.active = !terminal && matches!(self.status.as_str(), "active" | "trialing" | "past_due");
        if self.active && self.items.is_empty() {
            return Err(missing(paths.0));
        }
        // The customer has paid, so this must not keep them out. It only leaves the end to a later event.
        if self.active && self.period_end.is_none() {
            self.note = Some(format!("it does not expire by itself, because {}", missing(paths.1)));
        }
        Ok(vec![self.into_action(terminal)])
    }

    pub fn into_action(mut self, terminal: bool) -> Action<Change> {
        self.items.sort();
        self.items.dedup();
        let id = self.id.clone();
        Action::new(Change::Grant(self)).resource(id).terminal(terminal)
    }
}

pub(crate) fn missing(path: &str) -> PlanError {
    Error(format!("{path} is missing"))
}

/// A zero is a field that was never set, not a day in 1970.
pub(crate) fn time(value: Json) -> Option<Timestamp> {
    parse_time(&value.as_id()?).filter(|time| *time > Timestamp::UNIX_EPOCH)
}
