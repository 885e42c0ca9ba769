//! The email effect: one message to one recipient for each action.

mod letter;
mod smtp;

use effect::{Definition, Setup};

pub fn define(setup: &Setup) -> Option<Definition> {
    Definition::remote::<smtp::Smtp>(setup)
}
