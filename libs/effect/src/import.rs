use envelope::{ResourceKey, Scope};

use crate::ImportRow;

pub(crate) const REFUSAL: &str = "this effect has no rows of its own to import; for business keys, name a rule";

/// What an earlier system knew, for the effect's own tables. The rows of people who were erased are left out.
pub struct Import<'a> {
    /// The tenant's name in keys, as events give it.
    pub tenant: &'a str,
    pub rows: Vec<ImportRow>,
    pub(crate) scope: &'a Scope,
    pub(crate) effect: &'a str,
}

impl Import<'_> {
    /// What [`Attempt::resource`](crate::Attempt::resource) is for an action of the row's account that names `resource`.
    pub fn resource(&self, row: &ImportRow, resource: &str) -> ResourceKey {
        self.scope.resource_key(&row.account, self.effect, resource)
    }
}
