//! The http effect: a signed request to any endpoint. It is also how an effect is written in another language.

mod call;

use effect::{
    Action, Attempt, Definition, Done, Effect, Event, Expression, Guarantee, Outcome, PlanError, Remote, Section,
    Setup, anyhow,
    config::Secret,
    http::{self, Answer, Headers, OAuth, OAuthSettings, Url, reqwest::header::HeaderMap},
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
    oauth: Option<OAuthSettings>,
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
    oauth: Option<OAuth>,
    manner: Manner,
    http: http::Client,
}

impl Effect for Http {
    type Rule = Shape;
    type Input = Call;

    const GIVES_ANSWERS: bool = true;

    fn configure(Setup { section, .. }: &Setup) -> Option<Self> {
        let (url, secret) =
            (section.required_secret("url", http::parse_url), section.secret("secret", SigningKey::parse));
        let headers = Headers::read(&section.section("headers"));
        let oauth = section.has("oauth").then(|| OAuthSettings::read(&section.section("oauth"))).flatten();
        if section.has("oauth")
            && section.section("headers").keys().any(|name| name.eq_ignore_ascii_case("authorization"))
        {
            section.fault("oauth", "`headers` has an `authorization` too", "remove one of the two");
        }
        let manner = Manner {
            quotes_key: section.optional("quote_idempotency_key").unwrap_or(false),
            success_when: Expression::over(section, "success_when", &["status", "response"]),
            // No default is safe: it decides between repeating a request and leaving it unknown.
            deduplicates: section.required("deduplicates", "false")?,
        };
        Some(Self { url: url?, secret, headers, oauth, manner })
    }

    fn rule(section: &Section) -> Option<Shape> {
        Shape::read(section)
    }

    fn plan(shape: &Shape, event: &Event) -> Result<Vec<Action<Call>>, PlanError> {
        let call = shape.call(event)?;
        let lane = shape.has_variable_path.then(|| call.path.clone());
        Ok(vec![lane.into_iter().fold(Action::new(call), Action::lane)])
    }

    fn state(call: &Call) -> Option<Call> {
        Some(Call { headers: http::EventHeaders::own(&call.headers), ..call.clone() })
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
            oauth: self.oauth.as_ref().map(OAuthSettings::resolve).transpose()?,
            manner: self.manner.clone(),
            http: http::client(self.manner.deduplicates)?,
        })
    }

    async fn apply(client: &Client, attempt: &Attempt<Call>) -> Outcome {
        let (call, request) = (&attempt.input, || client.request(attempt));
        let answer = match &client.oauth {
            Some(oauth) => oauth.send(&client.http, request).await,
            None => http::send(request()).await,
        };
        match answer {
            // What is gone is one thing at the receiver, not the receiver.
            Ok(answer) if answer.status == 410 && !call.path.is_empty() => Outcome::Rejected(answer.describe()),
            Ok(answer) => client.manner.judge(attempt, &answer),
            Err(outcome) => outcome,
        }
    }
}

impl Client {
    fn request(&self, attempt: &Attempt<Call>) -> http::RequestBuilder {
        let (call, id, time) = (&attempt.input, attempt.key.to_string(), Timestamp::now().as_second());
        let mut request = (self.http.request(call.method.parse().unwrap_or_default(), call.url(&self.url)))
            .header("content-type", &call.content_type)
            .header("idempotency-key", if self.manner.quotes_key { format!("\"{id}\"") } else { id.clone() })
            .header("webhook-id", &id)
            .header("webhook-timestamp", time);
        if let Some(secret) = &self.secret {
            request = request.header("webhook-signature", secret.sign(&id, time, call.body.as_bytes()));
        }
        // A rule's header takes the place of the effect's.
        let own = call.headers.iter().filter_map(|(name, value)| name.parse().ok().zip(value.parse().ok()));
        request.headers(self.headers.clone()).headers(own.collect()).body(call.body.clone())
    }
}

impl Manner {
    fn judge(&self, attempt: &Attempt<Call>, answer: &Answer) -> Outcome {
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
            Ok(true) => {
                let id = match &response["id"] {
                    Value::String(id) => Some(id.clone()),
                    Value::Number(id) => Some(id.to_string()),
                    _ => None,
                };
                Outcome::Done(Done { id, result: attempt.result(&response), ..Done::default() })
            }
            // A body that broke off says nothing against the status.
            Ok(false) if response.is_null() => {
                Outcome::Inconclusive(format!("`success_when` is false, with no JSON in {}", answer.describe()))
            }
            Ok(false) => Outcome::Rejected(format!("`success_when` is false for {}", answer.describe())),
            Err(error) => Outcome::Inconclusive(format!("{error}, for {}", answer.describe())),
        }
    }
}
