//! What batched upserts share.

use effect::{Attempt, Outcome};

use crate::mapping::Upsert;

/// One bad row can fail a whole call. Where `call` gives nothing, its rows are halved until that row stands alone.
pub(crate) async fn in_halves<'a, F>(
    attempts: &'a [Attempt<Upsert>],
    call: impl Fn(&'a [Attempt<Upsert>]) -> F,
) -> Vec<Outcome>
where
    F: Future<Output = Result<Option<Vec<Outcome>>, Outcome>>,
{
    let (mut outcomes, mut waiting) = (Vec::new(), vec![attempts]);
    while let Some(rows) = waiting.pop() {
        match call(rows).await {
            Ok(Some(settled)) => outcomes.extend(settled),
            Ok(None) => waiting.extend([&rows[rows.len() / 2..], &rows[..rows.len() / 2]]),
            Err(outcome) => outcomes.extend(outcome.for_all(rows)),
        }
    }
    outcomes
}

/// Two upserts can race to create one record, and the loser's next try finds it. A conflict that lasts is real.
pub(crate) fn conflict(attempt: &Attempt<Upsert>, reason: String) -> Outcome {
    if attempt.number < 4 { Outcome::retry(reason) } else { Outcome::Rejected(reason) }
}
