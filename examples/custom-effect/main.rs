//! Posts a note to an API that honours `Idempotency-Key`.

use effect::{
    Action, Attempt, Definition, Effect, Event, Guarantee, Outcome, PlanError, Remote, Section, Setup, Template,
};
use effect::{anyhow, config::Secret, http};

struct Notes {
    url: Secret<http::Url>,
}

impl Effect for Notes {
    type Rule = Template;
    type Input = String;

    fn configure(setup: &Setup) -> Option<Self> {
        Some(Self { url: setup.section.required_secret("url", http::parse_url)? })
    }

    fn rule(section: &Section) -> Option<Template> {
        Template::required(section, "text", "Invoice {{ event.object_id }} was paid.")
    }

    fn plan(text: &Template, event: &Event) -> Result<Vec<Action<String>>, PlanError> {
        Ok(vec![Action::new(text.render(event.context())?)])
    }
}

impl Remote for Notes {
    type Client = (http::Client, http::Url);

    /// If your destination does not deduplicate, this must be `Guarantee::Unrepeatable`.
    fn guarantee(&self) -> Guarantee {
        Guarantee::KEYED
    }

    fn client(&self) -> anyhow::Result<Self::Client> {
        Ok((http::client(true)?, self.url.resolve()?))
    }

    async fn apply((client, url): &Self::Client, attempt: &Attempt<String>) -> Outcome {
        let request = client.post(url.clone()).header("idempotency-key", attempt.key.to_string());
        http::send(request.body(attempt.input.clone())).await.map_or_else(|failure| failure, |answer| answer.outcome())
    }
}

fn main() -> std::process::ExitCode {
    effect::program::main("custom-effect", Definition::remote::<Notes>)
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
            crash_walk(super::Definition::remote::<super::Notes>, &events, Api(StandIn::accepting().await)).await;
        assert_eq!(notes.unwrap(), ["Invoice in_1 was paid.", "Invoice in_2 was paid."]);
    }
}
