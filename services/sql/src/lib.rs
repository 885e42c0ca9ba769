//! The sql effect: the user's statement, in one transaction with the ledger.

mod function;
mod insert;
mod locks;

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use effect::{
    Action, Attempt, Definition, Done, Effect, Event, Expression, Outcome, PlanError, Section, Setup, Transaction,
    Transactional,
    anyhow::{self, Context},
    column, outcome_of_sql_error,
    serde_json::{self, value::RawValue},
    sqlx::{self, AssertSqlSafe},
};
use serde::{Deserialize, Serialize};

use crate::locks::{Target, Turns};

pub fn define(setup: &Setup) -> Option<Definition> {
    Definition::transactional::<Sql>(setup)
}

struct Sql {
    /// Each rule's name, statement and number of parameters.
    statements: Vec<(String, String, usize)>,
    /// The statements that can insert a batch at once, each with how many batches it is to go row by row first.
    inserts: Vec<(function::Id, AtomicU32)>,
    targets: Vec<(function::Id, Target)>,
    turns: Turns,
}

/// A batch that could not go at once has been done twice, and the next ones are likely to be like it.
const SINGLY_FOR: u32 = 30;

/// The code with which `apart.sql` undoes a statement that has changed no row.
const NO_ROW: &str = "HL000";

struct Statement {
    id: function::Id,
    params: Vec<Expression>,
    needs_row: bool,
}

#[derive(Serialize, Deserialize)]
struct Execution {
    statement: function::Id,
    params: Vec<Box<RawValue>>,
    needs_row: bool,
}

impl Effect for Sql {
    type Rule = Statement;
    type Input = Execution;

    fn configure(setup: &Setup) -> Option<Self> {
        let statement = |rule: &Section| {
            let params = if rule.is_empty_list("params") { None } else { rule.optional::<Vec<String>>("params") };
            Some((rule.optional("name")?, rule.text_or_file("statement")?, params.unwrap_or_default().len()))
        };
        let statements: Vec<(_, String, _)> = setup.section.list("rules").iter().filter_map(statement).collect();
        let inserts = statements.iter().filter(|(_, statement, _)| insert::Insert::of(statement).is_some());
        let inserts = inserts.map(|(_, statement, _)| (function::Id::of(statement), 0.into())).collect();
        let targets = column(&statements, |(_, statement, _)| (function::Id::of(statement), Target::of(statement)));
        Some(Self { statements, inserts, targets, turns: Turns::default() })
    }

    fn rule(section: &Section) -> Option<Statement> {
        if !section.has("statement") {
            section.required::<String>("statement", "\"update accounts set paid = true where id = $1\"");
        }
        let (params, needs_row) = (Expression::list(section, "params"), section.optional("needs_row").unwrap_or(true));
        Some(Statement { id: function::Id::of(&section.text_or_file("statement")?), params: params?, needs_row })
    }

    fn plan(rule: &Statement, event: &Event) -> Result<Vec<Action<Execution>>, PlanError> {
        let params =
            rule.params.iter().map(|param| param.required_json_text(event.context())).collect::<Result<_, _>>()?;
        Ok(vec![Action::new(Execution { statement: rule.id, params, needs_row: rule.needs_row })])
    }
}

impl Transactional for Sql {
    async fn migrate(&self, tx: &mut Transaction) -> anyhow::Result<()> {
        let turn = include_str!("turn.sql").replace("{schema}", tx.schema());
        sqlx::raw_sql(AssertSqlSafe(turn)).execute(&mut **tx).await?;
        for (rule, statement, params) in &self.statements {
            function::create(tx, statement, *params)
                .await
                .with_context(|| format!("the statement of the rule {rule}"))?;
        }
        Ok(())
    }

    async fn apply(&self, tx: &mut Transaction, attempts: &[Attempt<Execution>]) -> Result<Vec<Outcome>, sqlx::Error> {
        let (mut outcomes, mut tables) = (Vec::new(), self.tables(attempts));
        // In their order, since one statement may make the row that the next changes.
        for run in attempts.chunk_by(|a, b| a.input.statement == b.input.statement) {
            let rows =
                self.run(tx, run, std::mem::take(&mut tables)).await.inspect_err(|error| self.turns.note(error))?;
            outcomes.extend(run.iter().zip(rows).map(|(attempt, rows)| attempt.input.outcome(rows)));
        }
        Ok(outcomes)
    }

