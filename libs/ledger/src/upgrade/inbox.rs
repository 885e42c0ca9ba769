use jiff::Timestamp;
use sqlx::types::Json;

use super::Upgrade;
use crate::{Error, Statement, inbox::search};

impl Upgrade<'_> {
    pub(super) async fn inbox(&mut self) -> Result<(), Error> {
        let pages = self.prepare("events", "received_at").await?;
        for (done, [first, end]) in pages.iter().enumerate() {
            self.tell("events", done, pages.len());
            let (mut tx, mut write, now) = (self.begin().await?, Statement::default(), Timestamp::now());
            let page = tx.query_scalar::<Option<Json<Vec<_>>>>(include_str!("../../sql/upgrade/events_move.sql"));
            let moved = page.bind(first).bind(end).fetch_one(&mut *tx).await?;
            search::add(&mut write, moved.into_iter().flat_map(|events| events.0));
            crate::search::sort(&mut tx, now).await?;
            write.commit(tx, now).await?;
        }
        if pages.is_empty() { Ok(()) } else { self.analyze("analyze {schema}.keys, {schema}.event_history").await }
    }
}
