//! SMTP cannot deduplicate, so "sending" is committed just before the message goes. Only a silence between then and
//! the server's reply leaves the outcome unknown.

mod server;

use std::{fmt::Display, time::Duration};

use effect::{
    Action, Attempt, Effect, Event, Guarantee, Outcome, PlanError, Remote, Section, Setup, anyhow, config::Secret,
    telemetry,
};
use lettre::{
    Message,
    message::Mailbox,
    transport::smtp::{
        Error,
        client::AsyncSmtpConnection,
        commands::{Data, Mail, Rcpt},
        extension::{Extension, MailBodyParameter, MailParameter},
    },
};
use tokio::time::timeout;

use self::server::{Address, Server};
use crate::letter::{self, Letter, Templates};

/// For each step before the message. lettre's own timeout covers only the TCP connect.
const STEP: Duration = Duration::from_secs(30);

pub(crate) struct Smtp {
    from: Mailbox,
    url: Secret<Address>,
    ca_file: Option<std::path::PathBuf>,
}

pub(crate) struct Client {
    from: Mailbox,
    server: Server,
}

impl Effect for Smtp {
    type Rule = Templates;
    type Input = Letter;

    const NEEDS_ONCE_PER: bool = true;
    const MAX_AGE: Option<Duration> = letter::MAX_AGE;

    fn configure(setup: &Setup) -> Option<Self> {
        let smtp = setup.section.section("smtp");
        let (url, ca_file) = (smtp.server_url(server::EXAMPLE, Address::parse), smtp.file("ca_file"));
        Some(Self { from: letter::read_sender(setup.section)?, url, ca_file })
    }

    fn rule(section: &Section) -> Option<Templates> {
        Templates::read(section)
    }

    fn plan(templates: &Templates, event: &Event) -> Result<Vec<Action<Letter>>, PlanError> {
        templates.plan(event)
    }
}

impl Remote for Smtp {
    type Client = Client;

    /// RFC 5321 gives a server ten minutes for its final reply. Giving up sooner would only make more unknowns.
    const TIMEOUT: Duration = Duration::from_secs(11 * 60);

    fn guarantee(&self) -> Guarantee {
        Guarantee::UnrepeatableOnceMarked
    }

    fn client(&self) -> anyhow::Result<Client> {
        Ok(Client { from: self.from.clone(), server: Server::new(self.url.resolve()?, self.ca_file.as_deref())? })
    }

    async fn apply(client: &Client, attempt: &Attempt<Letter>) -> Outcome {
        send(client, attempt).await.unwrap_or_else(|outcome| outcome)
    }
}

async fn send(client: &Client, attempt: &Attempt<Letter>) -> Result<Outcome, Outcome> {
    let message = letter::compose(attempt, &client.from).map_err(Outcome::Rejected)?;
    let bytes = message.formatted();
    let mut connection =
        step(client.server.connect(), |error| trouble("the mail server cannot be used", error)).await?;

    let mail = Mail::new(Some(client.from.email.clone()), parameters(&connection, &message, &bytes)?);
    step(connection.command(mail), |error| trouble("the mail server refused the sender", error)).await?;
    for recipient in message.envelope().to() {
        step(connection.command(Rcpt::new(recipient.clone(), Vec::new())), refusal).await?;
    }
    if !step(connection.command(Data), refusal).await?.has_code(354) {
        return Err(Outcome::retry("the mail server did not ask for the message"));
    }

    attempt.point_of_no_return().await?;
    let outcome = match connection.message(&bytes).await {
        Ok(reply) if reply.has_code(250) => Outcome::done_as(letter::message_id(attempt, &client.from)),
        Err(error) if error.status().is_some() => refusal(error),
        other => Outcome::Unknown(format!(
            "the message {} was sent, but not confirmed: {}",
            letter::message_id(attempt, &client.from),
            other.map_or_else(|error| telemetry::chain(&error), |reply| format!("the reply was {}", reply.code()))
        )),
    };
    // Apart from the attempt, so that a slow goodbye cannot keep its outcome from being recorded.
    tokio::spawn(async move { timeout(STEP, connection.quit()).await });
    Ok(outcome)
}

/// A step before the message. However it fails, nothing was sent.
async fn step<T>(
    step: impl Future<Output = Result<T, Error>>,
    failed: impl FnOnce(Error) -> Outcome,
) -> Result<T, Outcome> {
    timeout(STEP, step).await.map_err(|_| Outcome::pause("the mail server does not answer"))?.map_err(failed)
}

/// A failure before the recipient is named is the server's or the configuration's, never this message's.
fn trouble(what: impl Display, error: Error) -> Outcome {
    Outcome::pause(format_args!("{what}: {}", telemetry::chain(&error)))
}

fn refusal(error: Error) -> Outcome {
    match error.status().map(u16::from) {
        // Its text may name the recipient, and a pause is logged.
        Some(code @ (421 | 530)) => Outcome::pause(format_args!("the mail server answers {code}")),
        Some(500..) => Outcome::Rejected(telemetry::chain(&error)),
        _ => Outcome::retry(telemetry::chain(&error)),
    }
}

fn parameters(
    connection: &AsyncSmtpConnection,
    message: &Message,
    bytes: &[u8],
) -> Result<Vec<MailParameter>, Outcome> {
    let envelope = message.envelope();
    let is_international = envelope.to().iter().chain(envelope.from()).any(|address| !address.to_string().is_ascii());
    let needs = [
        (is_international, Extension::SmtpUtfEight, MailParameter::SmtpUtfEight),
        (!bytes.is_ascii(), Extension::EightBitMime, MailParameter::Body(MailBodyParameter::EightBitMime)),
    ];
    let offered = |(_, extension, parameter)| match connection.server_info().supports_feature(extension) {
        true => Ok(parameter),
        false => Err(Outcome::Rejected(format!("the message needs {extension}, which the mail server lacks"))),
    };
    needs.into_iter().filter(|(is_needed, ..)| *is_needed).map(offered).collect()
}
