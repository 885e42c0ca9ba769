//! The story of `make run`: what Stripe might really send for one new customer, and what came of it.
//! Everything shown is read back from the ledgers and the mailbox.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use comfy_table::{ContentArrangement, Table, presets};
use jiff::Timestamp;
use ledger::Ledger;
use local::Mailpit;
use providers::Draft;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Value, json};

use crate::{send, serve::Addresses, settings::Settings};

const SOURCE: &str = "billing";
const EFFECTS: [&str; 3] = ["access", "contacts", "mail"];

struct Step {
    what: &'static str,
    event: Value,
    /// The inbox's verdict, then what the effects should make of it.
    expected: (&'static str, &'static str),
}

/// Every run has its own IDs, so the story can be told again on the same data.
fn steps(run: &str) -> Vec<Step> {
    let now = Timestamp::now().as_second();
    let event = |number: u32, kind: &str, age: i64, object: Value| {
        let id = format!("evt_{run}{number}");
        json!({ "id": id, "object": "event", "type": kind, "created": now - age, "livemode": false, "data": { "object": object } })
    };
    let (customer, email) = (format!("cus_{run}"), format!("{run}@example.com"));
    let item = json!({ "price": { "id": "price_pro" }, "current_period_end": now + 30 * 86_400 });
    let subscription = |status| json!({ "id": format!("sub_{run}"), "customer": customer, "status": status, "items": { "data": [item] } });
    let paid = |number, amount| {
        let invoice =
            json!({ "id": format!("in_{run}"), "customer_email": email, "amount_paid": amount, "currency": "usd" });
        event(number, "invoice.paid", 20, invoice)
    };
    let unpaid = json!({ "id": format!("in_{run}"), "customer_email": email, "amount_due": 1500, "currency": "usd" });
    let nameless = json!({ "id": format!("in_{run}b"), "customer_email": null, "amount_paid": 900, "currency": "usd" });
    let step = |what, event, expected| Step { what, event, expected };
    vec![
        step(
            "a new customer",
            event(1, "customer.created", 40, json!({ "id": customer, "email": email })),
            ("first", "contacts: done"),
        ),
        step(
            "subscription is active",
            event(3, "customer.subscription.updated", 20, subscription("active")),
            ("first", "access: done"),
        ),
        step("a payment fails", event(7, "invoice.payment_failed", 25, unpaid), ("first", "mail: pending")),
        step("invoice paid", paid(4, 1500), ("first", "mail: done")),
        step("the same again", paid(4, 1500), ("duplicate", "nothing")),
        step("and again", paid(4, 1500), ("duplicate", "nothing")),
        step(
            "late: still incomplete",
            event(2, "customer.subscription.created", 30, subscription("incomplete")),
            ("first", "access: stale"),
        ),
        step("same ID, other amount", paid(4, 99_900), ("changed", "nothing: quarantined")),
        step("new ID, same invoice", paid(5, 1500), ("first", "mail: same_action")),
        step("an invoice with no address", event(6, "invoice.paid", 10, nameless), ("first", "mail: dead")),
    ]
}

