//! Tests turn these off, one at a time, to show that they would notice the fault. Only a debug build can.

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Guard {
    /// Receipts and effect keys, which let an event act only once.
    Claim,
    /// A worker that has lost its lease may not send.
    Fence,
    /// An action that is older than its resource's position does not run.
    Position,
    /// "Sending" is committed before the point of no return.
    Sending,
    /// An action that a replay withdrew does not stand in the way of the one that takes its place.
    Withdrawal,
    /// An action that a person dismissed leaves no trace on its resource.
    Dismissal,
    /// Accepting a version from quarantine corrects waiting work only.
    Acceptance,
    /// Whether an attempt in doubt may be repeated depends on where it went, and under which guarantee.
    Terms,
    /// Planning one action again does not bring back its event's other actions, whose records may have been pruned.
    Pruned,
    /// Attempts and decisions are published as marks, so that a restored ledger can read them back.
    Marks,
}

#[cfg(debug_assertions)]
thread_local! {
    static OFF: std::cell::Cell<Option<Guard>> =
        std::env::var("HOOKLATCH_DISABLED_GUARD").ok().and_then(|name| name.parse().ok()).into();
}

impl Guard {
    /// For the rest of this thread's life. `HOOKLATCH_DISABLED_GUARD` does the same for a whole process.
    #[cfg(debug_assertions)]
    pub fn turn_off(self) {
        OFF.set(Some(self));
    }

    #[cfg(debug_assertions)]
    pub fn is_off(self) -> bool {
        OFF.get() == Some(self)
    }

    #[cfg(not(debug_assertions))]
    pub const fn is_off(self) -> bool {
        false
    }
}
