//! PostgreSQL or the broker forgets what it has acknowledged.

use std::{fs, process::Command};

use serde_json::json;
use testkit::{Direction, Proxy, StandIn, until};

use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

impl Rig {
    /// Dumps the schemas that match the pattern.
    pub async fn dump(&self, schemas: &str) {
        let mut dump = self.postgres.client("pg_dump");
        dump.args(["--schema", schemas, "--file"]).arg(self.folder.path().join("dump.sql"));
        assert_eq!(run(dump).await, (true, String::new()));
    }

    /// Loads the dump a statement at a time, under whatever is running.
    pub async fn restore(&self, schemas: &str) {
        let names = format!(
            "select string_agg(nspname, ', ') from pg_namespace where nspname like '{}'",
            schemas.replace('*', "%")
        );
        let drop = format!("drop schema {} cascade", self.sql(&names).await[0]);
        // It can lose a deadlock with a running service.
        let try_to_drop =
            async || sqlx::raw_sql(sqlx::AssertSqlSafe(drop.clone())).execute(&mut self.connect().await).await.is_ok();
        testkit::eventually(true, try_to_drop).await;
        let mut load = self.postgres.client("psql");
        load.args(["--no-psqlrc", "--set=ON_ERROR_STOP=1", "--file"]).arg(self.folder.path().join("dump.sql"));
        let (succeeded, text) = run(load).await;
        assert!(succeeded, "{text}");
    }

    pub async fn await_recovery(&self, consumers: &[&str]) {
        for name in consumers {
            let open = format!("select count(finished_at) from @{name}.restores where acknowledged_at is null");
            self.await_sql(&open, &["1"]).await;
        }
        self.settle(consumers).await;
    }
}

