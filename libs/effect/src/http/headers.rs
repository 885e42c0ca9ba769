//! The headers that a rule makes of an event, for a request or a message.

use config::Section;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reqwest::header::HeaderName;

use crate::{Escape, Event, PlanError, Template};

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

const USUAL: [&str; 3] = ["hooklatch-event-type", "hooklatch-event-id", "hooklatch-source"];

/// These say how a request is framed, or are what "once" and the signature rest on.
const RESERVED: [&str; 10] = [
    "host",
    "connection",
    "content-length",
    "transfer-encoding",
    "idempotency-key",
    "webhook-id",
    "webhook-timestamp",
    "webhook-signature",
    "nats-msg-id",
    "traceparent",
];

/// A rule's `headers.*`.
pub struct EventHeaders(Vec<(String, Template)>);

impl EventHeaders {
    pub fn read(rule: &Section) -> Self {
        let table = rule.section("headers");
        let header = |key: &str| {
            match key.parse::<HeaderName>() {
                Err(_) => table.fault(key, "this is not a header's name", "use letters, digits and `-`"),
                Ok(name) if RESERVED.contains(&name.as_str()) => table.fault(key, "hooklatch sets it", "remove it"),
                Ok(_) => {}
            }
            Some((key.to_owned(), Template::optional(&table, key, Escape::Text)?))
        };
        Self(table.keys().filter_map(header).collect())
    }

    /// Those of the headers that do not merely name the event.
    pub fn own(headers: &[(String, String)]) -> Vec<(String, String)> {
        headers.iter().filter(|(name, _)| !USUAL.contains(&name.as_str())).cloned().collect()
    }

    /// The event's type, ID and source, and then the rule's own headers. One that comes out empty is left out.
    pub fn render(&self, event: &Event) -> Result<Vec<(String, String)>, PlanError> {
        let values =
            [event.event_type, event.id, event.source()].map(|value| utf8_percent_encode(value, ESCAPED).to_string());
        let usual = USUAL.map(String::from).into_iter().zip(values);
        let is_replaced = |name: &str| self.0.iter().any(|(own, _)| own.eq_ignore_ascii_case(name));
        let mut headers = Vec::from_iter(usual.filter(|(name, _)| !is_replaced(name)));
        for (name, template) in &self.0 {
            let value = template.render(event.context())?.trim().to_owned();
            if value.contains(char::is_control) {
                return Err(rules::Error(format!("the header {name} has a line break or another control character")));
            }
            headers.push((name.clone(), value));
        }
        headers.retain(|(_, value)| !value.is_empty());
        Ok(headers)
    }
}
