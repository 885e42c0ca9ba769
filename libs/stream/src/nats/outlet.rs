use std::{error::Error as _, time::Duration};

use async_nats::jetstream::{self, ErrorCode, context::PublishErrorKind, message::PublishMessage};
use async_trait::async_trait;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::Nats;
use crate::outlet::{Message, Outlet, Unsent};

/// With these escaped, a key is one token of a subject.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'.').add(b'*').add(b'>');

/// A server ends the connection of a client that sends a longer line than 4 KiB.
const MAX_SUBJECT: usize = 1024;

#[async_trait]
impl Outlet for Nats {
    async fn check(&self, remembers_for: Duration) -> Result<(), String> {
        let (connection, subject) = (self.connection().await.map_err(|error| error.to_string())?, &self.settings.name);
        let name = connection.jetstream.stream_by_subject(subject).await;
        let name = name.map_err(|error| format!("no JetStream stream was found for the subject {subject}: {error}"))?;
        let stream = connection.jetstream.get_stream(&name).await.map_err(|error| error.to_string())?;
        match stream.cached_info().config.duplicate_window {
            window if window > remembers_for => Ok(()),
            window => Err(format!(
                "the stream {name} remembers a message's ID for {window:?}; raise its `duplicate_window`, or lower `dedupe_window`"
            )),
        }
    }

    async fn send(&self, Message { id, key, headers, body }: Message<'_>) -> Result<String, Unsent> {
        let connection = self.connection().await.map_err(|error| Unsent::Unavailable(error.to_string()))?;
        let key = utf8_percent_encode(key, ESCAPED).to_string();
        let subject = self.settings.name.replace('*', &key);
        if subject.len() > MAX_SUBJECT {
            return Err(Unsent::Refused("the key is too long for a subject".into()));
        }
        let message =
            PublishMessage::build().payload(body).message_id(&id).header("webhook-id", id).header("hooklatch-key", key);
        let message =
            headers.iter().fold(message, |message, (name, value)| message.header(name.as_str(), value.as_str()));
        // The first wait only queues the message; the second is the acknowledgement.
        let error = match async { connection.jetstream.send_publish(subject, message).await?.await }.await {
            Ok(stored) => return Ok(format!("{}:{}", stored.stream, stored.sequence)),
            Err(error) => error,
        };
        let answer = error.source().and_then(|cause| cause.downcast_ref::<jetstream::Error>());
        let text = telemetry::chain(&error);
        Err(match (error.kind(), answer.map(jetstream::Error::error_code)) {
            (PublishErrorKind::MaxPayloadExceeded, _) | (_, Some(ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM)) => {
                Unsent::Refused(text)
            }
            (PublishErrorKind::StreamNotFound, _) | (_, Some(ErrorCode::STREAM_STORE_FAILED)) => {
                Unsent::Unavailable(text)
            }
            _ => Unsent::InDoubt(text),
        })
    }
}
