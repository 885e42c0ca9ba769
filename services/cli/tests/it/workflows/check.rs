//! What `check` and `plan` say of a workflow, offline.

use std::{fs, process::Command};

use super::*;

async fn offline(parts: &[&str], line: &str, event: &Value) -> (bool, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("hooklatch.toml"), format!("environment = 'test'\n{}", parts.join("\n"))).unwrap();
    fs::write(folder.path().join("event.json"), event.to_string()).unwrap();
    let mut command = Command::new(HOOKLATCH);
    command.args(line.split(' ')).current_dir(folder.path());
    run(command).await
}

#[tokio::test]
async fn check_names_cycles_and_what_nothing_produces() {
    let billing = format!("{BILLING}api.key = 'sk'");
    let echo = calling("http://127.0.0.1:1", "source = 'effects.mail'\ntypes = ['*']");
    for (from, to, expected) in [
        ("customer.done", "custmer.done", "the effect contacts never produces \"custmer.done\""),
        ("access.granted", "access.given", "use one of: access.changed, access.granted"),
        ("effects.contacts", "effects.contact", "did you mean \"effects.contacts\""),
        (
            "\"effects.contacts\", types = [\"customer.done",
            "\"effects.app\", types = [\"all.done",
            "cycle: mail.welcome -> app.all -> mail.welcome",
        ),
        ("once_per = \"body.customer", "once_per = \"customer.id", "`customer` is not a variable"),
        ("source = \"billing\", path", "path", "effects.access has no API to fetch from"),
        ("fetch.customer", "fetch.body", "this name cannot be a variable"),
        ("to =", "for_each = 'body.features'\nto =", "item_key: is missing"),
        ("to =", "result.id = 'response.id'\nto =", "gets no answer"),
    ] {
        let welcome = WELCOME.replace(from, to);
        let (is_valid, text) =
            offline(&[&billing, ACCESS, CONTACTS, MAIL, &welcome, &echo], "check", &Value::Null).await;
        assert!(!is_valid, "{to}");
        assert_contains(&text, &[expected]);
    }
    assert!(offline(&[&billing, ACCESS, CONTACTS, MAIL, WELCOME, &echo], "check", &Value::Null).await.0);
}

#[tokio::test]
async fn plan_shows_the_key_the_resource_the_delay_and_what_follows() {
    let rule = "source = 'billing'\ntypes = ['*']\nonce_per = 'body.data.object.customer'\ndelay = '1h'\n\
        cancel_on = [{ types = ['customer.subscription.*'], key = 'body.data.object.id' }]";
    let parts =
        [&format!("{BILLING}api.key = 'sk'"), ACCESS, CONTACTS, MAIL, WELCOME, &calling("http://127.0.0.1:1", rule)];
    let event = subscription("evt_1", "created", 4_000_000_000, "cus_1/sub", "active");
    let (_, text) = offline(&parts, "plan --source billing event.json", &event).await;
    let expected = [
        "(once_per evt_1, resource cus_1/sub)",
        "then access.granted of effects.access starts mail, rule welcome",
        "(once_per cus_1, not_before 2096-10-02T08:06:40Z)",
        "app, rule all: it matches `cancel_on`",
    ];
    assert_contains(&text, &expected);
}
