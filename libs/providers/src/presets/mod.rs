mod app;
mod github;
mod hmac;
mod hubspot;
mod paddle;
mod poll;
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
const PRESETS: [(&str, Read); 13] = [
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
    ("app", |_| Some(Arc::new(app::App))),
    ("poll", |_| Some(Arc::new(poll::Poll))),
];

pub(crate) use poll::Poll;
pub use standard_webhooks::SigningKey;

/// The providers that deliver requests.
pub fn names() -> impl Iterator<Item = &'static str> {
    PRESETS.into_iter().map(|(name, _)| name).filter(|name| *name != "poll")
}

pub(crate) fn read(source: &Section) -> Option<(&'static str, Arc<dyn Provider>)> {
    let (name, read) = source.required_choice("provider", &PRESETS.map(|preset| (preset.0, preset)))?;
    Some((name, read(source)?))
}
