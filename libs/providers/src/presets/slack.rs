use json::Json;

use crate::{
    Draft, Refusal, Reply, Request,
    provider::{Identity, Provider},
    signature::{Signature, prefixed, sha256},
    time::{event_time, signed_seconds},
};

const SIGNATURE: &str = "x-slack-signature";
const TIMESTAMP: &str = "x-slack-request-timestamp";

pub(super) struct Slack;

impl Provider for Slack {
    fn signature<'a>(&self, request: &'a Request, _: &str) -> Result<Signature<'a>, Refusal> {
        let digest = request.signed_header(SIGNATURE)?.strip_prefix("v0=").and_then(|digest| hex::decode(digest).ok());
        let time = request.signed_header(TIMESTAMP)?;
        Ok(Signature::sha256(digest, prefixed(format!("v0:{time}:"), &request.body)).at(signed_seconds(time)?))
    }

    fn handshake(&self, document: Json) -> Option<Reply> {
        let [kind, challenge] = document.pick(["type", "challenge"]);
        let body = format!(r#"{{"challenge":{}}}"#, challenge.raw());
        (kind.as_id()? == "url_verification")
            .then(|| Reply { header: ("content-type", "application/json".into()), body })
    }

    fn identify(&self, outer: Json, _: &Request) -> Identity {
        let [kind, id, team, time, event] = outer.pick(["type", "event_id", "team_id", "event_time", "event"]);
        let [event_type, precise_time, user] = event.pick(["type", "event_ts", "user"]);
        let is_rate_limited = kind.as_id().is_some_and(|kind| kind == "app_rate_limited");
        Identity {
            id: id.as_id(),
            event_type: event_type.as_id().or_else(|| kind.as_id()),
            subject: team
                .as_id()
                .zip(user.as_id().or_else(|| user.get("id").as_id()))
                .map(|(team, user)| format!("{team}/{user}")),
            account: team.as_id(),
            occurred_at: event_time(precise_time).or_else(|| event_time(time)),
            unexpected: is_rate_limited.then(|| "Slack is dropping events: the app is over its rate limit".into()),
            ..Identity::default()
        }
    }

    fn evidence_headers(&self) -> &[&str] {
        &["x-slack-retry-num", "x-slack-retry-reason"]
    }

    fn sign(&self, draft: &mut Draft, secret: &[u8]) {
        let time = draft.now.as_second().to_string();
        let digest = hex::encode(sha256(secret, &prefixed(format!("v0:{time}:"), &draft.request.body)));
        draft.set_header(SIGNATURE, &format!("v0={digest}"));
        draft.set_header(TIMESTAMP, &time);
    }

    fn refresh(&self, draft: &mut Draft) {
        draft.set_field(&["event_id"], format!("Ev{}", draft.unique));
        draft.set_field(&["event_time"], draft.now.as_second());
        draft.set_field(
            &["event", "event_ts"],
            format!("{}.{:06}", draft.now.as_second(), draft.now.subsec_microsecond()),
        );
    }
}