    async fn apply_apart(
        &self,
        tx: &mut Transaction,
        attempts: &[Attempt<Execution>],
    ) -> Result<Option<Vec<Outcome>>, sqlx::Error> {
        let (mut outcomes, mut tables, is_alone) = (Vec::new(), self.tables(attempts), self.turns.is_alone());
        for run in attempts.chunk_by(|a, b| a.input.statement == b.input.statement) {
            let (schema, is_retry) = (tx.schema(), run.iter().all(|attempt| attempt.number > 1));
            // The turn is taken in an argument, so that it comes first and costs no round trip.
            let sql = format!(
                "select * from {}_apart($1::jsonb, $2, $3, $4, {schema}.take_turn($5, $6) = $7)",
                run[0].input.statement.function(schema)
            );
            let query = sqlx::query_as::<_, (i32, i64, Option<String>, Option<String>)>(AssertSqlSafe(sql))
                .bind(parameters(run));
            let query = query.bind(column(run, |attempt| attempt.input.needs_row)).bind(self.rows(run));
            let query = query.bind(is_retry && !is_alone).bind(std::mem::take(&mut tables)).bind(is_alone);
            let results = query.bind(!is_retry && !is_alone).fetch_all(&mut **tx).await;
            let results = results.inspect_err(|error| self.turns.note(error))?;
            let start = outcomes.len();
            outcomes.extend(run.iter().map(|attempt| attempt.input.outcome(1)));
            for (list, rows, code, message) in results {
                let index = list as usize - 1;
                outcomes[start + index] = match code.as_deref() {
                    None | Some(NO_ROW) => run[index].input.outcome(rows),
                    Some(code) => outcome_of_sql_error(code, message.unwrap_or_default()),
                };
            }
        }
        Ok(Some(outcomes))
    }
}

impl Execution {
    fn outcome(&self, rows: i64) -> Outcome {
        match rows {
            0 if self.needs_row => Outcome::retry("no row was changed; if that is no fault, set `needs_row = false`"),
            1 => Outcome::done(),
            _ => Outcome::Done(Done { note: Some(format!("{rows} rows")), ..Done::default() }),
        }
    }
}

/// A JSON list with each attempt's list. It stays text, since a large value can take a hundred times its size as a tree.
fn parameters(attempts: &[Attempt<Execution>]) -> String {
    let json = serde_json::to_string(&column(attempts, |attempt| &attempt.input.params)).unwrap_or_default();
    // `jsonb` refuses a NUL. Escaped backslashes are passed over, as the text after one is no escape.
    match json.contains("\\u0000") {
        true => Vec::from_iter(json.split("\\\\").map(|part| part.replace("\\u0000", "\u{fffd}"))).join("\\\\"),
        false => json,
    }
}

impl Sql {
    /// Nothing is known of a statement that has left the configuration.
    fn target(&self, statement: function::Id) -> Option<&Target> {
        self.targets.iter().find(|(id, _)| *id == statement).map(|(_, target)| target)
    }

    /// The tables of a batch. They are in order, so that no two batches wait for each other's turn.
    fn tables(&self, attempts: &[Attempt<Execution>]) -> Vec<i32> {
        let is_used = |(id, _): &&(function::Id, _)| attempts.iter().any(|attempt| attempt.input.statement == *id);
        let mut tables =
            Vec::from_iter(self.targets.iter().filter(is_used).flat_map(|(_, target)| target.tables.clone()));
        tables.sort_unstable();
        tables
    }

    /// For attempts with one statement, a number for each, which is the same for those that write the same row.
    fn rows(&self, attempts: &[Attempt<Execution>]) -> Vec<i32> {
        let row = self.target(attempts[0].input.statement).map_or(&[][..], |target| &target.row);
        let mut numbers = HashMap::with_capacity(attempts.len());
        let mut rows = Vec::with_capacity(attempts.len());
        for (number, attempt) in (0..).zip(attempts) {
            let params = attempt.input.params.iter().enumerate();
            let choice =
                params.filter(|(index, _)| row.is_empty() || row.contains(index)).map(|(_, value)| value.get());
            rows.push(*numbers.entry(Vec::from_iter(choice)).or_insert(number));
        }
        rows
    }

    /// Runs one statement for each of the attempts, in one round trip, and gives how many rows each has changed. It first
    /// takes its turn at `tables`.
    async fn run(
        &self,
        tx: &mut Transaction,
        attempts: &[Attempt<Execution>],
        tables: Vec<i32>,
    ) -> Result<Vec<i64>, sqlx::Error> {
        let statement = attempts[0].input.statement;
        let wait = self.inserts.iter().find(|(id, _)| *id == statement && attempts.len() > 1).map(|(_, wait)| wait);
        let at_once = wait.filter(|wait| wait.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err());

        let function = statement.function(tx.schema());
        let singly = format!("array(select {function}(params) from jsonb_array_elements($1::jsonb) as params)");
        let counts = match at_once {
            Some(_) => format!("case when not {function}_all($1::jsonb) then {singly} end"),
            None => singly,
        };
        let sql = format!("select case when {}.take_turn($2, $3) then {counts} end", tx.schema());
        let query = sqlx::query_scalar(AssertSqlSafe(sql)).bind(parameters(attempts)).bind(tables);
        let rows: Option<Vec<i64>> = query.bind(self.turns.is_alone()).fetch_one(&mut **tx).await?;
        if let (Some(wait), Some(_)) = (at_once, &rows) {
            wait.store(SINGLY_FOR, Relaxed);
        }
        Ok(rows.unwrap_or_else(|| vec![1; attempts.len()]))
    }
}
