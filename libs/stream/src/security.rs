use std::path::PathBuf;

use config::{Fault, Hidden, Secret, Section};

use crate::address::Address;

/// The keys of `[stream]` for TLS and signing in.
#[derive(Clone)]
pub(crate) struct Security {
    tls: Tls,
    sasl: &'static str,
    user: Option<Secret>,
    password: Option<Secret>,
    token: Option<Secret>,
    credentials: Option<Secret>,
}

#[derive(Clone)]
pub(crate) struct Tls {
    pub ca_file: Option<PathBuf>,
    /// A certificate and its key.
    pub client: Option<(PathBuf, PathBuf)>,
}

/// The same with its secrets read, and with what the URL says.
pub(crate) struct Access {
    pub servers: Vec<String>,
    pub tls: Option<Tls>,
    pub sasl: &'static str,
    pub login: Option<(String, String)>,
    pub token: Option<String>,
    /// The text of a NATS credentials file.
    pub credentials: Option<String>,
}

impl Security {
    pub fn read(stream: &Section) -> Self {
        let tls = stream.section("tls");
        for (section, one, other) in [(&tls, "cert_file", "key_file"), (stream, "user", "password")] {
            if section.has(one) != section.has(other) {
                section.fault(
                    if section.has(one) { other } else { one },
                    "is missing",
                    format_args!("give both `{one}` and `{other}`"),
                );
            }
        }
        let mechanisms = [("scram-sha-512", "SCRAM-SHA-512"), ("scram-sha-256", "SCRAM-SHA-256"), ("plain", "PLAIN")];
        let secret = |key| stream.secret(key, Hidden::parse);
        Self {
            tls: Tls { ca_file: tls.file("ca_file"), client: tls.file("cert_file").zip(tls.file("key_file")) },
            sasl: stream.choice("sasl", &mechanisms).unwrap_or(mechanisms[0].1),
            user: secret("user"),
            password: secret("password"),
            token: secret("token"),
            credentials: secret("credentials"),
        }
    }

    pub fn resolve(&self, address: Address) -> Result<Access, Fault> {
        let read = |secret: &Option<Secret>| {
            secret.as_ref().map(|secret| Ok(secret.resolve()?.expose().to_owned())).transpose()
        };
        let wants_tls = address.tls || self.tls.ca_file.is_some() || self.tls.client.is_some();
        let url_token = address.user.clone().filter(|_| address.password.is_none());
        Ok(Access {
            servers: address.servers,
            tls: wants_tls.then(|| self.tls.clone()),
            sasl: self.sasl,
            login: read(&self.user)?.zip(read(&self.password)?).or(address.user.zip(address.password)),
            token: read(&self.token)?.or(url_token),
            credentials: read(&self.credentials)?,
        })
    }
}
