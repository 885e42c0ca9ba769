//! A rule's templates, and the message that they make of an event.

use effect::{Action, Attempt, Event, PlanError, Section, Template, rules::Error};
use lettre::{
    Message,
    message::{Mailbox, SinglePart},
};
use serde::{Deserialize, Serialize};

pub(crate) struct Templates {
    to: Template,
    subject: Template,
    text: Template,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Letter {
    pub to: String,
    pub subject: String,
    pub text: String,
}

impl Templates {
    pub fn read(rule: &Section) -> Option<Self> {
        let to = Template::required(rule, "to", "{{ body.data.object.customer_email }}");
        let subject = Template::required(rule, "subject", "Your receipt");
        let text = Template::required(rule, "text", "Thank you.");
        Some(Self { to: to?, subject: subject?, text: text? })
    }

    pub fn plan(&self, event: &Event) -> Result<Vec<Action<Letter>>, PlanError> {
        let context = event.context();
        let to = self.to.render(context)?.trim().to_owned();
        mailbox(&to).ok_or_else(|| Error("`to` is not exactly one email address".into()))?;
        // A line break from a payload must not start a header of its own.
        let subject = self.subject.render(context)?;
        let subject = Vec::from_iter(subject.split(char::is_control).filter(|part| !part.is_empty())).join(" ");
        Ok(vec![Action::new(Letter { to, subject, text: self.text.render(context)? })])
    }
}

/// The key `from` of the effect.
pub(crate) fn read_sender(effect: &Section) -> Option<Mailbox> {
    const EXAMPLE: &str = "\"Shop <billing@example.com>\"";
    let sender = mailbox(&effect.required::<String>("from", EXAMPLE)?);
    if sender.is_none() {
        effect.fault("from", "this is not one email address", format_args!("write it as {EXAMPLE}"));
    }
    sender
}

fn mailbox(text: &str) -> Option<Mailbox> {
    text.parse().ok().filter(|_| !text.contains(char::is_control))
}

/// The same on every attempt, so that a person can look for the message by it.
pub(crate) fn message_id(attempt: &Attempt<Letter>, from: &Mailbox) -> String {
    format!("<{}@{}>", attempt.key, from.email.domain())
}

pub(crate) fn compose(attempt: &Attempt<Letter>, from: &Mailbox) -> Result<Message, String> {
    let letter = &attempt.input;
    Message::builder()
        .from(from.clone())
        .to(mailbox(&letter.to).ok_or("the recipient is not an email address")?)
        .subject(&letter.subject)
        .message_id(Some(message_id(attempt, from)))
        .singlepart(SinglePart::plain(letter.text.clone()))
        .map_err(|error| error.to_string())
}
