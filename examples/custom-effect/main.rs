//! Posts a note to an API that honours `Idempotency-Key`.

use effect::{Attempt, Definition, Guarantee, Handler, Outcome, http};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The keys of the effect. Any text among them may be given as a secret.
#[derive(Deserialize, JsonSchema)]
struct Notes {
    url: http::Url,
}

/// The keys of a rule, with their templates filled in.
#[derive(Serialize, Deserialize, JsonSchema)]
struct Note {
    text: String,
}

impl Handler for Notes {
    type Input = Note;

    /// If your destination does not deduplicate, remove this line.
    const GUARANTEE: Guarantee = Guarantee::KEYED;

    async fn apply(&self, client: &http::Client, attempt: &Attempt<Note>) -> Outcome {
        let request = client.post(self.url.clone()).header("idempotency-key", attempt.key.to_string());
        let answer = http::send(request.body(attempt.input.text.clone())).await;
        answer.map_or_else(|failure| failure, |answer| answer.outcome())
    }
}

fn main() -> std::process::ExitCode {
    effect::program::main("custom-effect", Definition::handler::<Notes>)
}

#[cfg(test)]
mod tests {
    use testkit::{Destination, PgPool, StandIn, crash_walk};

    struct Api(StandIn);

    impl Destination for Api {
        async fn reset(&mut self, _: &PgPool) -> String {
            self.0 = StandIn::accepting().await;
            include_str!("hooklatch.toml").replace("http://127.0.0.1:3000", &self.0.url)
        }

        async fn results(&self, _: &PgPool) -> Vec<String> {
            self.0.deduplicated()
        }
    }

    #[tokio::test]
    async fn each_invoice_gets_one_note_whatever_happens() {
        let paid =
            |event, invoice| include_str!("event.json").replace("evt_example", event).replace("in_example", invoice);
        let events = [paid("evt_1", "in_1"), paid("evt_2", "in_1"), paid("evt_3", "in_2")];
        let notes =
            crash_walk(super::Definition::handler::<super::Notes>, &events, Api(StandIn::accepting().await)).await;
        assert_eq!(notes.unwrap(), ["Invoice in_1 was paid.", "Invoice in_2 was paid."]);
    }
}
