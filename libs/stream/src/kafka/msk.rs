//! Amazon MSK's IAM sign-in. The token is a presigned URL for the action `kafka-cluster:Connect`, which is never fetched:
//! the broker checks its signature.
//!
//! Credentials come from the configuration, or from the environment variables that the AWS SDKs read. The instance
//! metadata service is never asked.

use std::{
    env,
    time::{Duration, SystemTime},
};

use aws_credential_types::Credentials;
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign},
    sign::v4::SigningParams,
};
use base64::prelude::*;
use config::{Fault, Hidden, Secret, Section};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::RequestBuilder;
use serde_json::Value;

use super::oauth::{Token, http_client, no_token};
use crate::Error;

/// As in Amazon's own signers.
const LIFETIME: Duration = Duration::from_secs(900);

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// The table `[stream.msk_iam]`.
#[derive(Clone)]
pub(crate) struct Settings {
    region: String,
    access_key_id: Option<Secret>,
    secret_access_key: Option<Secret>,
    session_token: Option<Secret>,
}

impl Settings {
    pub fn read(section: &Section) -> Option<Self> {
        let region: Option<String> = section.required("region", "\"eu-west-1\"");
        // It becomes part of the name of the host that is sent the pod's token.
        let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        if region.as_ref().is_some_and(|region| region.is_empty() || !region.bytes().all(is_allowed)) {
            section.fault("region", "this is not a region", "write the cluster's, such as \"eu-west-1\"");
        }
        let keys = ["access_key_id", "secret_access_key", "session_token"];
        if keys.iter().any(|key| section.has(key)) {
            for key in keys[..2].iter().filter(|key| !section.has(key)) {
                section.fault(key, "is missing", "give both `access_key_id` and `secret_access_key`");
            }
        }
        let [access_key_id, secret_access_key, session_token] = keys.map(|key| section.secret(key, Hidden::parse));
        Some(Self { region: region?, access_key_id, secret_access_key, session_token })
    }
}

pub(super) struct Signer {
    region: String,
    /// From the configuration.
    given: Option<Credentials>,
}

impl Signer {
    pub fn new(settings: &Settings) -> Result<Self, Fault> {
        let read = |secret: &Option<Secret>| -> Result<_, Fault> {
            secret.as_ref().map(|secret| Ok(secret.resolve()?.expose().to_owned())).transpose()
        };
        let (key, session) =
            (read(&settings.access_key_id)?.zip(read(&settings.secret_access_key)?), read(&settings.session_token)?);
        let given = key.map(|(id, secret)| Credentials::new(id, secret, session, None, "configuration"));
        Ok(Self { region: settings.region.clone(), given })
    }

    /// Each token gets fresh credentials, and is renewed halfway to its own end or to theirs.
    pub async fn token(&self) -> Result<Token, Error> {
        let (credentials, now) = (self.credentials().await?, Timestamp::now());
        let left = credentials.expiry().map_or(Ok(LIFETIME), |expiry| expiry.duration_since(system_time(now)));
        let left =
            left.map_err(|_| Error::Unavailable("AWS gave credentials that have expired; check the clock".into()))?;
        let url = presign(&self.region, credentials, now)
            .map_err(|error| Error::Unfit(format!("the token for MSK could not be signed: {error}")))?;
        Token::new(&BASE64_URL_SAFE_NO_PAD.encode(url), now, left.min(LIFETIME))
    }

    /// In the order of the AWS SDKs.
    async fn credentials(&self) -> Result<Credentials, Error> {
        if let Some(given) = &self.given {
            Ok(given.clone())
        } else if let Some((id, secret)) = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")) {
            Ok(Credentials::new(id, secret, variable("AWS_SESSION_TOKEN"), None, "environment"))
        } else if let Some((role, file)) = variable("AWS_ROLE_ARN").zip(variable("AWS_WEB_IDENTITY_TOKEN_FILE")) {
            self.assume_role(&role, &read_token(&file)?).await
        } else if let Some(url) = variable("AWS_CONTAINER_CREDENTIALS_FULL_URI") {
            ask_container_endpoint(&url).await
        } else {
            Err(Error::Unfit(
                "there are no AWS credentials for MSK: give the pod an IAM role, set AWS_ACCESS_KEY_ID and \
                 AWS_SECRET_ACCESS_KEY, or write `stream.msk_iam.access_key_id` and `secret_access_key`"
                    .into(),
            ))
        }
    }

    /// IAM roles for service accounts. This call to STS needs no signature.
    async fn assume_role(&self, role: &str, token: &str) -> Result<Credentials, Error> {
        let url = variable("AWS_ENDPOINT_URL_STS").or_else(|| variable("AWS_ENDPOINT_URL")).unwrap_or_else(|| {
            format!(
                "https://sts.{}.amazonaws.com{}",
                self.region,
                if self.region.starts_with("cn-") { ".cn" } else { "" }
            )
        });
        // The name is part of the principal, which Kafka does not let a connection change when it signs in again.
        let session = variable("AWS_ROLE_SESSION_NAME").unwrap_or_else(|| "hooklatch".into());
        let form = [
            ("Action", "AssumeRoleWithWebIdentity"),
            ("Version", "2011-06-15"),
            ("RoleArn", role),
            ("RoleSessionName", &session),
            ("WebIdentityToken", token),
        ];
        let answer = send("STS", http_client().build().map_err(no_token)?.post(url).form(&form)).await?;
        let names = ["AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration"];
        temporary("STS", names.map(|name| element(&answer, name)))
    }
}

