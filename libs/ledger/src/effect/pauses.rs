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

/// Each pause in force: its kind, its reason, and since when.
pub async fn current(tx: &mut Transaction) -> Result<Vec<(String, String, crate::Time)>, Error> {
    let query = tx.query_as(
        "select kind, reason, since from {schema}.pauses where kind = 'operator' or seen_at > now() - interval '10s'",
    );
    Ok(query.fetch_all(&mut **tx).await?)
}
