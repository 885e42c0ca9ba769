//! Effects that follow, wait for and cancel one another.

mod access;
mod calls;
mod chains;
mod check;
mod publish;
mod sdk;
mod waits;

use axum::http::StatusCode;
use serde_json::{Value, json};
use testkit::{Request, StandIn};

use crate::rig::{stripe::*, *};

/// A rule of the effect `mail`.
pub const WELCOME: &str = r#"
[[effects.mail.rules]]
name = "welcome"
source = "effects.access"
types = ["access.granted"]
once_per = "body.customer"
wait_for.contact = { source = "effects.contacts", types = ["customer.done"], key = "body.customer", their_key = "body.cause.data.object.id", for = "1d" }
fetch.customer = { source = "billing", path = "/v1/customers/{{ body.customer }}" }
to = "{{ customer.email }}"
subject = "Welcome {{ body.customer }}"
text = "Your account number is {{ contact.result.id }}."
"#;

/// Stripe's customers, and the source `billing` with that as its API. The first answer is a 500.
pub async fn customers() -> (StandIn, String) {
    let api = StandIn::start(async |request: Request| {
        let id = request.line.rsplit('/').next().unwrap();
        let status = match request.number {
            _ if request.header("authorization") != "Bearer sk" => StatusCode::UNAUTHORIZED,
            1 => StatusCode::INTERNAL_SERVER_ERROR,
            _ if id == "cus_gone" => StatusCode::NOT_FOUND,
            _ => StatusCode::OK,
        };
        (status, json!({ "id": id, "email": format!("fetched-{id}@example.com") }).to_string())
    })
    .await;
    let source = format!("{BILLING}api.key = 'sk'\napi.url = '{}'\napi.rate = '100/s'\n", api.url);
    (api, source)
}

pub fn subscribed(customer: &str) -> Value {
    subscription(&format!("evt_sub_{customer}"), "created", now(), &format!("{customer}/sub_{customer}"), "active")
}

pub fn contact(id: &str) -> Value {
    customer(&format!("evt_contact_{id}"), now(), id, "pushed@example.com")
}

/// An http effect named `app` with one rule, named `all`.
fn calling(url: &str, rule: &str) -> String {
    format!(
        "[effects.app]\nkind = 'http'\nurl = '{url}'\ndeduplicates = false\nretry_delay = '50ms'\n\
         [[effects.app.rules]]\nname = 'all'\n{rule}\n"
    )
}

impl Rig {
    /// Waits until the chain through these effects, in this order, has come to its end.
    async fn settle_chain(&self, effects: &[&str]) {
        for name in effects {
            self.settle(&[name]).await;
            if *name == "access" {
                self.await_sql("select target from @access.touched", &[]).await;
            }
            self.await_sql(&format!("select number from @{name}.facts where relayed_at is null"), &[]).await;
        }
    }

    /// Each of the effect's actions as `state|reason code`.
    async fn await_codes(&self, effect: &str, expected: &[&str]) {
        self.await_sql(&format!("select state, reason_code from @{effect}.actions order by 1, 2"), expected).await;
    }
}
