//! A rule's templates, and the message that they make of an event.

use std::time::Duration;

use effect::{Action, Attempt, Escape, Event, PlanError, Section, Template, rules::Error};
use lettre::{
    Message,
    message::{Mailbox, MultiPart, SinglePart},
};
use serde::{Deserialize, Serialize};

/// A provider that replays last month must not have last month's mail go out.
pub(crate) const MAX_AGE: Option<Duration> = Some(Duration::from_secs(3 * 86_400));

pub(crate) struct Templates {
    to: Template,
    subject: Template,
    text: Option<Template>,
    html: Option<Template>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Letter {
    pub to: String,
    pub subject: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub html: Option<String>,
}

impl Templates {
    pub fn read(rule: &Section) -> Option<Self> {
        let to = Template::required(rule, "to", "{{ body.data.object.customer_email }}");
        let subject = Template::required(rule, "subject", "Your receipt");
        let text = if rule.has("html") {
            Template::optional(rule, "text", Escape::Text)
        } else {
            Template::required(rule, "text", "Thank you.")
        };
        let html = Template::optional(rule, "html", Escape::Html);
        Some(Self { to: to?, subject: subject?, text, html })
    }

    pub fn plan(&self, event: &Event) -> Result<Vec<Action<Letter>>, PlanError> {
        let context = event.context();
        let to = self.to.render(context)?.trim().to_owned();
        mailbox(&to).ok_or_else(|| Error("`to` is not exactly one email address".into()))?;
        // A line break from a payload must not start a header of its own.
        let subject = self.subject.render(context)?;
        let subject = Vec::from_iter(subject.split(char::is_control).filter(|part| !part.is_empty())).join(" ");
        let render =
            |template: &Option<Template>| template.as_ref().map(|template| template.render(context)).transpose();
        Ok(vec![Action::new(Letter { to, subject, text: render(&self.text)?, html: render(&self.html)? })])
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
    let message = Message::builder()
        .from(from.clone())
        .to(mailbox(&letter.to).ok_or("the recipient is not an email address")?)
        .subject(&letter.subject)
        .message_id(Some(message_id(attempt, from)));
    let message = match (letter.text.clone(), letter.html.clone()) {
        (Some(text), Some(html)) => message.multipart(MultiPart::alternative_plain_html(text, html)),
        (None, Some(html)) => message.singlepart(SinglePart::html(html)),
        (text, None) => message.singlepart(SinglePart::plain(text.unwrap_or_default())),
    };
    message.map_err(|error| error.to_string())
}
