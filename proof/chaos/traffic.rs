//! What the provider sends, from a seed: events, and their deliveries twice, late, out of order and changed.

use std::collections::{BTreeMap, HashMap};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// A subscription's period ends this long after 1970, plus its event's value.
pub const PERIODS: u64 = 4_000_000_000;

/// So many customers, and as many subscriptions, are changing at any time.
const CHANGING: usize = 200;

/// One line of the sender's log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delivery {
    pub event: String,
    pub kind: Kind,
    pub route: Route,
    pub object: String,
    /// Orders the events of one object.
    pub position: u64,
    /// What the destination should show: an amount, a name, or the end of a period.
    pub value: u64,
    /// The rules that were in force when the event was made.
    pub generation: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Invoice,
    Customer,
    Subscription,
    Cancellation,
    /// The shop's own event, which goes through the outbox.
    Order,
    /// It starts the chain of three steps.
    Failure,
    /// It cancels that chain's last step.
    Void,
    /// No rule wants it.
    Other,
}

/// Which remote effect an object has beside its transactional one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    None,
    Mail,
    Keyed,
    Plain,
    /// It would get a mail, but its key has been imported.
    Imported,
    Ordered,
    HubSpot,
    Salesforce,
}

pub struct Traffic {
    random: StdRng,
    /// The share of objects for each remote effect.
    remote: f64,
    made: u64,
    /// By the event before which they go, and then by a number of their own.
    waiting: BTreeMap<(u64, u64), Delivery>,
    /// Each object's number, and how many events it has had.
    customers: [(u64, u64); CHANGING],
    subscriptions: [(u64, u64); CHANGING],
    last_invoice: Option<Delivery>,
    /// By event, the invoices that have a remote effect.
    pub invoices: HashMap<String, String>,
}

impl Traffic {
    pub fn new(seed: u64, remote: f64) -> Self {
        let (random, objects) = (StdRng::seed_from_u64(seed), [(0, 0); CHANGING]);
        let (waiting, last_invoice, invoices) = Default::default();
        Self { random, remote, made: 0, waiting, customers: objects, subscriptions: objects, last_invoice, invoices }
    }

    pub fn next(&mut self, generation: u32) -> Delivery {
        loop {
            if let Some(due) = self.waiting.first_entry().filter(|first| first.key().0 <= self.made) {
                return due.remove();
            }
            self.made += 1;
            let event = self.event(generation);
            if event.kind == Kind::Invoice && event.route != Route::None {
                self.invoices.insert(event.event.clone(), event.object.clone());
            }
            let due = self.made + self.delay();
            if self.random.random_bool(0.01) && event.kind != Kind::Order {
                let changed = Delivery { value: event.value + 500_000_000, ..event.clone() };
                self.schedule(due, changed);
            }
            while self.random.random_bool(0.2) {
                self.schedule(due, event.clone());
            }
            self.waiting.insert((due, self.random.random()), event);
        }
    }

    fn schedule(&mut self, after: u64, copy: Delivery) {
        let due = after + self.delay();
        self.waiting.insert((due, self.random.random()), copy);
    }

    /// In events. Many copies race each other, and some come after all of their object's later events.
    fn delay(&mut self) -> u64 {
        let most = [0, 0, 0, 20, 20, 500, 5000][self.random.random_range(0..7)];
        self.random.random_range(0..=most)
    }

    fn event(&mut self, generation: u32) -> Delivery {
        let number = self.made;
        let route = |object, routes: &[Route]| {
            let lot = hooklatch_proof::scramble(object) as f64 / u64::MAX as f64 / self.remote;
            routes.get(lot as usize).copied().unwrap_or(Route::None)
        };
        let new = |kind, route, object, position| Delivery {
            event: format!("evt_{number}"),
            kind,
            route,
            object,
            position,
            value: number,
            generation,
        };
        match (self.random.random_range(0..100), &self.last_invoice) {
            // Two events for one fact.
            (..4, Some(invoice)) => Delivery { event: format!("evt_{number}"), ..invoice.clone() },
            (..40, _) => {
                let route = route(number, &[Route::Mail, Route::Keyed, Route::Plain]);
                self.last_invoice.insert(new(Kind::Invoice, route, format!("in_{number}"), 0)).clone()
            }
            (..68, _) => {
                let (customer, position, _) = advance(&mut self.customers, number, &mut self.random);
                new(
                    Kind::Customer,
                    route(customer, &[Route::HubSpot, Route::Salesforce]),
                    format!("cus_{customer}"),
                    position,
                )
            }
            (..95, _) => {
                let (subscription, position, is_last) = advance(&mut self.subscriptions, number, &mut self.random);
                let kind = if is_last && subscription % 2 == 0 { Kind::Cancellation } else { Kind::Subscription };
                new(kind, route(subscription, &[Route::Ordered]), format!("sub_{subscription}"), position)
            }
            (..97, _) => new(Kind::Order, Route::None, format!("order_{number}"), 0),
            _ => new(Kind::Other, Route::None, format!("ch_{number}"), 0),
        }
    }
}

/// Picks an object for the event `number`. Gives it, the event's position, and whether that is its last.
fn advance(objects: &mut [(u64, u64)], number: u64, random: &mut StdRng) -> (u64, u64, bool) {
    let slot = &mut objects[random.random_range(0..objects.len())];
    let (object, position) = if slot.1 == 0 { (number, 1) } else { (slot.0, slot.1 + 1) };
    let is_last = random.random_bool(0.2);
    *slot = (object, if is_last { 0 } else { position });
    (object, position, is_last)
}

impl Delivery {
    pub fn source(&self) -> &'static str {
        if self.route == Route::None { "billing" } else { "remote" }
    }

    /// The person whom it is about.
    pub fn subject(&self) -> String {
        if self.kind == Kind::Customer { self.object.clone() } else { format!("cus_{}", self.object) }
    }

    /// `start` is when the first event of every object occurred. Stripe changes `pending_webhooks` between retries.
    pub fn body(&self, start: u64, attempt: u32) -> Value {
        let Self { event, object: id, route, value, generation, .. } = self;
        let subscription = |status| {
            let item = json!({ "price": { "id": "price_pro" }, "current_period_end": PERIODS + value });
            json!({ "id": id, "customer": self.subject(), "status": status, "items": { "data": [item] } })
        };
        let (kind, mut object) = match self.kind {
            Kind::Invoice => ("invoice.paid", json!({ "id": id, "customer": self.subject(), "amount_paid": value })),
            Kind::Customer => {
                ("customer.updated", json!({ "id": id, "object": "customer", "name": value.to_string() }))
            }
            Kind::Subscription => ("customer.subscription.updated", subscription("active")),
            Kind::Cancellation => ("customer.subscription.deleted", subscription("canceled")),
            Kind::Failure => ("invoice.payment_failed", json!({ "id": id })),
            Kind::Void => ("invoice.voided", json!({ "id": id })),
            Kind::Other => ("charge.succeeded", json!({ "id": id, "amount": value })),
            Kind::Order => return json!({ "id": id, "amount": value }),
        };
        object["metadata"] = json!({ "route": route, "generation": generation, "value": value });
        json!({
            "id": event, "object": "event", "type": kind, "created": start + self.position, "livemode": true,
            "pending_webhooks": attempt, "data": { "object": object }
        })
    }
}
