//! The shortest way to write an effect: two structs and one method.

use config::{Deferred, Section};
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Map;

use crate::{
    Action, Attempt, Counts, Effect, Erasure, Escape, Event, Expression, Guarantee, Outcome, PlanError, Remote, Setup,
    Template, http,
};

/// An effect at a remote destination. The struct's fields are its keys in `[effects.NAME]`, and any text among them may be
/// given as a secret. Run it with [`Definition::handler`](crate::Definition::handler).
pub trait Handler: DeserializeOwned + JsonSchema + Send + Sync + 'static {
    /// Its fields are the keys of each rule: a template for text, and an expression for anything else. It waits in the
    /// ledger, perhaps across an upgrade, so only add optional fields.
    type Input: Serialize + DeserializeOwned + JsonSchema + Send + Sync + 'static;

    /// The default is the safe one: an attempt that may have arrived is not made again.
    const GUARANTEE: Guarantee = Guarantee::Unrepeatable;

    fn apply(&self, http: &http::Client, attempt: &Attempt<Self::Input>) -> impl Future<Output = Outcome> + Send;

    /// See [`Remote::erase`].
    fn erase(&self, _http: &http::Client, _erasure: &Erasure) -> impl Future<Output = anyhow::Result<Counts>> + Send {
        async { Ok(Counts::new()) }
    }
}

pub(crate) struct Handled<H>(Deferred<H>);

pub(crate) enum Source {
    Text(Box<Template>),
    Value(Expression),
}

impl<H: Handler> Effect for Handled<H> {
    /// Each field of the input that the rule gives, and whether it is required.
    type Rule = Vec<(String, bool, Source)>;
    type Input = H::Input;

    const GIVES_ANSWERS: bool = true;

    fn configure(setup: &Setup) -> Option<Self> {
        setup.section.read_deferred().map(Self)
    }

    fn rule(section: &Section) -> Option<Self::Rule> {
        let read = |config::Field { name, is_required, is_text, .. }| {
            let source = match (is_text, is_required) {
                (true, true) => {
                    Template::required(section, &name, "{{ event.object_id }}").map(Box::new).map(Source::Text)
                }
                (true, false) => Template::optional(section, &name, Escape::Text).map(Box::new).map(Source::Text),
                (false, _) => Expression::required(section, &name, "body.data").map(Source::Value),
            };
            Some((name, is_required, source?))
        };
        let given =
            config::fields::<H::Input>().into_iter().filter(|field| section.has(&field.name) || field.is_required);
        // Every key is read before any failure returns, so that all faults are listed.
        Vec::from_iter(given.map(read)).into_iter().collect()
    }

    fn plan(rule: &Self::Rule, event: &Event) -> Result<Vec<Action<H::Input>>, PlanError> {
        let mut fields = Map::new();
        for (name, is_required, source) in rule {
            let value = match source {
                Source::Text(template) => Some(template.render(event.context())?.into()),
                Source::Value(expression) if *is_required => Some(expression.required_json(event.context())?),
                Source::Value(expression) => expression.json(event.context())?,
            };
            fields.extend(value.map(|value| (name.clone(), value)));
        }
        let input = serde_json::from_value(fields.into());
        Ok(vec![Action::new(
            input.map_err(|error| rules::Error(format!("the rule gave a value of another kind: {error}")))?,
        )])
    }
}

impl<H: Handler> Remote for Handled<H> {
    type Client = (H, http::Client);

    fn guarantee(&self) -> Guarantee {
        H::GUARANTEE
    }

    fn client(&self) -> anyhow::Result<Self::Client> {
        Ok((self.0.resolve()?, http::client(matches!(H::GUARANTEE, Guarantee::Repeatable { .. }))?))
    }

    async fn apply((handler, http): &Self::Client, attempt: &Attempt<H::Input>) -> Outcome {
        handler.apply(http, attempt).await
    }

    async fn erase((handler, http): &Self::Client, erasure: &Erasure) -> anyhow::Result<Counts> {
        handler.erase(http, erasure).await
    }
}
