//! `migrate`, erasure and pruning beside running services and backups.

use std::process::Stdio;

use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

fn sql_effect(statement: &str) -> String {
    format!(
        "[effects.orders]\nkind = 'sql'\n[[effects.orders.rules]]\nname = 'paid'\nsource = 'billing'\ntypes = ['invoice.paid']\n\
         statement = \"\"\"{statement}\"\"\"\nparams = ['event.id']"
    )
}

#[tokio::test]
async fn case_70_a_fault_in_one_effect_changes_nothing_for_any() {
    let settings = admin();
    let rig = Rig::new(&[&settings, BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    let everything = "select (select count(*) from pg_class), (select count(*) from pg_proc),
        (select count(*) from @mail.manifest_history), (select count(*) from @inbox.manifest_history)";
    let (before, mail) = (rig.sql(everything).await, MAIL.replace("Receipt", "Thanks for"));

    rig.configure(&[&settings, BILLING, &mail, &sql_effect("select 1\nfrom pg_clas where relname = $1")]);
    for command in ["migrate --dry-run", "migrate"] {
        let error = rig.fail(command).await;
        assert_contains(
            &error,
            &["the effect orders", "rule paid", "line 2, column 6", "\"pg_clas\" does not exist\n  from pg_clas"],
        );
        assert!(!error.contains("at line"), "{error}");
    }
    assert_eq!(rig.sql(everything).await, before);
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_1", "in_1")]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1"]);

    // A statement may use an outbox that the same file adds.
    let outbox = "[sources.shop]\nprovider = 'app'\nsecrets = ['a-token-for-the-shop']\noutbox = {}";
    let publish = sql_effect("select hooklatch_outbox_shop.publish('order.paid', '{}', $1)");
    rig.configure(&[&settings, BILLING, outbox, &mail, &publish]);
    let expected = [
        "hooklatch_outbox_shop: would be created",
        "hooklatch_effect_mail: the source shop would be added; its rules would change",
    ];
    assert_contains(&rig.succeed("migrate --dry-run").await, &expected);
    assert_eq!(rig.sql(everything).await, before);
    rig.succeed("migrate").await;
    all.deliver(invoice_paid("evt_2", "in_2")).await;
    all.reports("other rules").await;
}

#[tokio::test]
async fn case_71_nothing_queues_behind_a_backup() {
    let settings = admin();
    let rig = Rig::new(&[&settings, "retention.payloads = '1ms'", BILLING, CONTACTS]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "contacts", &[&customer("evt_1", 100, "cus_1", "a@example.com")]).await;
    rig.settle(&["inbox"]).await;
    all.stop().await;
    rig.let_pass("140 days", &["inbox", "contacts"]).await;
    rig.sql("create table ballast as select generate_series(1, 200000)").await;

    // Nobody reads its output, so it stops with all of its locks held.
    let mut dump = tokio::process::Command::from(rig.postgres.client("pg_dump"));
    let mut dump = dump.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    rig.await_sql("select count(*) > 0 from pg_locks where relation = 'ballast'::regclass", &["t"]).await;
    for setting in ["deadlock_timeout = '20ms'", "log_lock_waits = on"] {
        rig.sql(&format!("alter system set {setting}")).await;
    }
    rig.sql("select pg_reload_conf()").await;

    rig.migrate(&[
        &settings,
        "retention.payloads = '1ms'",
        BILLING,
        &CONTACTS.replace("fields.name", "fields.full_name"),
        MAIL,
    ])
    .await;
    let all = rig.serve("all").await;
    rig.await_sql("select failure like '%locked%' from @inbox.pruning union all select failure like '%locked%' from @contacts.pruning", &["t"; 2]).await;
    rig.succeed("erase --subject cus_1 --yes").await;
    rig.in_turn(&all, "contacts", &[&customer("evt_2", 100, "cus_2", "b@example.com")]).await;
    assert_eq!(rig.sql("select match_value from @contacts.records").await, ["cus_2"]);
    assert!(dump.try_wait().unwrap().is_none(), "the backup has ended too soon");
    assert!(!rig.postgres.daemon.log().contains("waiting for AccessExclusiveLock"));
}
