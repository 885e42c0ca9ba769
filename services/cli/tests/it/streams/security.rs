//! TLS with a private CA and a client certificate, and each way to sign in.

use std::{fs, path::Path};

use axum::http::StatusCode;
use base64::prelude::*;
use nkeys::KeyPair;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa};
use serde_json::{Value, json};
use testkit::{
    StandIn,
    local::{Kafka, free_port},
    tools,
};

use crate::rig::{broker::is_kafka, stripe::*, *};

const TLS: &str =
    "stream.tls = { ca_file = 'broker/ca.pem', cert_file = 'broker/client.pem', key_file = 'broker/client.pem' }";

/// Writes `ca.pem`, and `server.pem` and `client.pem` with their keys.
pub fn issue_certificates(folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    let parameters = |name: &str| {
        let mut parameters = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters
    };
    let mut authority = parameters("ca");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    fs::write(folder.join("ca.pem"), authority.pem()).unwrap();
    for name in ["server", "client"] {
        let key = rcgen::KeyPair::generate().unwrap();
        let certificate = parameters(name).signed_by(&key, &authority).unwrap();
        fs::write(folder.join(format!("{name}.pem")), key.serialize_pem() + &certificate.pem()).unwrap();
    }
}

/// Each way to sign in, with the secret `right`, must carry an event, and with `hunter2` must say what is wrong.
async fn try_each(rig: &Rig, ways: &[&str]) {
    for (number, way) in ways.iter().enumerate() {
        rig.configure(&[TLS, &way.replace("right", "hunter2"), BILLING]);
        for command in ["migrate", "serve ingress"] {
            let refusal = rig.fail(command).await;
            assert_contains(&refusal, &["refused the credentials", "password"]);
            assert!(!refusal.contains("hunter2"));
        }

        rig.migrate(&[TLS, way, BILLING]).await;
        let all = rig.serve("all").await;
        all.deliver(invoice_paid(&format!("evt_{number}"), "in_1")).await;
        rig.settle(&["inbox"]).await;
        assert_eq!(rig.sql("select count(*) from @inbox.events").await, [(number + 1).to_string()]);
        all.stop().await;
    }
    // Without the client's certificate, and without trust in the server's.
    for tls in ["stream.tls.ca_file = 'broker/ca.pem'", &TLS.replace("ca_file = 'broker/ca.pem',", "")] {
        rig.configure(&[tls, ways[0], BILLING]);
        rig.fail("migrate").await;
    }
}

async fn secure_kafka(folder: &Path) -> Broker {
    issue_certificates(folder);
    let (port, login) = (free_port(), "org.apache.kafka.common.security");
    let properties = format!(
        "listeners={{listeners}},SASL_SSL://127.0.0.1:{port}\n\
         listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL\n\
         ssl.keystore.type=PEM\nssl.keystore.location=../server.pem\nssl.truststore.type=PEM\nssl.truststore.location=../ca.pem\n\
         listener.name.sasl_ssl.ssl.client.auth=required\nsasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512\n\
         listener.name.sasl_ssl.plain.sasl.jaas.config={login}.plain.PlainLoginModule required user_app=\"right\";\n\
         listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config={login}.scram.ScramLoginModule required;\n\
         listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={login}.scram.ScramLoginModule required;"
    );
    let users = [
        "--add-scram",
        "SCRAM-SHA-256=[name=app,password=right]",
        "--add-scram",
        "SCRAM-SHA-512=[name=app,password=right]",
    ];
    Broker::new(
        format!("kafka://127.0.0.1:{port}"),
        Kafka::start(&tools(), folder, 1, &properties, &users).await.unwrap().nodes,
    )
}

async fn secure_nats(settings: &str) -> Rig {
    let tls = "tls { cert_file: server.pem, key_file: server.pem, ca_file: ca.pem, verify: true }";
    Rig::with_broker(async |folder| {
        issue_certificates(folder);
        Broker::nats(folder, &format!("{tls}\n{settings}")).await
    })
    .await
}

