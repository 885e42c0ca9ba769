//! The promises, which must hold on every broker.

mod changes;
mod crashes;
mod duplicates;
mod ingress;
mod order;
mod outages;
