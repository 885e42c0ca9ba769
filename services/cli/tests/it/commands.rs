//! The commands, as a newcomer meets them.

use std::{fs, path::Path, process::Command};

use serde_json::Value;
use tempfile::TempDir;
use testkit::{
    eventually,
    local::{Daemon, Signal, free_port, is_free},
    tools,
};

use crate::rig::{HOOKLATCH, assert_contains, run};

fn command(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(HOOKLATCH);
    command.args(line.split(' ')).current_dir(folder).env("HOOKLATCH_TOOLS", tools().0).env_remove("HOOKLATCH_CONFIG");
    command
}

async fn succeed(folder: &Path, line: &str) -> String {
    let (succeeded, text) = run(command(folder, line)).await;
    assert!(succeeded, "{text}");
    text
}

fn edit(folder: &Path, file: &str, change: impl FnOnce(String) -> String) {
    fs::write(folder.join(file), change(fs::read_to_string(folder.join(file)).unwrap())).unwrap();
}

async fn initialised() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    succeed(folder.path(), "init").await;
    folder
}

#[tokio::test]
async fn init_writes_a_valid_configuration_and_overwrites_nothing() {
    let folder = initialised().await;
    assert_contains(
        &succeed(folder.path(), "check").await,
        &["valid: sources billing; effects access, contacts, mail"],
    );
    for (line, complaint) in [
        ("init", "exists already"),
        ("check --secrets", "stream.url: is missing"),
        ("migrate", "database.url: is missing"),
    ] {
        let (succeeded, text) = run(command(folder.path(), line)).await;
        assert!(!succeeded);
        assert_contains(&text, &[complaint]);
    }
}

#[tokio::test]
async fn check_lists_every_fault_at_once() {
    let folder = initialised().await;
    edit(folder.path(), "hooklatch.toml", |text| {
        text.replace("mode = \"test\"", "mode = \"sandbox\"")
            .replace("sources = [\"billing\"]", "sources = [\"biling\"]")
            .replace("fields.name = \"body.", "fields.name = \"")
            .replacen("once_per =", "once_pre =", 1)
            .replacen("customer_email }}", "customer_email }", 1)
    });
    let (succeeded, text) = run(command(folder.path(), "check")).await;
    assert!(!succeeded);
    assert_eq!(text, include_str!("../fixtures/check.txt"));
}

#[tokio::test]
async fn plan_shows_the_actions_without_servers_or_secrets() {
    let folder = initialised().await;
    fs::remove_dir_all(folder.path().join("secrets")).unwrap();
    let plan = "plan --source billing --fresh example-event.json";
    let planned: Value = serde_json::from_str(&succeed(folder.path(), &format!("{plan} --json")).await).unwrap();
    assert_eq!(planned["events"][0]["actions"][0]["input"]["text"], "We received 15.00 USD.");

    edit(folder.path(), "example-event.json", |text| text.replace("customer_email", "email"));
    let (succeeded, text) = run(command(folder.path(), plan)).await;
    assert!(!succeeded);
    assert_contains(&text, &["mail, rule receipt", "dead: `to`", "body.data.object.customer_email"]);

    edit(folder.path(), "example-event.json", |text| text.replace("invoice.paid", "\\u001b[2J"));
    assert_contains(&succeed(folder.path(), plan).await, &["\\u{1b}[2J", "no rule matches"]);

    edit(folder.path(), "hooklatch.toml", |text| text + "\n[effects.own]\nkind = 'external'\n");
    assert_contains(&succeed(folder.path(), plan).await, &["the effect own is external and left out"]);
}

/// The ports that `dev` printed or wrote down, which its private servers hold.
fn private_ports(folder: &Path, log: &str) -> Vec<u16> {
    let postgres = fs::read_to_string(folder.join(".hooklatch/postgres/url")).unwrap();
    let urls = log
        .lines()
        .rev()
        .filter(|line| line.contains("Stream"))
        .take(1)
        .chain([postgres.trim_end_matches("/postgres")]);
    urls.map(|url| url.rsplit(':').next().unwrap().parse().unwrap()).collect()
}

#[tokio::test]
async fn dev_keeps_its_data_and_leaves_no_process_behind() {
    let temporary = initialised().await;
    let folder = temporary.path();
    edit(folder, "hooklatch.toml", |text| text.replace(":8080", &format!(":{}", free_port())).replace(":8082", ":0"));
    let mut dev = Daemon::new(command(folder, "dev"), &folder.join("log"), Signal::SIGINT);

    for (ending, expected) in [(Signal::SIGINT, 1), (Signal::SIGKILL, 2)] {
        dev.start_until("stripe listen --forward-to").await.unwrap();
        assert_contains(&run(command(folder, "dev")).await.1, &["another `hooklatch dev`"]);
        assert_contains(
            &succeed(folder, "send --source billing --fresh example-event.json").await,
            &["200 OK", "invoice.paid"],
        );

        let url = fs::read_to_string(folder.join(".hooklatch/postgres/url")).unwrap();
        let database = sqlx::PgPool::connect(&url).await.unwrap();
        let counts = "select (select count(*) from hooklatch_effect_mail.receipts),
            (select count(*) from hooklatch_effect_mail.actions where state = 'done')";
        eventually((expected, 1), async || sqlx::query_as::<_, (i64, i64)>(counts).fetch_one(&database).await.unwrap())
            .await;

        let ports = private_ports(folder, &dev.log());
        assert!(!ports.iter().any(|port| is_free(*port)));
        assert_eq!(dev.end(ending).unwrap().success(), ending == Signal::SIGINT);
        eventually(true, async || ports.iter().all(|port| is_free(*port))).await;
    }
}

#[tokio::test]
async fn the_demo_fails_when_its_outcome_is_wrong() {
    let folder = initialised().await;
    edit(folder.path(), "hooklatch.toml", |text| {
        text.replace(":8080", ":0").replace(":8082", ":0").replacen(
            "once_per = \"body.data.object.id",
            "once_per = \"event.id",
            1,
        )
    });
    let (succeeded, text) = run(command(folder.path(), "dev --demo --exit")).await;
    assert!(!succeeded);
    assert_contains(&text, &["there should be one receipt"]);
}
