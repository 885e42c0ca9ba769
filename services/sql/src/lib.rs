//! The sql effect: the user's statement, in one transaction with the ledger.

mod function;

use effect::{
    Action, Attempt, Definition, Done, Effect, Event, Expression, Outcome, PlanError, Section, Setup, Transaction,
    Transactional,
    anyhow::{self, Context},
    clean_json, column,
    serde_json::Value,
    sqlx::{self, AssertSqlSafe},
};
use serde::{Deserialize, Serialize};

pub fn define(setup: &Setup) -> Option<Definition> {
    Definition::transactional::<Sql>(setup)
}

struct Sql {
    /// Each rule's name, statement and number of parameters.
    statements: Vec<(String, String, usize)>,
}

struct Statement {
    id: function::Id,
    params: Vec<Expression>,
    needs_row: bool,
}

#[derive(Serialize, Deserialize)]
struct Execution {
    statement: function::Id,
    params: Vec<Value>,
    needs_row: bool,
}

impl Effect for Sql {
    type Rule = Statement;
    type Input = Execution;

    fn configure(setup: &Setup) -> Option<Self> {
        let statement = |rule: &Section| {
            Some((rule.optional("name")?, rule.text_or_file("statement")?, Expression::list(rule, "params")?.len()))
        };
        Some(Self { statements: setup.section.list("rules").iter().filter_map(statement).collect() })
    }

    fn rule(section: &Section) -> Option<Statement> {
        if !section.has("statement") {
            section.required::<String>("statement", "\"update accounts set paid = true where id = $1\"");
        }
        let (params, needs_row) = (Expression::list(section, "params"), section.optional("needs_row").unwrap_or(true));
        Some(Statement { id: function::Id::of(&section.text_or_file("statement")?), params: params?, needs_row })
    }

    fn plan(rule: &Statement, event: &Event) -> Result<Vec<Action<Execution>>, PlanError> {
        let params = rule.params.iter().map(|param| param.required_json(event.context())).collect::<Result<_, _>>()?;
        Ok(vec![Action::new(Execution { statement: rule.id, params, needs_row: rule.needs_row })])
    }
}

impl Transactional for Sql {
    async fn migrate(&self, tx: &mut Transaction) -> anyhow::Result<()> {
        for (rule, statement, params) in &self.statements {
            function::create(tx, statement, *params)
                .await
                .with_context(|| format!("the statement of the rule {rule}"))?;
        }
        Ok(())
    }

    async fn apply(&self, tx: &mut Transaction, attempts: &[Attempt<Execution>]) -> Result<Vec<Outcome>, sqlx::Error> {
        let mut outcomes = Vec::new();
        // In their order, since one statement may make the row that the next changes.
        for run in attempts.chunk_by(|a, b| a.input.statement == b.input.statement) {
            let sql = format!(
                "select array(select {}(params) from unnest($1) as params)",
                run[0].input.statement.function(tx.schema())
            );
            let params = column(run, |attempt| clean_json(attempt.input.params.clone().into()));
            let rows: Vec<i64> = sqlx::query_scalar(AssertSqlSafe(sql)).bind(params).fetch_one(&mut **tx).await?;
            outcomes.extend(run.iter().zip(rows).map(|(attempt, rows)| match rows {
                0 if attempt.input.needs_row => {
                    Outcome::retry("no row was changed; if that is no fault, set `needs_row = false`")
                }
                1 => Outcome::done(),
                _ => Outcome::Done(Done { note: Some(format!("{rows} rows")), ..Done::default() }),
            }));
        }
        Ok(outcomes)
    }
}
