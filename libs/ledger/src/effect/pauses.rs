use crate::{Error, Transaction, values::brief};

/// `kind` is `operator` or `destination`. Without a reason, the pause is lifted.
pub async fn set(tx: &mut Transaction, kind: &str, reason: Option<&str>) -> Result<(), Error> {
    let query = match reason {
        Some(reason) => tx
            .query("insert into {schema}.pauses (kind, reason) values ($1, $2) on conflict (kind) do update set reason = $2, seen_at = now()")
            .bind(kind)
            .bind(brief(reason)),
        None => tx.query("delete from {schema}.pauses where kind = $1").bind(kind),
    };
    query.execute(&mut **tx).await?;
    Ok(())
}

/// Makes the operator's pause agree with the newest decision on record.
pub(crate) async fn recall(tx: &mut Transaction) -> Result<(), Error> {
    let newest = tx.query_as::<(bool, String)>(
        "select decision = 'pause', actor || ': ' || note from {schema}.decisions
         where decision in ('pause', 'resume') order by at desc limit 1",
    );
    let (is_paused, reason) = newest.fetch_one(&mut **tx).await?;
    set(tx, "operator", is_paused.then_some(&reason)).await
}

/// The number of the last `resume`, if there was one in the last hour.
pub async fn last_resume(tx: &mut Transaction) -> Result<Option<i64>, Error> {
    let query = tx.query_scalar(
        "select max(number) from (select number from {schema}.decisions where decision = 'resume' and at > now() - interval '1 hour' offset 0) resumes",
    );
    Ok(query.fetch_one(&mut **tx).await?)
}

/// Each pause in force: its kind, its reason, and since when.
pub async fn current(tx: &mut Transaction) -> Result<Vec<(String, String, crate::Time)>, Error> {
    let query = tx.query_as(
        "select kind, reason, since from {schema}.pauses where kind = 'operator' or seen_at > now() - interval '10s'",
    );
    Ok(query.fetch_all(&mut **tx).await?)
}