/// EKS Pod Identity. Its agent is on the node, where a proxy would not find it.
async fn ask_container_endpoint(url: &str) -> Result<Credentials, Error> {
    const NAME: &str = "the container's credentials endpoint";
    let token = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE").map(|file| read_token(&file)).transpose()?;
    let mut request = http_client().no_proxy().build().map_err(no_token)?.get(url);
    if let Some(token) = token.or_else(|| variable("AWS_CONTAINER_AUTHORIZATION_TOKEN")) {
        request = request.header("authorization", token);
    }
    let answer: Value = serde_json::from_str(&send(NAME, request).await?).unwrap_or_default();
    temporary(NAME, ["AccessKeyId", "SecretAccessKey", "Token", "Expiration"].map(|name| answer[name].as_str()))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Kubernetes replaces the file before its token expires, so it is read each time.
fn read_token(file: &str) -> Result<String, Error> {
    let token = std::fs::read_to_string(file);
    Ok(token.map_err(|error| Error::Unfit(format!("the pod's token {file} cannot be read: {error}")))?.trim().into())
}

/// An error gives only the status and STS's code, as the rest of an answer could quote the token.
async fn send(service: &str, request: RequestBuilder) -> Result<String, Error> {
    let response = request.send().await.map_err(no_token)?;
    let (status, body) = (response.status(), response.text().await.map_err(no_token)?);
    let code = element(&body, "Code").filter(|code| code.bytes().all(|byte| byte.is_ascii_alphabetic()));
    let answer = code.map_or_else(|| status.to_string(), |code| format!("{status}, {code}"));
    match (status.as_u16(), code) {
        (200, _) => Ok(body),
        // STS also answers 400 when it is busy, or cannot reach the cluster's OIDC provider.
        (401 | 403, _) | (400, Some("ValidationError")) => Err(Error::Unfit(format!(
            "{service} refused the pod's token ({answer}); check the IAM role and its trust policy"
        ))),
        _ => Err(Error::Unavailable(format!("no AWS credentials: {service} answered {answer}"))),
    }
}

/// The text of an element in STS's answer. Those that are read have no attributes, and nothing that XML escapes.
fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0.trim())
}

fn temporary(service: &'static str, [id, secret, session, expiry]: [Option<&str>; 4]) -> Result<Credentials, Error> {
    match (id, secret, expiry.and_then(|time| time.parse::<Timestamp>().ok())) {
        (Some(id), Some(secret), Some(expiry)) => {
            Ok(Credentials::new(id, secret, session.map(str::to_owned), Some(system_time(expiry)), service))
        }
        _ => Err(Error::Unavailable(format!("the answer of {service} has no AWS credentials"))),
    }
}

fn system_time(time: Timestamp) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(time.as_millisecond().max(0) as u64)
}

fn presign(region: &str, credentials: Credentials, now: Timestamp) -> Result<String, Box<dyn std::error::Error>> {
    let mut url = format!("https://kafka.{region}.amazonaws.com/?Action=kafka-cluster%3AConnect");
    let (identity, mut settings) = (credentials.into(), SigningSettings::default());
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(LIFETIME);
    let parameters = SigningParams::builder().identity(&identity).region(region).name("kafka-cluster");
    let parameters = parameters.time(system_time(now)).settings(settings).build()?.into();
    let request = SignableRequest::new("GET", &url, std::iter::empty(), SignableBody::empty())?;
    let (signed, _) = sign(request, &parameters)?.into_parts();
    for (name, value) in signed.params() {
        url += &format!("&{name}={}", utf8_percent_encode(value, RESERVED));
    }
    // Amazon's signers also add this after signing.
    Ok(url + "&User-Agent=hooklatch")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected signature is from botocore's `SigV4QueryAuth`, which Amazon's signer for Python uses.
    #[test]
    fn the_signature_is_that_of_amazons_own_library() {
        let credentials = Credentials::new("AKIDEXAMPLE", "secret/+key", Some("session/+token=".into()), None, "test");
        let url = presign("eu-west-1", credentials, "2026-01-02T03:04:05Z".parse().unwrap()).unwrap();
        assert!(
            url.contains("&X-Amz-Signature=a4e5d0b3670922334569606b355dee972f92b44aaaeebd1479d7a935a3606a60&"),
            "{url}"
        );
    }
}
