//! Kafka as others run it: Amazon MSK's sign-in, a cluster that limits its topics, and topics that can lose events.
//! The broker is the real one, with the classes in `plugins` in the place of the services' own.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use axum::http::StatusCode;
use rdkafka::{
    admin::{AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication},
    client::DefaultClientContext,
};
use serde_json::json;
use testkit::{
    Request, StandIn,
    local::{Kafka, Tools, free_port},
    tools, until,
};

use super::security::issue_certificates;
use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

const UNCLEAN: &str = "unclean.leader.election.enable";

/// Starts a cluster that has the class `plugin`.
async fn kafka_with(plugin: &str, folder: &Path, size: usize, properties: &str) -> Kafka {
    let (java, bin) = (tools().program("kafka", "kafka-java").unwrap(), folder.join("bin"));
    fs::create_dir_all(&bin).unwrap();
    let source = format!("{}/tests/it/streams/plugins/{plugin}.java", env!("CARGO_MANIFEST_DIR"));
    let mut compiler = Command::new(&java);
    compiler.args(["com.sun.tools.javac.Main", "-proc:none", &source, "-d"]).arg(&bin);
    let (is_compiled, errors) = run(compiler).await;
    assert!(is_compiled, "{errors}");

    // Java takes the last class path that it is given.
    let classes = format!("{}/kafka/*:{}", tools().0.display(), bin.display());
    fs::write(bin.join("kafka-java"), format!("#!/bin/sh\nexec '{}' -cp '{classes}' \"$@\"\n", java.display()))
        .unwrap();
    fs::set_permissions(bin.join("kafka-java"), fs::Permissions::from_mode(0o755)).unwrap();
    Kafka::start(&Tools(folder.to_owned()), folder, size, properties, &[]).await.unwrap()
}

async fn msk(folder: &Path) -> Broker {
    issue_certificates(folder);
    let (port, listener) = (free_port(), "listener.name.sasl_ssl.oauthbearer");
    let properties = format!(
        "listeners={{listeners}},SASL_SSL://127.0.0.1:{port}\nsasl.enabled.mechanisms=OAUTHBEARER\nconnections.max.reauth.ms=60000\n\
         listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL\n\
         ssl.keystore.type=PEM\nssl.keystore.location=../server.pem\n{listener}.sasl.server.callback.handler.class=MskIam\n\
         {listener}.sasl.jaas.config=\
         org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"broker\";"
    );
    Broker::new(format!("kafka://127.0.0.1:{port}"), kafka_with("MskIam", folder, 1, &properties).await.nodes)
}

/// STS and the Pod Identity agent. Their credentials last for six seconds.
async fn aws(request: Request) -> (StatusCode, String) {
    let expiry = now() + 6;
    let (id, time) = (format!("ASIA{expiry}"), jiff::Timestamp::from_second(expiry).unwrap());
    let assumes_role = "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn=arn%3Aaws%3Aiam%3A%3A1%3Arole%2Fapp\
        &RoleSessionName=hooklatch&WebIdentityToken=hush-pod";
    if request.line == "POST /sts" && request.body.starts_with(assumes_role) {
        let credentials = format!(
            "<SessionToken>hush +/={id}</SessionToken><SecretAccessKey>hush/{id}</SecretAccessKey>\
             <Expiration>{time}</Expiration><AccessKeyId>{id}</AccessKeyId>"
        );
        let result = format!(
            "<AssumeRoleWithWebIdentityResult><Credentials>{credentials}</Credentials></AssumeRoleWithWebIdentityResult>"
        );
        (StatusCode::OK, format!("<AssumeRoleWithWebIdentityResponse>{result}</AssumeRoleWithWebIdentityResponse>"))
    } else if request.line == "GET /v1/credentials" && request.header("authorization") == "hush-pod" {
        let (secret, session) = (format!("hush/{id}"), format!("hush +/={id}"));
        let answer = json!({ "AccessKeyId": id, "SecretAccessKey": secret, "Token": session, "Expiration": time });
        (StatusCode::OK, answer.to_string())
    } else {
        let error = format!("<Code>AccessDenied</Code><Message>{}</Message>", request.body);
        (StatusCode::FORBIDDEN, format!("<ErrorResponse><Error>{error}</Error></ErrorResponse>"))
    }
}

#[track_caller]
fn assert_no_secret(log: &str) {
    // The second is how every token for MSK starts.
    assert!(!log.contains("hush") && !log.contains("aHR0cHM6Ly9rYWZrYS"), "{log}");
}

