//! The CRM effect: upserts a record by a unique property, and keeps each field at its newest event.

mod batch;
mod hubspot;
mod mapping;
mod postgres;
mod salesforce;

use effect::{Definition, Setup};

type Define = fn(&Setup) -> Option<Definition>;

const DESTINATIONS: [(&str, Define); 3] = [
    ("postgres", Definition::transactional::<postgres::Postgres>),
    ("hubspot", Definition::remote::<hubspot::HubSpot>),
    ("salesforce", Definition::remote::<salesforce::Salesforce>),
];

pub fn define(setup: &Setup) -> Option<Definition> {
    let define = setup.section.required_choice("destination", &DESTINATIONS);
    if define.is_none() {
        setup.section.skip();
    }
    define?(setup)
}
