//! Every built-in effect through the crash walk.

use effect::{Definition, Setup};
use serde_json::Value;
use sqlx::Executor;
use testkit::{
    Destination, PgPool, StandIn, crash_walk,
    local::{Mailpit, free_port},
    tools,
};

use super::apis::{self, Api};
use crate::rig::{stripe::*, *};

const SOURCE: &str = "[sources.billing]\nprovider = 'stripe'\nsecrets = ['unused']\n";

fn invoices() -> [Value; 4] {
    [("evt_1", "in_1"), ("evt_2", "in_2"), ("evt_3", "in_1"), ("evt_4", "in_3")]
        .map(|(id, invoice)| invoice_paid(id, invoice))
}

fn customers() -> [Value; 4] {
    [(1, "cus_1"), (2, "cus_1"), (3, "cus_2"), (4, "cus_1")]
        .map(|(time, id)| customer(&format!("evt_{time}"), time, id, &time.to_string()))
}

/// A table in the ledger's database.
struct Table {
    schema: &'static str,
    effect: String,
    query: &'static str,
}

impl Destination for Table {
    async fn reset(&mut self, database: &PgPool) -> String {
        database.execute(self.schema).await.unwrap();
        format!("{SOURCE}{}", self.effect)
    }

    async fn results(&self, database: &PgPool) -> Vec<String> {
        sqlx::query_scalar(self.query).fetch_all(database).await.unwrap()
    }
}

#[tokio::test]
async fn entitlement() {
    let steps = [
        ("created", "a/1", "incomplete"),
        ("updated", "a/1", "active"),
        ("created", "b/1", "active"),
        ("deleted", "b/1", "canceled"),
    ];
    let events = Vec::from_iter(
        (1..)
            .zip(steps)
            .map(|(time, (change, name, status))| subscription(&format!("evt_{time}"), change, time, name, status)),
    );
    let table = Table {
        schema: "",
        effect: ACCESS.into(),
        query: "select grant_id || status from hooklatch_effect_access.grants",
    };
    assert_eq!(crash_walk(::entitlement::define, &events, table).await.unwrap(), ["a/1active", "b/1canceled"]);
}

#[tokio::test]
async fn crm_in_postgres() {
    let table = Table {
        schema: "",
        effect: CONTACTS.into(),
        query: "select fields ->> 'email' from hooklatch_effect_contacts.records",
    };
    assert_eq!(crash_walk(::crm::define, &customers(), table).await.unwrap(), ["3", "4"]);
}

#[tokio::test]
async fn sql() {
    let effect = super::sql::rule("insert into paid values ($1)", "'event.object_id'") + "once_per = 'event.object_id'";
    let table = Table { schema: "create table paid (invoice text)", effect, query: "table paid" };
    assert_eq!(crash_walk(::sql::define, &invoices(), table).await.unwrap(), ["in_1", "in_2", "in_3"]);
}

/// An HTTP API, whose results are its records' values of `field`.
struct Hosted {
    api: Api,
    effect: fn(&Api) -> String,
    field: &'static str,
}

impl Destination for Hosted {
    async fn reset(&mut self, _: &PgPool) -> String {
        self.api.state.lock().unwrap().records.clear();
        format!("{SOURCE}{}", (self.effect)(&self.api))
    }

    async fn results(&self, _: &PgPool) -> Vec<String> {
        self.api
            .state
            .lock()
            .unwrap()
            .records
            .values()
            .map(|record| record[self.field].as_str().unwrap().to_owned())
            .collect()
    }
}

#[tokio::test]
async fn crm_in_hubspot() {
    let hubspot = Hosted {
        api: Api::start(apis::hubspot).await,
        effect: |api| apis::contacts("hubspot", api, ""),
        field: "email",
    };
    assert_eq!(crash_walk(::crm::define, &customers(), hubspot).await.unwrap(), ["3", "4"]);
}

#[tokio::test]
async fn crm_in_salesforce() {
    let salesforce = Hosted {
        api: Api::start(apis::salesforce).await,
        effect: |api| apis::contacts("salesforce", api, ""),
        field: "email",
    };
    assert_eq!(crash_walk(::crm::define, &customers(), salesforce).await.unwrap(), ["3", "4"]);
}

const RECEIPTS: [&str; 3] = ["Receipt in_1", "Receipt in_2", "Receipt in_3"];

#[tokio::test]
async fn email_through_resend() {
    let resend = Hosted {
        api: Api::start(apis::resend).await,
        effect: |api| apis::mail(api, "rate = '1000/s'"),
        field: "subject",
    };
    assert_eq!(crash_walk(email::define, &invoices(), resend).await.unwrap(), RECEIPTS);
}

struct Mailbox(Option<Mailpit>, tempfile::TempDir);

impl Destination for Mailbox {
    async fn reset(&mut self, _: &PgPool) -> String {
        let port = free_port();
        let mailpit =
            self.0.insert(Mailpit::start(&tools(), &self.1.path().join(port.to_string()), port, &[]).await.unwrap());
        format!(
            "{SOURCE}{}",
            MAIL.replace("{ env = \"SMTP_URL\" }", &format!("'smtp://127.0.0.1:{}'", mailpit.smtp_port))
        )
    }

    async fn results(&self, _: &PgPool) -> Vec<String> {
        self.0.as_ref().unwrap().messages().await.unwrap().into_iter().map(|mail| mail.subject).collect()
    }
}

#[tokio::test]
async fn email_through_smtp() {
    assert_eq!(
        crash_walk(email::define, &invoices(), Mailbox(None, tempfile::tempdir().unwrap())).await.unwrap(),
        RECEIPTS
    );
}

struct Receiver {
    server: StandIn,
    is_said_to_deduplicate: bool,
    deduplicates: bool,
}

impl Destination for Receiver {
    async fn reset(&mut self, _: &PgPool) -> String {
        self.server = StandIn::accepting().await;
        let effect = forward(&self.server.url, &format!("deduplicates = {}", self.is_said_to_deduplicate));
        format!("{SOURCE}{effect}once_per = 'event.object_id'\nform = '{{{{ event.object_id }}}}'")
    }

    async fn results(&self, _: &PgPool) -> Vec<String> {
        if self.deduplicates {
            self.server.deduplicated()
        } else {
            self.server.requests().into_iter().map(|request| request.body).collect()
        }
    }
}

async fn walk_http(is_said_to_deduplicate: bool, deduplicates: bool) -> Result<Vec<String>, String> {
    let define: fn(&Setup) -> Option<Definition> = http_effect::define;
    crash_walk(
        define,
        &invoices(),
        Receiver { server: StandIn::accepting().await, is_said_to_deduplicate, deduplicates },
    )
    .await
}

#[tokio::test]
async fn http_to_a_receiver_that_deduplicates() {
    assert_eq!(walk_http(true, true).await.unwrap(), ["in_1", "in_2", "in_3"]);
}

#[tokio::test]
async fn http_to_a_receiver_that_does_not() {
    assert_eq!(walk_http(false, false).await.unwrap(), ["in_1", "in_2", "in_3"]);
}

#[tokio::test]
async fn an_effect_that_wrongly_claims_to_be_repeatable_fails() {
    assert_contains(
        &walk_http(true, false).await.unwrap_err(),
        &["just before the effect records the result", "happened twice"],
    );
}
