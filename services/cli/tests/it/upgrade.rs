//! What the release bf6509d has stored, taken over by `migrate`. `fixtures/format-1/record.py` says how each event fared.

use base64::Engine;
use envelope::{Bundle, Bytes, Envelope};
use serde_json::{Value, json};
use sqlx::Executor;
use testkit::{
    StandIn,
    local::{Daemon, Signal, free_port},
};

use crate::rig::{stripe::*, *};

/// The SDK's example as that release had it. Its own test runs with these.
#[allow(dead_code, reason = "nothing calls its `main`")]
#[path = "../fixtures/first-effect/main.rs"]
mod first_effect;

const EFFECTS: [&str; 4] = ["access", "app", "contacts", "mail"];

impl Rig {
    /// The recorded ledgers with `events` more events, not yet upgraded, and the receiver of the effect `app`.
    pub async fn of_format_1(events: u32) -> (Self, StandIn) {
        let (mut rig, app) = (Self::unconfigured().await, StandIn::accepting().await);
        rig.env.push(("APP_URL", app.url.clone()));
        rig.connect().await.execute(sqlx::raw_sql(include_str!("../fixtures/format-1/ledgers.sql"))).await.unwrap();
        if events > 0 {
            rig.sql(&include_str!("../fixtures/format-1/many_events.sql").replace("COUNT", &events.to_string())).await;
        }
        let text = include_str!("../fixtures/format-1/hooklatch.toml")
            .replace("<ingress>", "0")
            .replace("<admin>", &free_port().to_string())
            .replace("<when>", "event.id != 'evt_withdrawn'");
        std::fs::write(rig.folder.path().join("hooklatch.toml"), format!("{}\n{text}", rig.broker.settings())).unwrap();
        (rig, app)
    }

    /// All that users can read in SQL, with the columns of format 1 that mean something to them.
    async fn visible(&self) -> Vec<String> {
        let of_effect = |name| {
            [
                format!("table @{name}.decisions"),
                format!("table @{name}.gaps"),
                format!("table @{name}.tombstones"),
                format!("table @{name}.pauses"),
                format!("select event_key, fingerprint, claimed_at, source, event_id, outcome, reason, actions from @{name}.receipts"),
                format!("select effect_key, number, started_at, finished_at, outcome, detail from @{name}.attempts"),
                format!(
                    "select event_id, effect_key, resource, created_at, first_attempt_at, finished_at, rule_version, attempts, redone,
                        has_business_key, is_replayed, in_doubt, replace(state, 'withdrawn', 'dismissed'), rule, revision, a.reason,
                        owner, destination_id, change
                     from @{name}.actions a join @{name}.receipts using (event_key)"
                ),
            ]
        };
        let whole =
            ["@inbox.events", "@inbox.deliveries", "@inbox.event_counts", "@inbox.quarantine", "@inbox.tombstones"]
                .into_iter()
                .chain(["@access.entitlements", "@access.holdings", "@contacts.records"]);
        let mut rows = Vec::new();
        for query in whole.map(|name| format!("table {name}")).chain(EFFECTS.into_iter().flat_map(of_effect)) {
            rows.extend(self.sql(&query).await.into_iter().map(|row| format!("{:.24}: {row}", query)));
        }
        rows.sort();
        rows
    }
}

#[tokio::test]
async fn every_row_survives_and_users_views_and_grants_go_on_working() {
    let (rig, _app) = Rig::of_format_1(0).await;
    rig.sql(
        "create view sent as select event_id from @mail.actions join @mail.receipts using (event_key) where state = 'done';
         create view bookkeeping as select lease from @mail.actions;
         create role analyst;
         grant usage on schema hooklatch_inbox, hooklatch_effect_mail to analyst;
         grant select on all tables in schema hooklatch_inbox, hooklatch_effect_mail to analyst",
    )
    .await;
    let before = rig.visible().await;
    assert!(before.len() > 200, "{}", before.len());

    assert_contains(&rig.succeed("migrate").await, &["view bookkeeping depends on"]);
    let after = rig.visible().await;
    let only_in =
        |one: &[String], other: &[String]| Vec::from_iter(one.iter().filter(|row| !other.contains(row)).cloned());
    assert_eq!((only_in(&before, &after), only_in(&after, &before)), (vec![], vec![]));
    assert_eq!(rig.sql("select event_id from sent order by 1").await, ["evt_redone", "evt_sent"]);
    assert_eq!(
        rig.sql("set role analyst; select count(*) > 0 from @inbox.events, @mail.actions, @mail.attempts").await,
        ["t"]
    );
    assert_eq!(rig.sql("select count(*) from @mail.actions where state = 'withdrawn'").await, ["1"]);

    rig.succeed("migrate").await;
    assert_eq!(rig.visible().await, after);
}

#[tokio::test]
async fn a_program_for_format_1_is_told_why_it_may_not_claim() {
    let (rig, _app) = Rig::of_format_1(0).await;
    rig.succeed("migrate").await;
    for read in
        ["select manifest from hooklatch_inbox.manifests", "select manifest from hooklatch_effect_mail.manifests"]
    {
        let error = rig.connect().await.execute(read).await.unwrap_err().to_string();
        assert_contains(&error, &["not claiming", "Run the new release"]);
    }
}

fn document(id: &str, created: i64, document: &str) -> Value {
    event(id, "doc.updated", created, json!({ "id": document }))
}