pub async fn tell(settings: &Settings, addresses: &Addresses, mailpit: Option<&Mailpit>) -> anyhow::Result<()> {
    let (source, ingress) =
        settings.shared.sources.get(SOURCE).zip(addresses.ingress).context("it needs the source `billing`")?;
    let mailpit = mailpit.context("it sends mail, so it needs the private mailbox")?;
    let ledger = |name| anyhow::Ok((name, settings.effect(name)?.consumer()?.ledger));
    let ledgers = Ledgers {
        inbox: settings.inbox()?.ledger,
        effects: EFFECTS.map(ledger).into_iter().collect::<Result<_, _>>()?,
    };

    let run = Alphanumeric.sample_string(&mut rand::rng(), 5).to_lowercase();
    let (steps, client) = (steps(&run), local::http_client());
    let (mut table, mut wrong) = (Table::new(), Vec::new());
    table.load_style(presets::UTF8_HORIZONTAL_ONLY).set_header(["What came in", "Event", "Inbox", "What happened"]);
    table.set_content_arrangement(ContentArrangement::Dynamic).set_width(118);
    for (index, Step { what, event, expected }) in steps.iter().enumerate() {
        let draft = Draft::new(event.to_string().into(), Default::default(), Timestamp::now(), String::new());
        let status = send::post(&client, send::local_url(ingress), source.clone(), draft).await?;
        ensure!(status.is_success(), "ingress answered {status}");

        let id = event["id"].as_str().unwrap_or_default();
        let earlier = steps[..index].iter().filter(|step| step.event["id"] == id).count();
        let (verdict, happened) = ledgers.wait_for(id, earlier).await?;
        if verdict != expected.0 || !happened.starts_with(expected.1) {
            wrong.push(format!("\"{what}\" should be {}, {}", expected.0, expected.1));
        }
        table.add_row([*what, &format!("{id}\n{}", event["type"].as_str().unwrap_or_default()), &verdict, &happened]);
    }
    println!("\n{}\n", table.trim_fmt());

    let (customer, email) = (format!("cus_{run}"), format!("{run}@example.com"));
    let access =
        read(&ledgers.effects[0].1, "select feature from {schema}.entitlements where subject = $1", &customer).await?;
    let records = read(
        &ledgers.effects[1].1,
        "select fields ->> 'email' from {schema}.records where match_value = $1",
        &customer,
    )
    .await?;
    let reminder = "select reason from {schema}.all_actions where event_id = $1 and state = 'withdrawn'";
    let reminder = read(&ledgers.effects[2].1, reminder, &format!("evt_{run}7")).await?;
    let [welcome, receipt] = mails(mailpit, &email).await?;
    println!("{} deliveries for {customer} left:", steps.len());
    for (what, found, expected) in [
        ("entitlement", access, "pro"),
        ("CRM record", records, &email),
        ("welcome mail", welcome, "Welcome to pro."),
        ("receipt", receipt, "We received 15.00 USD."),
        ("reminder", reminder, &format!("cancelled by the event evt_{run}4")),
    ] {
        println!("  {} {what:<12} {}", found.len(), found.join(", "));
        if found != [expected] {
            wrong.push(format!("there should be one {what}, {expected}"));
        }
    }
    println!("The changed payload and the dead letter wait for you in the console.");
    ensure!(wrong.is_empty(), "{}", wrong.join("; "));
    Ok(())
}

/// The text of the welcome mails to this address, and of the others. A welcome follows from other effects, so it is waited for.
async fn mails(mailpit: &Mailpit, address: &str) -> anyhow::Result<[Vec<String>; 2]> {
    let mut mails = [Vec::new(), Vec::new()];
    for _ in 0..1200 {
        mails = Default::default();
        for mail in mailpit.messages().await?.into_iter().filter(|mail| mail.to.iter().any(|to| to.address == address))
        {
            mails[usize::from(mail.subject != "Welcome")].push(mail.snippet);
        }
        if !mails[0].is_empty() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    Ok(mails)
}

struct Ledgers {
    inbox: Ledger,
    effects: Vec<(&'static str, Ledger)>,
}

impl Ledgers {
    /// The inbox's verdict on a delivery that had `earlier` ones before it, and what came of it.
    async fn wait_for(&self, event_id: &str, earlier: usize) -> anyhow::Result<(String, String)> {
        for _ in 0..1200 {
            let verdicts = read(&self.inbox, include_str!("story_verdicts.sql"), event_id).await?;
            match verdicts.get(earlier).map(String::as_str) {
                Some("duplicate") => return Ok(("duplicate".into(), "nothing".into())),
                Some("changed") => {
                    let held =
                        read(&self.inbox, "select reason from {schema}.quarantine where event_id = $1", event_id)
                            .await?;
                    return Ok((
                        "changed".into(),
                        format!("nothing{}", if held.is_empty() { "" } else { ": quarantined for review" }),
                    ));
                }
                Some(verdict) => {
                    if let Some(happened) = self.outcomes(event_id).await? {
                        return Ok((verdict.into(), happened));
                    }
                }
                None => {}
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        bail!("the ledgers did not finish with {event_id}")
    }

    /// Nothing until every effect has finished with the event.
    async fn outcomes(&self, event_id: &str) -> anyhow::Result<Option<String>> {
        let mut lines = Vec::new();
        for (name, ledger) in &self.effects {
            match read(ledger, include_str!("story_outcome.sql"), event_id).await?.pop().as_deref() {
                None => return Ok(None),
                Some("no_rule") => {}
                Some(outcome) => lines.push(format!("{name}: {outcome}")),
            }
        }
        Ok(Some(lines.join("\n")))
    }
}

async fn read(ledger: &Ledger, sql: &'static str, id: &str) -> anyhow::Result<Vec<String>> {
    let mut tx = ledger.begin().await?;
    Ok(tx.query_scalar(sql).bind(id).fetch_all(&mut *tx).await?)
}
