//! An effect of the user's own as a step of a workflow.

use std::time::{Duration, Instant};

use effect::{Attempt, Definition, Done, Handler, Outcome, http};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::*;

/// It answers with its input, and says nothing of workflows but for `result`.
#[derive(Deserialize, JsonSchema)]
struct Echo {}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Line {
    text: String,
}

impl Handler for Echo {
    type Input = Line;

    async fn apply(&self, _: &http::Client, attempt: &Attempt<Line>) -> Outcome {
        Outcome::Done(Done { result: attempt.result(&json!(attempt.input)), ..Done::default() })
    }
}

const ECHO: &str = r#"
[effects.echo]
kind = "external"
retry_delay = "50ms"
[[effects.echo.rules]]
name = "line"
source = "billing"
types = ["order.paid"]
for_each = "body.data.object.customers"
item_key = "item"
wait_for.access = { source = "effects.access", types = ["access.granted"], key = "'cus_1'", their_key = "body.customer" }
fetch.customer = { path = "/v1/customers/{{ item }}" }
text = "{{ customer.email }} {{ access.features[0] }}"
result.said = "response.text"
"#;

#[tokio::test]
async fn a_handler_waits_fetches_at_the_sources_rate_and_is_followed() {
    let ((api, billing), receiver) = (customers().await, StandIn::accepting().await);
    let follower = calling(&receiver.url, "source = 'effects.echo'\ntypes = ['line.done']");
    let rig = Rig::new(&[&billing.replace("100/s", "1/s"), ACCESS, ECHO, &follower]).await;
    let (_echo, all) = (rig.external("echo", Definition::handler::<Echo>).await, rig.serve("all").await);
    all.deliver(event("evt_1", "order.paid", now(), json!({ "id": "o_1", "customers": ["a", "b", "c"] }))).await;
    rig.await_codes("echo", &["pending|awaiting"; 3]).await;

    let started = Instant::now();
    all.deliver(subscribed("cus_1")).await;
    let mut said =
        Vec::from_iter(receiver.wait_for(3).await.iter().map(|fact| fact.json()["result"]["said"].to_string()));
    said.sort();
    assert_eq!(said, ["a", "b", "c"].map(|id| format!("\"fetched-{id}@example.com pro\"")));
    // The first fetch fails. A slow machine can only make the four take longer.
    assert_eq!(api.requests().len(), 4);
    assert!(started.elapsed() >= Duration::from_secs(3));
}
