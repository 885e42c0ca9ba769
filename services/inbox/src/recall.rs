//! Makes again the erasures and decisions that a restored inbox has forgotten.

use ledger::{
    Error, Ledger, erasures,
    inbox::{self, quarantine},
    marks::Mark,
    restores::Recovered,
};

pub(crate) async fn marks(ledger: &Ledger, marks: &[Mark]) -> Result<Recovered, Error> {
    let (mut tx, mut recovered) = (ledger.begin().await?, Recovered::default());
    for mark in marks {
        match mark {
            Mark::Erased(person, at) if erasures::add(&mut tx, person.subject, *at).await? => {
                inbox::erasure::erase(&mut tx, person.subject).await?;
                recovered.has_forgotten = true;
            }
            Mark::Decision(decision) => {
                recovered.decisions += i64::from(decision.recall(&mut tx).await?);
                // At both readings, as the entry may only come back with the events.
                match (decision.decision.as_str(), &decision.subjects[..]) {
                    (word @ (quarantine::KEEP | quarantine::ACCEPT), [id]) => {
                        quarantine::close(&mut tx, (*id).into(), word == quarantine::ACCEPT).await?;
                    }
                    ("cancel", [id]) => {
                        let cancel = tx.query(
                            "update {schema}.replays set state = 'cancelled', finished_at = now() where id = $1 and state = 'running'",
                        );
                        cancel.bind(id).execute(&mut *tx).await?;
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }
    recovered.has_forgotten |= recovered.decisions > 0;
    tx.commit().await.map(|()| recovered)
}