/// A NATS JWT that `issuer` signs for `subject`.
fn jwt(issuer: &KeyPair, subject: &KeyPair, claims: Value) -> String {
    let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
    let claims = json!({ "iss": issuer.public_key(), "sub": subject.public_key(), "iat": now(), "nats": claims });
    let signed = format!("{}.{}", encode(json!({ "typ": "JWT", "alg": "ed25519-nkey" })), encode(claims));
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

async fn nats_with_credentials_files() -> Rig {
    let (operator, system, account) = (KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_account());
    let limits = json!({ "subs": -1, "data": -1, "payload": -1, "conn": -1, "disk_storage": -1, "streams": -1, "consumer": -1, "wildcards": true });
    let rig = secure_nats(&format!(
        "operator: \"{}\"\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {1}: \"{}\", {}: \"{}\" }}",
        jwt(&operator, &operator, json!({ "type": "operator", "version": 2 })),
        system.public_key(),
        jwt(
            &operator,
            &system,
            json!({ "type": "account", "version": 2, "limits": { "subs": -1, "data": -1, "payload": -1, "conn": -1 } })
        ),
        account.public_key(),
        jwt(&operator, &account, json!({ "type": "account", "version": 2, "limits": limits })),
    ))
    .await;
    for (file, issuer) in [("right", &account), ("hunter2", &KeyPair::new_account())] {
        let user = KeyPair::new_user();
        let token = jwt(issuer, &user, json!({ "type": "user", "version": 2, "subs": -1, "data": -1, "payload": -1 }));
        let block = |name: &str, text: String| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n\n");
        fs::write(
            rig.folder.path().join(file),
            block("NATS USER JWT", token) + &block("USER NKEY SEED", user.seed().unwrap()),
        )
        .unwrap();
    }
    rig
}

#[tokio::test]
async fn tls_and_each_way_to_sign_in_work_and_a_wrong_secret_says_so() {
    let login = "stream.user = 'app'\nstream.password = 'right'";
    if is_kafka() {
        let with = |mechanism| format!("{login}\nstream.sasl = '{mechanism}'");
        try_each(&Rig::with_broker(secure_kafka).await, &[login, &with("scram-sha-256"), &with("plain")]).await;
    } else {
        try_each(&secure_nats("authorization { user: app, password: right }").await, &[login]).await;
        try_each(&secure_nats("authorization { token: right }").await, &["stream.token = 'right'"]).await;
        try_each(&nats_with_credentials_files().await, &["stream.credentials.file = 'right'"]).await;
    }
}

#[tokio::test]
#[ignore = "it needs Kafka, so `make test-all` runs it"]
async fn kafka_takes_oauth_tokens_and_they_are_renewed() {
    let provider = StandIn::start(async |request: testkit::Request| {
        let is_right = request.header("authorization") == format!("Basic {}", BASE64_STANDARD.encode("app:right"))
            && request.body == "grant_type=client_credentials&scope=kafka";
        let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
        let claims = json!({ "sub": "app", "iat": now() - 1, "exp": now() + 7 });
        let token = format!("{}.{}.", encode(json!({ "alg": "none" })), encode(claims));
        let status = if is_right { StatusCode::OK } else { StatusCode::UNAUTHORIZED };
        (status, json!({ "access_token": token, "expires_in": 6 }).to_string())
    })
    .await;
    let rig = Rig::with_broker(async |folder| {
        // Kafka closes a connection whose token has expired, if it has a limit on sessions at all.
        let port = free_port();
        let properties = format!(
            "listeners={{listeners}},SASL_PLAINTEXT://127.0.0.1:{port}\nsasl.enabled.mechanisms=OAUTHBEARER\nconnections.max.reauth.ms=60000\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT\n\
             listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config=\
             org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"broker\";"
        );
        let kafka = Kafka::start(&tools(), folder, 1, &properties, &[]).await.unwrap();
        Broker::new(format!("kafka://127.0.0.1:{port}"), kafka.nodes)
    })
    .await;
    let oauth = format!(
        "stream.oauth = {{ token_url = '{}', client_id = 'app', client_secret = 'right', scope = 'kafka', extensions.logicalCluster = 'one' }}",
        provider.url
    );
    rig.configure(&[&oauth.replace("right", "hunter2"), BILLING]);
    assert_contains(&rig.fail("migrate").await, &["refused the credentials", "stream.oauth"]);

    rig.migrate(&[&oauth, BILLING]).await;
    let (all, before) = (rig.serve("all").await, provider.requests().len());
    for (number, tokens) in [(1, 0), (2, 4)] {
        provider.wait_for(before + tokens).await;
        all.deliver(invoice_paid(&format!("evt_{number}"), "in_1")).await;
        rig.await_sql("select count(*) from @inbox.events", &[&number.to_string()]).await;
    }
}
