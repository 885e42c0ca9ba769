use percent_encoding::percent_decode_str;

pub(crate) const EXAMPLE: &str = "nats://127.0.0.1:4222";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Broker {
    Nats,
    Kafka,
}

/// `stream.url`, taken apart.
pub(crate) struct Address {
    pub broker: Broker,
    /// Each as `host:port`.
    pub servers: Vec<String>,
    pub tls: bool,
    /// A user without a password is a NATS token.
    pub user: Option<String>,
    pub password: Option<String>,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self, String> {
        Self::try_parse(url).ok_or_else(|| format!("write a URL such as {EXAMPLE} or kafka://host:9092,host:9092"))
    }

    fn try_parse(url: &str) -> Option<Self> {
        let (scheme, hosts) = url.split_once("://")?;
        let (broker, tls, port) = match scheme.to_lowercase().as_str() {
            "nats" => (Broker::Nats, false, 4222),
            "tls" | "nats+tls" => (Broker::Nats, true, 4222),
            "kafka" => (Broker::Kafka, false, 9092),
            "kafka+tls" => (Broker::Kafka, true, 9092),
            _ => return None,
        };
        // NATS users tend to repeat the scheme for each server.
        let parse = |host: &str| url::Url::parse(&format!("x://{}", host.trim().rsplit("://").next()?)).ok();
        let urls: Vec<_> = hosts.split(',').map(parse).collect::<Option<_>>()?;
        let server = |url: &url::Url| Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(port)));
        let decode = |text: &str| {
            Some(percent_decode_str(text).decode_utf8_lossy().into_owned()).filter(|text| !text.is_empty())
        };
        let servers = urls.iter().map(server).collect::<Option<_>>()?;
        Some(Self {
            broker,
            servers,
            tls,
            user: decode(urls[0].username()),
            password: urls[0].password().and_then(decode),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_its_broker_servers_and_user() {
        let kafka = Address::parse("kafka+tls://app:p%40ss@a:9093, b").unwrap();
        assert_eq!((kafka.broker, kafka.tls, kafka.password.as_deref()), (Broker::Kafka, true, Some("p@ss")));
        assert_eq!(kafka.servers, ["a:9093", "b:9092"]);
        assert_eq!(Address::parse("nats://[::1],nats://b:1/").unwrap().servers, ["[::1]:4222", "b:1"]);
        assert!(Address::parse("amqp://a").is_err() && Address::parse("kafka://").is_err());
    }
}