#[tokio::test]
#[ignore = "it needs Kafka, so `make test-all` runs it"]
async fn msk_takes_each_kind_of_aws_credentials_and_they_are_renewed() {
    const IAM: &str = "stream.tls.ca_file = 'broker/ca.pem'\nstream.msk_iam.region = 'eu-west-1'";
    let (aws, mut rig) = (StandIn::start(aws).await, Rig::with_broker(msk).await);
    let (token_file, url) = (rig.folder.path().join("token"), aws.url.clone());
    // Nothing of the machine's own AWS account is passed on, and STS is always the stand-in.
    let with = |variables: &[(&'static str, &str)]| {
        let unset = [
            "AWS_ACCESS_KEY_ID",
            "AWS_SESSION_TOKEN",
            "AWS_ROLE_ARN",
            "AWS_ROLE_SESSION_NAME",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        ];
        let sts = format!("{url}/sts");
        let always = [("AWS_ENDPOINT_URL_STS", &*sts), ("NO_PROXY", "127.0.0.1"), ("RUST_LOG", "trace")];
        let all = unset.map(|name| (name, "")).into_iter().chain(always).chain(variables.iter().copied());
        Vec::from_iter(all.map(|(name, value)| (name, value.to_owned())))
    };
    let refuses = async |rig: &Rig, parts: &[&str]| {
        let refusal = rig.fail("migrate").await;
        assert_contains(&refusal, parts);
        assert_no_secret(&refusal);
    };

    rig.env = with(&[]);
    rig.configure(&[IAM, BILLING]);
    refuses(&rig, &["no AWS credentials"]).await;
    rig.env = with(&[("AWS_ACCESS_KEY_ID", "AKIA1"), ("AWS_SECRET_ACCESS_KEY", "hush/wrong")]);
    refuses(&rig, &["refused the credentials", "kafka-cluster:Connect"]).await;
    // The file comes before the environment.
    let key = "stream.msk_iam.access_key_id = 'AKIA2'\nstream.msk_iam.secret_access_key = 'hush/AKIA2'";
    rig.migrate(&[IAM, key, BILLING]).await;

    let id = format!("ASIA{}", now() + 600);
    let (secret, session) = (format!("hush/{id}"), format!("hush +/={id}"));
    rig.env = with(&[("AWS_ACCESS_KEY_ID", &id), ("AWS_SECRET_ACCESS_KEY", &secret), ("AWS_SESSION_TOKEN", &session)]);
    rig.migrate(&[IAM, BILLING]).await;
    assert!(aws.requests().is_empty());

    let (agent, role) = (format!("{url}/v1/credentials"), "arn:aws:iam::1:role/app");
    for variables in [
        [("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*agent), ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token")],
        [("AWS_ROLE_ARN", role), ("AWS_WEB_IDENTITY_TOKEN_FILE", "token")],
    ] {
        rig.env = with(&variables);
        fs::write(&token_file, "hush-wrong").unwrap();
        refuses(&rig, &["refused the pod's token", "AccessDenied"]).await;
        fs::write(&token_file, "hush-pod\n").unwrap();
        assert_no_secret(&rig.succeed("migrate").await);
    }

    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.await_sql("select count(*) from @inbox.events", &["1"]).await;
    // Kubernetes replaces the pod's token. The broker closes every connection that does not sign in again in time.
    fs::write(&token_file, "hush-pod-2").unwrap();
    let first_expired = now() + 6;
    until(async || now(), |now| *now > first_expired).await;
    all.deliver(invoice_paid("evt_2", "in_1")).await;
    rig.await_sql("select count(*) from @inbox.events", &["2"]).await;
    assert!(aws.requests().last().unwrap().body.ends_with("hush-pod-2"));
    assert_no_secret(&all.daemon.log());
}

/// Makes the rig a new installation, on a topic that does not exist yet.
async fn start_afresh(rig: &mut Rig, topic: &str, parts: &[&str]) {
    rig.sql("drop schema if exists hooklatch_inbox cascade").await;
    rig.broker.stream = topic.to_owned();
    rig.configure(parts);
}

/// Gives the topic three replicas and exactly these settings, and waits until hooklatch finds as many `risks` in it.
async fn set_topic(rig: &Rig, in_sync: &str, unclean: &str, risks: usize) {
    let (admin, options): (AdminClient<DefaultClientContext>, _) = (rig.broker.kafka(), AdminOptions::new());
    let topic = NewTopic::new(&rig.broker.stream, 1, TopicReplication::Fixed(3));
    admin.create_topics([&topic], &options).await.unwrap();
    let change = AlterConfig::new(ResourceSpecifier::Topic(&rig.broker.stream));
    let change = change.set("min.insync.replicas", in_sync).set(UNCLEAN, unclean);
    until(async || admin.alter_configs([&change], &options).await.unwrap().remove(0), Result::is_ok).await.unwrap();
    until(async || rig.stream().risks().await, |found| found.as_ref().is_ok_and(|found| found.len() == risks))
        .await
        .unwrap();
}

/// One test, as a cluster takes long to start.
#[tokio::test]
#[ignore = "it needs Kafka, so `make test-all` runs it"]
async fn an_unsafe_topic_is_refused_at_first_and_a_clusters_limits_are_met() {
    let mut rig = Rig::with_broker(async |folder| {
        let properties = format!("create.topic.policy.class.name=TopicPolicy\n{UNCLEAN}=true");
        let kafka = kafka_with("TopicPolicy", folder, 3, &properties).await;
        Broker::new(kafka.url, kafka.nodes)
    })
    .await;
    a_clusters_limits_are_met(&mut rig).await;
    a_new_installation_is_refused(&mut rig).await;
    a_running_one_goes_on_and_fails_the_status(&mut rig).await;
}

async fn a_clusters_limits_are_met(rig: &mut Rig) {
    // This cluster elects lagging leaders by default, so a ceiling on size must not cost the topic its own setting.
    start_afresh(rig, "small", &[BILLING]).await;
    assert_contains(&rig.succeed("migrate").await, &["3 replica(s)", "above 8191 KiB compressed will get 413"]);
    assert_eq!(rig.stream().risks().await.unwrap(), [""; 0]);

    start_afresh(rig, "fixed", &[BILLING]).await;
    assert_contains(&rig.fail("migrate").await, &["can lose events", "the cluster forbids changing that"]);

    // Now it is like Confluent Cloud: safe by default, with both limits.
    let (admin, options): (AdminClient<DefaultClientContext>, _) = (rig.broker.kafka(), AdminOptions::new());
    for node in 1..=3 {
        let change = AlterConfig::new(ResourceSpecifier::Broker(node)).set(UNCLEAN, "false");
        admin.alter_configs([&change], &options).await.unwrap().remove(0).unwrap();
        let default = async || {
            let answer = admin.describe_configs([&ResourceSpecifier::Broker(node)], &options).await;
            answer.unwrap().remove(0).unwrap().get(UNCLEAN).unwrap().value.clone().unwrap()
        };
        testkit::eventually("false", default).await;
    }
    start_afresh(rig, "small-and-fixed", &[BILLING]).await;
    assert_contains(&rig.succeed("migrate").await, &["above 8191 KiB compressed will get 413"]);
    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.await_sql("select count(*) from @inbox.events", &["1"]).await;
    all.stop().await;
}

async fn a_new_installation_is_refused(rig: &mut Rig) {
    start_afresh(rig, "theirs", &["stream.replicas = 1", BILLING]).await;
    assert_contains(&rig.fail("migrate").await, &["can lose events", "fewer than 3 replicas"]);

    rig.configure(&[BILLING]);
    set_topic(rig, "1", "true", 2).await;
    let remedies = ["can lose events", "min.insync.replicas=2", "unclean.leader.election.enable=false", "accept_loss"];
    assert_contains(&rig.fail("migrate").await, &remedies);
    assert_eq!(rig.sql("select from pg_namespace where nspname like 'hooklatch%'").await, [""; 0]);
}

async fn a_running_one_goes_on_and_fails_the_status(rig: &mut Rig) {
    let settings = admin();
    rig.migrate(&[&settings, "stream.accept_loss = true", BILLING]).await;
    let _services = (rig.serve("inbox").await, rig.serve("ingress").await);
    // A process reads the topic's settings only every 30 seconds, so each look is through a new admin.
    let is_healthy = async |rig: &Rig| {
        let _admin = rig.serve("admin").await;
        until(async || run(rig.command("status --check")).await, |(is_healthy, _)| *is_healthy).await;
    };
    is_healthy(rig).await;

    rig.configure(&[&settings, BILLING]);
    assert_contains(&rig.succeed("migrate").await, &["`status --check` fails until this is mended"]);
    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.await_sql("select count(*) from @inbox.events", &["1"]).await;
    let remedies = ["The broker can lose events", "min.insync.replicas=2", "unclean.leader.election.enable=false"];
    assert_contains(&rig.fail("status --check").await, &remedies);
    all.stop().await;

    set_topic(rig, "2", "false", 0).await;
    is_healthy(rig).await;
}
