//! The email effect: one message to one recipient for each action.

mod letter;
mod resend;
mod smtp;

use effect::{Definition, Setup};

pub fn define(setup: &Setup) -> Option<Definition> {
    if setup.section.has("resend") {
        Definition::remote::<resend::Resend>(setup)
    } else {
        Definition::remote::<smtp::Smtp>(setup)
    }
}
