use std::time::Duration;

use async_trait::async_trait;
use rdkafka::{
    error::RDKafkaErrorCode,
    message::{Header, OwnedHeaders},
    producer::{FutureRecord, Producer},
};

use super::Kafka;
use crate::{
    Error,
    outlet::{Message, Outlet, Unsent},
};

#[async_trait]
impl Outlet for Kafka {
    /// A record that times out may have been written. So nothing is sent to a broker that does not answer this.
    async fn check(&self, _: Duration) -> Result<(), String> {
        match self.describe().await {
            Err(Error::Missing(topic)) => Err(format!("{topic} does not exist")),
            described => described.map(drop).map_err(|error| error.to_string()),
        }
    }

    async fn send(&self, Message { id, key, headers, body }: Message<'_>) -> Result<String, Unsent> {
        let unavailable = |error: Error| Unsent::Unavailable(error.to_string());
        let producer = self.producer().map_err(unavailable)?;
        self.0.clients.sign_in(producer.client()).await.map_err(unavailable)?;
        let all = headers.iter().map(|(name, value)| (name.as_str(), value)).chain([("webhook-id", &id)]);
        let headers = all.fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: Some(value) }));
        let record = FutureRecord::to(self.topic()).key(key).payload(&body[..]).headers(headers);
        let error = match producer.send(record, Duration::ZERO).await {
            Ok(stored) => return Ok(format!("{}:{}", stored.partition, stored.offset)),
            Err((error, _)) => error,
        };
        use RDKafkaErrorCode::*;
        Err(match error.rdkafka_error_code() {
            Some(MessageSizeTooLarge | InvalidRecord) => Unsent::Refused(error.to_string()),
            Some(QueueFull | TopicAuthorizationFailed | ClusterAuthorizationFailed) => {
                Unsent::Unavailable(error.to_string())
            }
            _ => Unsent::InDoubt(error.to_string()),
        })
    }
}
