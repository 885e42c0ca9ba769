//! Actions that are likely to fail together. A worker judges failure lane by lane, and lets lanes take turns.

use envelope::KeyBuilder;
use serde::{Deserialize, Serialize};

/// The upper bits stand for a tenant, account and rule, which make a **group** of lanes. The lower ones tell the group's lanes
/// apart, as a URL's path does. Ledgers store it, so keep the hashes as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lane(pub i64);

/// A path may name each object, so there has to be a limit to a group's lanes.
const PATHS: u64 = 1022;
const GROUP: i64 = !1023;

impl Lane {
    pub fn new(tenant: &str, account: &str, rule: &str, path: Option<&str>) -> Self {
        let hash = |key: KeyBuilder| key.finish().as_u64_pair().0;
        let group = hash(KeyBuilder::new("lane").part(tenant).part(account).part(rule)) >> 1;
        let own =
            path.map_or(u64::from(!account.is_empty()), |path| 2 + hash(KeyBuilder::new("path").part(path)) % PATHS);
        Self(group as i64 & GROUP | own as i64)
    }

    pub fn group(self) -> Self {
        Self(self.0 & GROUP)
    }

    /// Whether it has an account or a path, so that others like it are to be expected.
    pub fn is_one_of_many(self) -> bool {
        self != self.group()
    }
}
