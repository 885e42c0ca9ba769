//! The publish effect: a message on the user's own Kafka topic or NATS subject.

use std::{slice, time::Duration};

use effect::{
    Action, Attempt, Definition, Effect, Escape, Event, Guarantee, Outcome, PlanError, Remote, Section, Setup,
    Template, anyhow, http::EventHeaders, rules::Error,
};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use stream::outlet::{Message, Outlet, OutletSettings, Unsent};

/// A NATS stream remembers a message's ID for two minutes, unless it is told otherwise.
const USUAL_WINDOW: Duration = Duration::from_secs(90);

pub fn define(setup: &Setup) -> Option<Definition> {
    Definition::remote::<Publish>(setup)
}

struct Publish {
    outlet: OutletSettings,
    guarantee: Guarantee,
}

struct Client {
    outlet: Box<dyn Outlet>,
    guarantee: Guarantee,
}

struct Shape {
    key: Option<Template>,
    body: Option<Template>,
    headers: EventHeaders,
}

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    key: String,
    headers: Vec<(String, String)>,
    body: String,
}

impl Effect for Publish {
    type Rule = Shape;
    type Input = Record;

    fn configure(Setup { section, .. }: &Setup) -> Option<Self> {
        let (outlet, deduplicates) = (OutletSettings::read(section), section.optional::<bool>("deduplicates"));
        let guarantee = match (outlet.as_ref()?.deduplicates(), deduplicates) {
            (true, None | Some(true)) => {
                Guarantee::Repeatable { window: Some(section.optional("dedupe_window").unwrap_or(USUAL_WINDOW)) }
            }
            (false, Some(true)) => Guarantee::KEYED,
            _ => Guarantee::UnrepeatableOnceMarked,
        };
        Some(Self { outlet: outlet?, guarantee })
    }

    fn rule(section: &Section) -> Option<Shape> {
        Some(Shape {
            key: Template::optional(section, "key", Escape::Text),
            body: Template::optional(section, "json", Escape::Json),
            headers: EventHeaders::read(section),
        })
    }

    fn plan(shape: &Shape, event: &Event) -> Result<Vec<Action<Record>>, PlanError> {
        let render = |template: &Option<Template>| template.as_ref().map(|its| its.render(event.context())).transpose();
        let key = render(&shape.key)?.unwrap_or_else(|| event.object_id().unwrap_or(event.id).to_owned());
        if key.is_empty() {
            return Err(Error("`key` is empty".into()));
        }
        let body = render(&shape.body)?.unwrap_or_else(|| event.item().unwrap_or(event.body).raw().to_owned());
        Ok(vec![Action::new(Record { key, headers: shape.headers.render(event)?, body })])
    }

    fn state(record: &Record) -> Option<Record> {
        Some(Record { headers: EventHeaders::own(&record.headers), ..record.clone() })
    }
}

impl Remote for Publish {
    type Client = Client;

    const BATCH: usize = 200;
    const DESTINATION_KEYS: Option<&[&str]> = Some(&["url", "topic", "subject"]);

    fn guarantee(&self) -> Guarantee {
        self.guarantee
    }

    fn client(&self) -> anyhow::Result<Client> {
        Ok(Client { outlet: self.outlet.open()?, guarantee: self.guarantee })
    }

    async fn apply(client: &Client, attempt: &Attempt<Record>) -> Outcome {
        Self::apply_batch(client, slice::from_ref(attempt)).await.remove(0)
    }

    async fn apply_batch(client: &Client, attempts: &[Attempt<Record>]) -> Vec<Outcome> {
        let window = if let Guarantee::Repeatable { window } = client.guarantee { window } else { None };
        let begin = async {
            client.outlet.check(window.unwrap_or_default()).await.map_err(Outcome::pause)?;
            Attempt::point_of_no_return_for(attempts).await
        };
        if let Err(outcome) = begin.await {
            return outcome.for_all(attempts);
        }
        join_all(attempts.iter().map(|attempt| send(&*client.outlet, attempt))).await
    }
}

async fn send(outlet: &dyn Outlet, attempt: &Attempt<Record>) -> Outcome {
    let Record { key, mut headers, body } = attempt.input.clone();
    headers.extend(attempt.traceparent().map(|context| ("traceparent".into(), context)));
    match outlet.send(Message { id: attempt.key.to_string(), key: &key, headers: &headers, body: body.into() }).await {
        Ok(place) => Outcome::done_as(place),
        Err(Unsent::Refused(reason)) => Outcome::Rejected(reason),
        Err(Unsent::Unavailable(reason)) => Outcome::pause(reason),
        Err(Unsent::InDoubt(reason)) => Outcome::Unknown(reason),
    }
}
