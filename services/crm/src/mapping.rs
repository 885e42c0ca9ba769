//! A rule's `match` and `fields`, and the upsert that they make of an event.

use effect::{Action, Attempt, Event, Expression, PlanError, Section, rules::Error};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) struct Mapping {
    property: String,
    value: Expression,
    fields: Vec<(String, Expression)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Upsert {
    pub tenant: String,
    pub account: Option<String>,
    /// The unique property that finds the record, and its value.
    pub property: String,
    pub value: String,
    pub fields: Map<String, Value>,
}

impl Mapping {
    pub fn read(rule: &Section) -> Option<Self> {
        let (matches, fields) = (expressions(&rule.section("match")), expressions(&rule.section("fields")));
        if matches.len() != 1 {
            rule.fault(
                "match",
                "exactly one property is needed",
                r#"write one line such as `match.stripe_id = "body.data.object.id"`"#,
            );
        }
        if fields.is_empty() {
            rule.fault(
                "fields",
                "no field is mapped",
                r#"add a line such as `fields.email = "body.data.object.email"`"#,
            );
        }
        let (property, value) = matches.into_iter().next()??;
        Some(Self { property, value, fields: fields.into_iter().collect::<Option<_>>()? })
    }

    pub fn is_by_email(&self) -> bool {
        self.property.eq_ignore_ascii_case("email")
    }

    /// A null clears its field. A field that the event does not have is left as it is.
    pub fn plan(&self, event: &Event, keeps_values: bool) -> Result<Action<Upsert>, PlanError> {
        let mut value = self.value.identifier(event.context())?;
        // CRMs take two spellings of an address for one contact, so they must be one resource here too.
        if self.is_by_email() {
            value = value.trim().to_lowercase();
        }
        let mut fields = Map::new();
        for (name, expression) in &self.fields {
            fields.extend(expression.json(event.context())?.map(|value| (name.clone(), value)));
        }
        if fields.is_empty() {
            return Err(Error("the event has none of the fields that the rule maps".into()));
        }

        let resource = serde_json::json!([self.property, value]).to_string();
        let (tenant, account) = (event.tenant.to_owned(), event.account.map(str::to_owned));
        let upsert = Upsert { tenant, account, property: self.property.clone(), value, fields: fields.clone() };
        let part = |action: Action<_>, (name, value): (String, Value)| match keeps_values {
            true => action.part(&name, &value).keep(name, value),
            false => action.part(name, &value),
        };
        Ok(fields.into_iter().fold(Action::new(upsert).resource(resource), part))
    }
}

/// The fields that no newer event has set, and those of other events where their values are kept.
pub(crate) fn newest_fields(attempt: &Attempt<Upsert>) -> impl Iterator<Item = (&String, &Value)> {
    attempt.input.fields.iter().filter(|(name, _)| attempt.parts.contains(name)).chain(&attempt.kept)
}

fn expressions(table: &Section) -> Vec<Option<(String, Expression)>> {
    table.keys().map(|name| Some((name.to_owned(), Expression::optional(table, name)?))).collect()
}
