//! Reaching the mail server: its URL, TLS and authentication.

use std::{net::IpAddr, path::Path};

use effect::anyhow::{self, Context};
use lettre::transport::smtp::{
    Error,
    authentication::{Credentials, Mechanism},
    client::{AsyncSmtpConnection, Certificate, TlsParameters},
    extension::ClientId,
};
use percent_encoding::percent_decode_str;
use url::Url;

pub(super) const EXAMPLE: &str = "smtp://user:password@mail.example.com:587";

pub(super) struct Address {
    host: String,
    port: u16,
    security: Security,
    credentials: Option<Credentials>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Security {
    None,
    StartTls,
    Tls,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self, String> {
        let fix = || {
            format!("write a URL such as {EXAMPLE}, or smtps:// for port 465; it may end in ?tls=none or ?tls=required")
        };
        let url = Url::parse(text).map_err(|_| fix())?;
        let host = url.host_str().ok_or_else(fix)?.trim_matches(['[', ']']).to_owned();
        let is_local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        // STARTTLS is never merely offered: whoever can strip the offer could read the password and the mail.
        let (security, port) = match (url.scheme(), url.query()) {
            ("smtps", None) => (Security::Tls, 465),
            ("smtp", None) if is_local => (Security::None, 25),
            ("smtp", Some("tls=none")) => (Security::None, 25),
            ("smtp", None | Some("tls=required")) => (Security::StartTls, 587),
            _ => return Err(fix()),
        };
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let credentials = url.password().map(|password| Credentials::new(decode(url.username()), decode(password)));
        Ok(Self { host, port: url.port().unwrap_or(port), security, credentials })
    }
}

pub(super) struct Server {
    address: Address,
    tls: TlsParameters,
}

impl Server {
    pub fn new(address: Address, ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let mut tls = TlsParameters::builder(address.host.clone());
        if let Some(path) = ca_file {
            let pem = std::fs::read(path).with_context(|| format!("cannot read smtp.ca_file, {}", path.display()))?;
            tls = tls.add_root_certificate(Certificate::from_pem(&pem)?);
        }
        Ok(Self { tls: tls.build_rustls()?, address })
    }

    pub async fn connect(&self) -> Result<AsyncSmtpConnection, Error> {
        let (Address { host, port, security, credentials }, hello) = (&self.address, ClientId::default());
        let tls = (*security == Security::Tls).then(|| self.tls.clone());
        let mut connection =
            AsyncSmtpConnection::connect_tokio1((host.as_str(), *port), None, &hello, tls, None).await?;
        if *security == Security::StartTls {
            connection.starttls(self.tls.clone(), &hello).await?;
        }
        if let Some(credentials) = credentials {
            connection.auth(&[Mechanism::Plain, Mechanism::Login], credentials).await?;
        }
        Ok(connection)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_goes_without_tls_by_default() {
        let security = |url| Address::parse(url).map(|address| (address.security, address.port)).ok();
        assert_eq!(security("smtp://127.0.0.1:1025"), Some((Security::None, 1025)));
        assert_eq!(security("smtp://mail.example.com"), Some((Security::StartTls, 587)));
        assert_eq!(security("smtps://mail.example.com"), Some((Security::Tls, 465)));
        assert_eq!(security("smtp://mailpit:1025?tls=none"), Some((Security::None, 1025)));
        assert_eq!(security("smtp://mail.example.com?tls=maybe"), None);
    }
}
