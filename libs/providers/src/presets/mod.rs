mod github;
mod hmac;
mod hubspot;
mod paddle;
mod semitexa;
mod shopify;
mod slack;
mod standard_webhooks;
mod stripe;
mod twilio;
mod twilio_callbacks;
mod twilio_signature;

use std::sync::Arc;

use config::Section;

use crate::provider::Provider;

/// Reads a provider's own keys from its source's table.
type Read = fn(&Section) -> Option<Arc<dyn Provider>>;

/// The names go into event keys, so they never change.
const PRESETS: [(&str, Read); 11] = [
    ("stripe", stripe::read),
    ("shopify", |_| Some(Arc::new(shopify::Shopify))),
    ("paddle", |_| Some(Arc::new(paddle::Paddle))),
    ("github", |_| Some(Arc::new(github::GitHub))),
    ("hubspot", |_| Some(Arc::new(hubspot::HubSpot))),
    ("twilio", |_| Some(Arc::new(twilio::EventStreams))),
    ("twilio-callbacks", |_| Some(Arc::new(twilio_callbacks::Callbacks))),
    ("slack", |_| Some(Arc::new(slack::Slack))),
    ("standard-webhooks", |_| Some(Arc::new(standard_webhooks::StandardWebhooks))),
    ("semitexa", |_| Some(Arc::new(semitexa::Semitexa))),
    ("hmac", hmac::read),
];

pub use standard_webhooks::SigningKey;

pub fn names() -> impl Iterator<Item = &'static str> {
    PRESETS.into_iter().map(|(name, _)| name)
}

pub(crate) fn read(source: &Section) -> Option<(&'static str, Arc<dyn Provider>)> {
    let (name, read) = source.required_choice("provider", &PRESETS.map(|preset| (preset.0, preset)))?;
    Some((name, read(source)?))
}
