//! Marks: what a ledger publishes on the stream, so that it can read it back after a restore. A mark is stored in the
//! transaction that it tells of, and relayed afterwards. It has keys and IDs, and no content or notes.

use envelope::{EffectKey, Key};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Error, Statement, Time, Transaction, erasures::Person};

/// So many fit one message at a broker's default limit.
pub const PER_MESSAGE: usize = 1000;

/// Streams keep a list of these as JSON. Rename nothing in it, and give a new field a default.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Action(machine::Mark),
    /// The key was imported.
    Imported(EffectKey),
    Erased(Person, Timestamp),
    Decision(Decision),
    /// The effect was given this source, by its name in keys, and skips its events from before that time.
    Start(String, Timestamp),
}

/// Rows of the table `decisions`, without their note.
#[derive(Clone, Serialize, Deserialize)]
pub struct Decision {
    pub at: Time,
    pub actor: String,
    pub decision: String,
    pub subjects: Vec<Key>,
}

/// The bodies of the messages that carry these marks.
pub fn encode(marks: &[Mark]) -> Vec<String> {
    marks.chunks(PER_MESSAGE).map(|marks| serde_json::to_string(marks).expect("marks have only text as keys")).collect()
}

pub fn decode(body: &[u8]) -> Result<Vec<Mark>, Error> {
    Ok(serde_json::from_slice(body)?)
}

pub(crate) fn write(write: &mut Statement, marks: &[Mark]) {
    write.rows(&encode(marks)).column("body", String::as_str).insert_into("marks");
}

pub async fn add(tx: &mut Transaction, marks: &[Mark]) -> Result<(), Error> {
    let mut statement = Statement::default();
    write(&mut statement, marks);
    statement.fetch(tx).await.map(drop)
}

/// Takes out the oldest bodies, about a megabyte of them. The caller commits once the broker has them.
pub async fn take(tx: &mut Transaction) -> Result<Vec<String>, Error> {
    Ok(tx.query_scalar(include_str!("../sql/marks_take.sql")).fetch_all(&mut **tx).await?)
}

impl Decision {
    /// Puts the decision back on record, and gives whether the ledger had forgotten it. A pause, or the closing of gaps,
    /// takes effect again. What a decision did to an action has a mark of its own.
    pub async fn recall(&self, tx: &mut Transaction) -> Result<bool, Error> {
        let insert = tx.query_scalar(include_str!("../sql/decision_recall.sql")).bind(self.at).bind(&self.actor);
        let is_new = insert.bind(&self.decision).bind(&self.subjects).fetch_one(&mut **tx).await?;
        match self.decision.as_str() {
            "pause" | "resume" if is_new => crate::effect::pauses::recall(tx).await?,
            "close-gaps" if is_new => crate::journal::close_gaps(tx, self.at.0).await?,
            _ => {}
        }
        Ok(is_new)
    }
}