#[tokio::test]
async fn case_67_after_a_dump_is_restored_access_comes_back_and_no_mail_goes_twice() {
    let rig = Rig::new(&[&admin(), BILLING, ACCESS, MAIL]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_before", "in_before")]).await;
    rig.succeed("pause mail").await;
    all.deliver(invoice_paid("evt_waiting", "in_waiting")).await;
    rig.await_sql("select count(*) from @mail.actions where state = 'pending'", &["1"]).await;
    rig.dump("hooklatch*").await;

    rig.succeed("resume mail").await;
    let later =
        [invoice_paid("evt_after", "in_after"), subscription("evt_sub", "updated", now(), "cus_1/sub_1", "active")];
    rig.in_turn(&all, "mail", &later.each_ref()).await;
    rig.settle(&["inbox", "access", "mail"]).await;
    rig.restore("hooklatch*").await;

    all.deliver(&later[0]).await;
    all.deliver(invoice_paid("evt_new", "in_new")).await;
    rig.await_recovery(&["inbox", "access", "mail"]).await;
    assert_eq!(all.features("billing", "cus_1").await, ["pro"]);
    assert_eq!(rig.subjects().await, ["Receipt in_after", "Receipt in_before", "Receipt in_new", "Receipt in_waiting"]);
    assert_eq!(rig.sql("select state, count(*) from @mail.actions group by 1").await, ["done|4"]);
    assert_eq!(rig.sql("select count(*) from @inbox.events").await, ["5"]);

    let status = rig.fail("status --check").await;
    assert_contains(&status, &["mail: its ledger was restored", "2 actions were found to be finished", "acknowledge"]);
    assert_contains(&rig.succeed("acknowledge").await, &["inbox, access, mail"]);
    rig.succeed("status --check").await;
}

#[tokio::test]
async fn case_68_an_erasure_decisions_and_a_pause_outlast_a_failover_to_a_replica_that_lagged() {
    let mut rig = Rig::new(&[&admin(), BILLING, CONTACTS, MAIL]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "contacts", &[&customer("evt_1", 100, "cus_gone", "gone@example.com")]).await;
    rig.postgres.make_replica().unwrap();

    let mut changed = customer("evt_3", 100, "cus_2", "first@example.com");
    rig.in_turn(&all, "contacts", &[&customer("evt_2", 200, "cus_gone", "gone@example.org"), &changed]).await;
    rig.succeed("erase --subject cus_gone --yes").await;
    changed["data"]["object"]["email"] = "second@example.com".into();
    all.deliver(changed).await;
    rig.settle(&["inbox"]).await;
    rig.succeed(&format!("quarantine {} --keep", rig.sql("select delivery_id from @inbox.quarantine").await[0])).await;

    rig.succeed("pause mail").await;
    fs::write(rig.folder.path().join("sent.csv"), "invoice\nin_imported\n").unwrap();
    rig.succeed("import sent.csv --effect mail --rule receipt --column invoice").await;
    all.deliver(invoice_paid("evt_unwanted", "in_unwanted")).await;
    rig.await_sql("select count(*) from @mail.actions", &["1"]).await;
    rig.succeed("resolve dismiss --effect mail --state pending --yes").await;
    for name in ["imported", "waiting"] {
        all.deliver(invoice_paid(&format!("evt_{name}"), &format!("in_{name}"))).await;
    }
    rig.await_sql("select count(*) from @mail.receipts where event_id in ('evt_imported', 'evt_waiting')", &["2"])
        .await;

    rig.postgres.fail_over().await.unwrap();
    assert_eq!(rig.sql("select pg_promote()").await, ["t"]);
    rig.await_recovery(&["inbox", "contacts"]).await;
    rig.await_sql("select count(finished_at) from @mail.restores", &["1"]).await;
    rig.await_sql("select match_value from @contacts.records", &["cus_2"]).await;
    assert_eq!(crate::recovery::erasure::tables_with(&rig, "gone@").await, [""; 0]);
    assert_eq!(rig.sql("select count(*), count(closed_at) from @inbox.quarantine").await, ["1|1"]);
    assert_contains(&rig.fail("status --check").await, &["mail: paused", "mail: its ledger was restored"]);
    assert_eq!(rig.subjects().await, [""; 0]);

    rig.succeed("resume mail").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_waiting"]);
    assert_contains(&rig.states("mail").await[0], &["evt_unwanted|dismissed"]);
}

#[tokio::test]
async fn an_attempt_whose_outcome_never_reached_the_stream_is_unknown_even_under_a_new_version() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let smtp = Proxy::start(rig.mailpit.smtp_port).await;
    let mut command = rig.command("serve all");
    command.env("SMTP_URL", format!("smtp://127.0.0.1:{}", smtp.port));
    let all = rig.start(command).await;
    rig.dump("hooklatch_effect_mail").await;
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_1", "in_1")]).await;
    smtp.hold(Direction::ToClient, "queued as");
    all.deliver(invoice_paid("evt_2", "in_2")).await;
    smtp.holding().await;
    all.kill();

    rig.restore("hooklatch_effect_mail").await;
    rig.migrate(&[&admin(), BILLING, MAIL, "version = 2"]).await;
    let _all = rig.serve("all").await;
    rig.await_recovery(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_2"]);
    assert_eq!(
        rig.sql("select state, reason_code from @mail.actions order by 1").await,
        ["done|restored", "unknown|forgotten"]
    );
    assert_contains(&rig.fail("status --check").await, &["1 actions are in doubt"]);
    assert_eq!(rig.sql("select count(*) from @inbox.restores").await, ["0"]);
}

#[tokio::test]
async fn a_restore_from_before_the_streams_retention_is_a_gap_and_puts_waiting_work_in_doubt() {
    let rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    let scheduled = "select count(*) from @mail.actions";
    rig.succeed("pause mail").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.await_sql(scheduled, &["1"]).await;
    rig.dump("hooklatch_effect_mail").await;
    rig.succeed("resume mail").await;
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_2", "in_2")]).await;
    rig.settle(&["inbox", "mail"]).await;
    all.stop().await;
    rig.broker.expire(rig.stream().inspect().await.unwrap().partitions.len()).await;

    rig.restore("hooklatch_effect_mail").await;
    let all = rig.serve("all").await;
    rig.await_recovery(&["mail"]).await;
    rig.await_sql("select distinct kind from @mail.gaps", &["expired"]).await;
    rig.succeed("resume mail").await;
    rig.succeed("replay --effect mail --yes").await;
    let mut new = invoice_paid("evt_3", "in_3");
    new["created"] = (now() + 1).into();
    rig.in_turn(&all, "mail", &[&new]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_2", "Receipt in_3"]);
    assert_eq!(
        rig.sql("select state, count(*) from @mail.actions group by 1 order by 1").await,
        ["done|1", "unknown|2"]
    );
}

#[tokio::test]
async fn a_forgotten_call_with_a_key_is_repeated_only_within_the_dedupe_window() {
    let receiver = StandIn::start(async |request: testkit::Request| match request.body.contains("hangs") {
        true => std::future::pending().await,
        false => "{}",
    })
    .await;
    let rig = Rig::new(&[BILLING, &forward(&receiver.url, "deduplicates = true\ndedupe_window = '1ms'")]).await;
    let all = rig.serve("all").await;
    rig.dump("hooklatch_effect_app").await;
    rig.in_turn(&all, "app", &[&event("evt_done", "x", 1, json!({}))]).await;
    all.deliver(event("evt_hangs", "x", 1, json!({}))).await;
    receiver.wait_for(2).await;
    all.kill();

    rig.restore("hooklatch_effect_app").await;
    let _all = rig.serve("all").await;
    rig.await_recovery(&["app"]).await;
    assert_eq!(
        rig.sql("select state, reason_code from @app.actions order by 1").await,
        ["done|restored", "unknown|key_forgotten"]
    );
    assert_eq!(receiver.requests().len(), 2);
}

#[tokio::test]
async fn a_restart_of_postgres_is_no_restore() {
    let mut rig = Rig::new(&[&admin(), BILLING, MAIL]).await;
    let (ingress, _admin, mail) =
        (rig.serve("ingress").await, rig.serve("admin").await, rig.serve("effect mail").await);
    rig.in_turn(&ingress, "mail", &[&invoice_paid("evt_1", "in_1")]).await;
    mail.stop().await;
    for change in ["pause", "resume"] {
        rig.succeed(&format!("{change} mail")).await;
    }
    ingress.deliver(invoice_paid("evt_2", "in_2")).await;
    rig.postgres.restart().await.unwrap();

    let _consumers = (rig.serve("inbox").await, rig.serve("effect mail").await);
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_2"]);
    rig.succeed("status --check").await;
}

#[tokio::test]
async fn case_69_a_broker_that_is_put_back_and_refills_past_its_old_end_has_a_gap() {
    let mut rig = Rig::on_own_broker(1, &[&admin(), BILLING, CONTACTS]).await;
    let (ingress, contacts) = (rig.serve("ingress").await, rig.serve("effect contacts").await);
    let deliver = async |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let event = customer(&format!("evt_{number}"), 100, &format!("cus_{number}"), "a@example.com");
            testkit::eventually(200, async || answer(ingress.signed("billing", &event)).await.0).await;
        }
    };
    let (store, copy) = (rig.folder.path().join("broker"), rig.folder.path().join("copy"));
    deliver(0..20).await;
    rig.broker.nodes[0].stop();
    assert!(Command::new("cp").arg("-a").args([&store, &copy]).status().unwrap().success());
    rig.broker.restart(0).await;
    deliver(20..30).await;
    rig.await_sql("select count(*) from @contacts.records", &["30"]).await;
    contacts.stop().await;

    rig.broker.nodes[0].stop();
    fs::remove_dir_all(&store).unwrap();
    fs::rename(&copy, &store).unwrap();
    rig.broker.restart(0).await;
    deliver(100..200).await;
    let (_admin, _contacts) = (rig.serve("admin").await, rig.serve("effect contacts").await);
    until(async || rig.succeed("status").await, |status| status.contains("contacts: gap (truncated")).await;
    rig.await_sql("select count(*) from @contacts.records", &["130"]).await;
    let covered = "select count(*) from @contacts.receipts where event_id ~ '^evt_2.$'
        and exists (select from @contacts.gaps where claimed_at between after and before)";
    assert_eq!(rig.sql(covered).await, ["10"]);
    assert_eq!(rig.sql("select count(*) from @contacts.restores").await, ["0"]);
}

#[tokio::test]
async fn an_effect_that_was_added_since_the_backup_keeps_its_start() {
    let rig = Rig::new(&[BILLING]).await;
    let ingress = rig.serve("ingress").await;
    ingress.deliver(customer("evt_before", now(), "cus_before", "a@example.com")).await;
    rig.migrate(&[BILLING, CONTACTS]).await;
    let contacts = rig.serve("effect contacts").await;
    rig.in_turn(&ingress, "contacts", &[&customer("evt_after", now(), "cus_after", "b@example.com")]).await;
    rig.await_sql("select from @contacts.marks", &[]).await;
    contacts.stop().await;

    rig.sql("drop schema hooklatch_effect_contacts cascade").await;
    ingress.deliver(customer("evt_unread", now(), "cus_unread", "c@example.com")).await;
    rig.succeed("migrate").await;
    let contacts = rig.serve("effect contacts").await;
    rig.await_recovery(&["contacts"]).await;
    until(async || contacts.monitor("readyz").await.1, |report| report.lines().all(|line| line.ends_with(": ok")))
        .await;
    assert_eq!(rig.sql("select match_value from @contacts.records order by 1").await, ["cus_after", "cus_unread"]);
}
