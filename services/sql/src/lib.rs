//! The sql effect: the user's statement, in one transaction with the ledger.

mod function;
mod insert;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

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
    /// The statements that can insert a batch at once, each with how many batches it is to go row by row first.
    inserts: Vec<(function::Id, AtomicU32)>,
}

/// A batch that could not go at once has been done twice, and the next ones are likely to be like it.
const SINGLY_FOR: u32 = 30;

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
        let statements: Vec<(_, String, _)> = setup.section.list("rules").iter().filter_map(statement).collect();
        let inserts = statements.iter().filter(|(_, statement, _)| insert::Insert::of(statement).is_some());
        let inserts = inserts.map(|(_, statement, _)| (function::Id::of(statement), 0.into())).collect();
        Some(Self { statements, inserts })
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
            let rows = self.run(tx, run).await?;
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

impl Sql {
    /// Runs one statement for each of the attempts, in one round trip, and gives how many rows each has changed.
    async fn run(&self, tx: &mut Transaction, attempts: &[Attempt<Execution>]) -> Result<Vec<i64>, sqlx::Error> {
        let statement = attempts[0].input.statement;
        let wait = self.inserts.iter().find(|(id, _)| *id == statement && attempts.len() > 1).map(|(_, wait)| wait);
        let at_once = wait.filter(|wait| wait.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err());

        let function = statement.function(tx.schema());
        let singly = format!("array(select {function}(params) from jsonb_array_elements($1) as params)");
        let sql = match at_once {
            Some(_) => format!("select case when not {function}_all($1) then {singly} end"),
            None => format!("select {singly}"),
        };
        let params = clean_json(column(attempts, |attempt| attempt.input.params.clone()).into());
        let rows: Option<Vec<i64>> = sqlx::query_scalar(AssertSqlSafe(sql)).bind(params).fetch_one(&mut **tx).await?;
        if let (Some(wait), Some(_)) = (at_once, &rows) {
            wait.store(SINGLY_FOR, Relaxed);
        }
        Ok(rows.unwrap_or_else(|| vec![1; attempts.len()]))
    }
}