#[tokio::test]
async fn keys_positions_and_unfinished_work_go_on_as_they_were() {
    let (rig, app) = Rig::of_format_1(0).await;
    rig.succeed("migrate").await;
    for line in include_str!("../fixtures/format-1/unread.txt").lines() {
        let bundle = Bytes::from(base64::prelude::BASE64_STANDARD.decode(line).unwrap());
        let outgoing =
            |bytes: Bytes| stream::Outgoing { key: *Envelope::open(bytes.clone()).unwrap().key().unwrap(), bytes };
        rig.stream().publish(Bundle::open(bundle).unwrap().into_iter().map(outgoing).collect()).await.unwrap();
    }
    // The retry of `evt_retried` falls due, and the quiet periods end.
    rig.let_pass("1 hour", &["app"]).await;
    let all = rig.serve("all").await;

    let erased =
        event("evt_late", "customer.updated", 100, json!({ "id": "cus_erased", "email": "erased@example.com" }));
    let stale_name =
        event("evt_stale", "customer.updated", 50, json!({ "id": "cus_1", "email": "a@example.com", "name": "Old" }));
    let events = [
        invoice_paid("evt_again", "in_sent"),
        invoice_paid("evt_moved_in", "in_imported"),
        invoice_paid("evt_wanted_now", "in_withdrawn"),
        erased,
        stale_name,
        document("older", 50, "doc_1"),
        document("after_dismissed_end", 300, "doc_3"),
    ];
    for event in events {
        all.deliver(event).await;
    }
    rig.await_sql("select count(*) from @mail.actions where state = 'pending'", &["3"]).await;
    assert_eq!(rig.subjects().await, [""; 0], "it is still paused");
    rig.succeed("resume mail").await;
    rig.settle(&["inbox", "access", "app", "contacts", "mail"]).await;

    assert_eq!(rig.subjects().await, ["Receipt in_unread", "Receipt in_waiting", "Receipt in_withdrawn"]);
    assert_eq!(
        rig.sql("select match_value, fields ->> 'email', fields ->> 'name' from @contacts.records order by 1").await,
        ["cus_1|new@example.com|Ada", "cus_unread|unread@example.com|"]
    );
    assert_eq!(all.features("billing", "user_1").await, ["pro"]);
    let arrived = || {
        let mut ids =
            Vec::from_iter(app.requests().iter().map(|request| request.json()["id"].as_str().unwrap().to_owned()));
        ids.sort();
        ids
    };
    assert_eq!(arrived(), ["after_dismissed_end", "evt_retried"]);
    let waiting = "select event_id, state from @app.actions join @app.receipts using (event_key) where finished_at is null order by 1";
    assert_eq!(rig.sql(waiting).await, ["evt_rejected|dead", "evt_running|unknown", "evt_unknown|unknown"]);

    // What waited for a person can still be decided, and what was stored can still be found and replayed.
    rig.succeed("resolve retry --effect app --state dead --yes").await;
    rig.succeed("resolve release --state held --yes").await;
    assert_contains(&rig.succeed("explain in_sent").await, &["evt_sent", "evt_same"]);
    assert_eq!(rig.ask("quarantine").await["items"].as_array().unwrap().len(), 2);
    rig.succeed("replay --yes").await;
    rig.settle(&["access", "app", "contacts", "mail"]).await;
    assert_eq!(arrived(), ["after_dismissed_end", "evt_rejected", "evt_retried"]);
    assert_eq!((rig.subjects().await.len(), all.features("billing", "cus_2").await), (4, vec!["pro".into()]));
}

#[tokio::test]
async fn it_can_be_killed_at_any_step_and_run_again() {
    let (rig, _app) = Rig::of_format_1(20_000).await;
    let before = rig.visible().await;
    let blocked = "from pg_stat_activity where wait_event = 'advisory'";
    // Stops the move of each old table near its end.
    let steps = ["format_1_actions", "format_1_receipts", "format_1_events"];
    rig.sql(
        "create function stall() returns trigger language plpgsql as $$
         begin
             if old.event_key = md5('101')::uuid then perform pg_advisory_xact_lock_shared(hashtext(tg_table_name)); end if;
             return old;
         end $$;
         create trigger stall before delete on @mail.actions for each row execute function stall();
         create trigger stall before delete on @mail.receipts for each row execute function stall();
         create trigger stall before delete on @inbox.events for each row execute function stall()",
    )
    .await;
    for table in steps {
        let mut blocker = rig.connect().await;
        sqlx::query("select pg_advisory_lock(hashtext($1))").bind(table).execute(&mut blocker).await.unwrap();
        let mut migrate = Daemon::new(rig.command("migrate"), &rig.folder.path().join("migrate.log"), Signal::SIGKILL);
        migrate.start().unwrap();
        rig.await_sql(&format!("select count(*) {blocked}"), &["1"]).await;
        migrate.end(Signal::SIGKILL);
        rig.sql(&format!("select pg_terminate_backend(pid, 10000) {blocked}")).await;

        let schema = if table == "format_1_events" { "@inbox" } else { "@mail" };
        assert_eq!(rig.sql(&format!("select count(*) between 101 and 15000 from {schema}.{table}")).await, ["t"]);
    }
    rig.succeed("migrate").await;
    assert!(rig.visible().await == before);
    assert_eq!(rig.sql("select from pg_tables where tablename like 'format%'").await, [""; 0]);
}
