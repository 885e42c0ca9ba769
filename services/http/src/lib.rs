//! The http effect: a signed request to any endpoint. It is also how an effect is written in another language.

mod call;

use effect::{
    Action, Attempt, Definition, Effect, Event, Expression, Guarantee, Outcome, PlanError, Remote, Section, Setup,
    anyhow,
    config::Secret,
    http::{self, Answer, Headers, Url, reqwest::header::HeaderMap},
    jiff::Timestamp,
    providers::SigningKey,
    rules::Context,
    serde_json::{Value, json},
};

use crate::call::{Call, Shape};

pub fn define(setup: &Setup) -> Option<Definition> {
    Definition::remote::<Http>(setup)
}

struct Http {
    url: Secret<Url>,
    secret: Option<Secret<SigningKey>>,
    headers: Headers,
    manner: Manner,
}

#[derive(Clone)]
struct Manner {
    deduplicates: bool,
    quotes_key: bool,
    success_when: Option<Expression>,
}

struct Client {
    url: Url,
    secret: Option<SigningKey>,
    headers: HeaderMap,
    manner: Manner,
    http: http::Client,
}

impl Effect for Http {
    type Rule = Shape;
    type Input = Call;

    fn configure(Setup { section, .. }: &Setup) -> Option<Self> {
        let (url, secret) =
            (section.required_secret("url", http::parse_url), section.secret("secret", SigningKey::parse));
        let headers = Headers::read(&section.section("headers"));
        let manner = Manner {
            quotes_key: section.optional("quote_idempotency_key").unwrap_or(false),
            success_when: Expression::over(section, "success_when", &["status", "response"]),
            // No default is safe: it decides between repeating a request and leaving it unknown.
            deduplicates: section.required("deduplicates", "false")?,
        };
        Some(Self { url: url?, secret, headers, manner })
    }

    fn rule(section: &Section) -> Option<Shape> {
        Shape::read(section)
    }

    fn plan(shape: &Shape, event: &Event) -> Result<Vec<Action<Call>>, PlanError> {
        let call = shape.call(event)?;
        let lane = shape.has_variable_path.then(|| call.path.clone());
        Ok(vec![lane.into_iter().fold(Action::new(call), Action::lane)])
    }
}

impl Remote for Http {
    type Client = Client;

    const DESTINATION_KEYS: Option<&[&str]> = Some(&["url"]);

    fn guarantee(&self) -> Guarantee {
        if self.manner.deduplicates { Guarantee::KEYED } else { Guarantee::Unrepeatable }
    }

    fn client(&self) -> anyhow::Result<Client> {
        Ok(Client {
            url: self.url.resolve()?,
            secret: self.secret.as_ref().map(Secret::resolve).transpose()?,
            headers: self.headers.resolve()?,
            manner: self.manner.clone(),
            http: http::client(self.manner.deduplicates)?,
        })
    }

    async fn apply(client: &Client, attempt: &Attempt<Call>) -> Outcome {
        let (call, id, time) = (&attempt.input, attempt.key.to_string(), Timestamp::now().as_second());
        let mut request = (client.http.request(call.method.parse().unwrap_or_default(), call.url(&client.url)))
            .header("content-type", &call.content_type)
            .header("idempotency-key", if client.manner.quotes_key { format!("\"{id}\"") } else { id.clone() })
            .header("webhook-id", &id)
            .header("webhook-timestamp", time);
        if let Some(secret) = &client.secret {
            request = request.header("webhook-signature", secret.sign(&id, time, call.body.as_bytes()));
        }
        let answer = http::send(request.headers(client.headers.clone()).body(call.body.clone())).await;
        match answer {
            // What is gone is one thing at the receiver, not the receiver.
            Ok(answer) if answer.status == 410 && !call.path.is_empty() => Outcome::Rejected(answer.describe()),
            Ok(answer) => client.manner.judge(&answer),
            Err(outcome) => outcome,
        }
    }
}

impl Manner {
    fn judge(&self, answer: &Answer) -> Outcome {
        if answer.status == 409 && self.deduplicates {
            return Outcome::Unknown(format!("a request with this key is still running: {}", answer.describe()));
        }
        if !answer.status.is_success() {
            // One receiver can refuse one tenant, or one path, and serve the others.
            return match answer.outcome() {
                Outcome::Pause { reason, after } => Outcome::PauseLane { reason, after },
                outcome => outcome,
            };
        }
        let response = answer.json();
        let context = || Context::of_values(&json!({ "status": answer.status.as_u16(), "response": response }));
        match self.success_when.as_ref().map_or(Ok(true), |condition| condition.is_true(&context())) {
            Ok(true) => match &response["id"] {
                Value::String(id) => Outcome::done_as(id),
                Value::Number(id) => Outcome::done_as(id),
                _ => Outcome::done(),
            },
            // A body that broke off says nothing against the status.
            Ok(false) if response.is_null() => {
                Outcome::Inconclusive(format!("`success_when` is false, with no JSON in {}", answer.describe()))
            }
            Ok(false) => Outcome::Rejected(format!("`success_when` is false for {}", answer.describe())),
            Err(error) => Outcome::Inconclusive(format!("{error}, for {}", answer.describe())),
        }
    }
}
