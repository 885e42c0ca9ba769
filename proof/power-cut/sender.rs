//! Sends paid invoices as Stripe does: each again and again until the answer is 200, and some once more after that.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use anyhow::ensure;
use futures_util::future::try_join_all;
use hooklatch_proof::Connection;
use serde_json::json;
use tokio::time::{sleep, timeout};

const CONNECTIONS: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// Each connection waits up to this long between events, which gives some 120 events a second in all.
const PAUSE: Duration = Duration::from_millis(500);

/// An invoice and its event are both made from one number, which is also the amount.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Invoice(pub u64);

impl Invoice {
    pub fn id(self) -> String {
        format!("in_{}", self.0)
    }

    pub fn event(self) -> String {
        format!("evt_{}", self.0)
    }

    pub fn has_receipt(self) -> bool {
        self.0.is_multiple_of(10)
    }

    fn body(self, created: u64) -> String {
        let invoice = json!({ "id": self.id(), "amount_paid": self.0, "metadata": { "receipt": self.has_receipt() } });
        let event = json!({
            "id": self.event(), "object": "event", "type": "invoice.paid", "created": created, "livemode": true,
            "data": { "object": invoice }
        });
        event.to_string()
    }
}

#[derive(Default)]
pub struct Sender {
    /// The invoices that were answered 200.
    pub accepted: RefCell<BTreeSet<Invoice>>,
    /// Requests that are waiting for their answer now.
    pub in_flight: Cell<u64>,
    /// Requests that got 503 or no answer.
    pub refused: Cell<u64>,
    /// Deliveries of an event that had already been answered 200.
    pub repeated: Cell<u64>,
    made: Cell<u64>,
    /// No new event is made once there are this many.
    allowed: Cell<u64>,
    is_stopping: Cell<bool>,
}

impl Sender {
    /// Ends after `stop`, once every event that was begun has been answered 200.
    pub async fn run(&self, port: u16) -> anyhow::Result<()> {
        let created = hooklatch_proof::now() as u64;
        try_join_all((0..CONNECTIONS).map(|_| self.send_all(port, created))).await.map(drop)
    }

    /// Lets it make `more` new events from now on, and then wait. Retries always go on.
    pub fn allow(&self, more: u64) {
        self.allowed.set(self.made.get().saturating_add(more));
    }

    pub fn stop(&self) {
        self.is_stopping.set(true);
    }

    pub fn count(&self) -> u64 {
        self.accepted.borrow().len() as u64
    }

    /// One delivery in ten repeats one of the last 500 events, so some events arrive both before a cut and after it.
    fn next(&self) -> Invoice {
        let earlier = self.accepted.borrow().iter().nth_back(rand::random_range(0..500)).copied();
        if let Some(invoice) = earlier.filter(|_| rand::random_bool(0.1)) {
            self.repeated.update(|count| count + 1);
            return invoice;
        }
        self.made.update(|count| count + 1);
        Invoice(self.made.get())
    }

    async fn send_all(&self, port: u16, created: u64) -> anyhow::Result<()> {
        let mut connection = None;
        while !self.is_stopping.get() {
            if self.made.get() >= self.allowed.get() {
                sleep(PAUSE.mul_f64(rand::random())).await;
                continue;
            }
            let invoice = self.next();
            while !self.attempt(port, &mut connection, &invoice.body(created)).await? {
                self.refused.update(|count| count + 1);
                sleep(RETRY_AFTER).await;
            }
            self.accepted.borrow_mut().insert(invoice);
            sleep(PAUSE.mul_f64(rand::random())).await;
        }
        Ok(())
    }

    /// Whether the answer was 200. Only then is the connection kept.
    async fn attempt(&self, port: u16, connection: &mut Option<Connection>, body: &str) -> anyhow::Result<bool> {
        let post = async {
            let mut open = match connection.take() {
                Some(open) => open,
                None => Connection::open(port).await?,
            };
            anyhow::Ok((open.deliver(body.as_bytes()).await?, open))
        };
        self.in_flight.update(|count| count + 1);
        let answer = timeout(TIMEOUT, post).await;
        self.in_flight.update(|count| count - 1);
        let Ok(Ok((status, open))) = answer else { return Ok(false) };
        ensure!(matches!(status, 200 | 503), "a signed delivery was answered with {status}");
        *connection = (status == 200).then_some(open);
        Ok(status == 200)
    }
}
