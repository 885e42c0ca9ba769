//! The crash campaign turns these off, one at a time, to show that its checker notices. Only a debug build can.

#[derive(Clone, Copy, Debug)]
pub enum Guard {
    /// Receipts and effect keys, which let an event act only once.
    Claim,
    /// A worker that has lost its lease may not send.
    Fence,
    /// An action that is older than its resource's position does not run.
    Position,
    /// "Sending" is committed before the point of no return.
    Sending,
}

impl Guard {
    #[cfg(debug_assertions)]
    pub fn is_off(self) -> bool {
        static NAME: std::sync::LazyLock<Option<String>> =
            std::sync::LazyLock::new(|| std::env::var("HOOKLATCH_DISABLED_GUARD").ok());
        NAME.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(&format!("{self:?}")))
    }

    #[cfg(not(debug_assertions))]
    pub const fn is_off(self) -> bool {
        false
    }
}
