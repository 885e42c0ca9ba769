//! Each kind of key or ID has a type of its own, so that one cannot be passed where another is meant.

use std::{fmt, ops::Deref, str::FromStr};

use uuid::Uuid;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        #[cfg_attr(feature = "sqlx", derive(sqlx::Type), sqlx(transparent))]
        #[cfg_attr(feature = "utoipa", derive(utoipa::ToSchema))]
        pub struct $name(Uuid);

        impl From<Uuid> for $name {
            fn from(uuid: Uuid) -> Self {
                Self(uuid)
            }
        }

        impl Deref for $name {
            type Target = Uuid;

            fn deref(&self) -> &Uuid {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = uuid::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }
    )*};
}

ids! {
    /// One thing that happened at a provider.
    EventKey,
    /// One piece of business work: an action.
    EffectKey,
    /// A thing whose state actions write.
    ResourceKey,
    /// A person, for erasure.
    SubjectKey,
    /// What actions wait for, or are cancelled by: a rule's `wait_for` or `cancel_on`, with the value of its key.
    SignalKey,
    /// One arrival of an event. It begins with its time.
    DeliveryId,
    /// One worker's right to make one attempt.
    LeaseId,
    /// One replay or preview. It begins with its time.
    ReplayId,
    /// One request by which a person decides about actions.
    DecisionId,
}
