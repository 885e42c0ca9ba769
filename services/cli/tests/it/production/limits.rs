//! The stream's space, memory, clocks, and settings that cannot work.

use std::fs;

use serde_json::json;
use testkit::{StandIn, local::Nats, tools, until};

use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

fn noise(bytes: usize) -> String {
    hex::encode(Vec::from_iter((0..bytes / 2).map(|_| rand::random::<u8>())))
}

#[tokio::test]
async fn case_72_a_replay_leaves_ingress_its_space() {
    let settings = admin();
    let rig = Rig::new(&[&settings, "stream.max_size = '8 MiB'", BILLING, CONTACTS]).await;
    let all = rig.serve("all").await;
    let large = |number: u32| event(&format!("evt_{number}"), "x", 1, json!({ "text": noise(200_000) }));
    for number in 0..45 {
        all.deliver(large(number)).await;
    }
    rig.settle(&["inbox", "contacts"]).await;
    let mut replay = tokio::process::Command::from(rig.command("replay --dry-run")).kill_on_drop(true).spawn().unwrap();
    rig.await_sql("select progress ->> 'waiting' like '%kept for ingress%' from @inbox.replays", &["t"]).await;
    for number in 100..110 {
        all.deliver(large(number)).await;
    }
    rig.migrate(&[&settings, "stream.max_size = '64 MiB'", BILLING, CONTACTS]).await;
    assert!(replay.wait().await.unwrap().success());
}

/// The chart's default limit, in MiB.
const MEMORY_LIMIT: u64 = 512;

fn peak_memory(service: &Service) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", service.daemon.id().unwrap())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1024
}

#[tokio::test]
#[ignore = "it takes minutes, so `make test-all` runs it"]
async fn case_73_large_events_finish_within_the_charts_memory_limit() {
    let receiver = StandIn::start(async |request: testkit::Request| {
        if request.body.contains("refuse") { axum::http::StatusCode::BAD_REQUEST } else { axum::http::StatusCode::OK }
    })
    .await;
    let rig = Rig::unconfigured().await;
    rig.sql("create table documents (body jsonb)").await;
    let store = "[effects.store]\nkind = 'sql'\n[[effects.store.rules]]\nname = 'all'\nsource = 'billing'\ntypes = ['dense', 'many']\n\
        statement = 'insert into public.documents values ($1)'\nparams = ['body']";
    let app =
        forward(&receiver.url, "deduplicates = false").replace("lease = '2s'", "").replace("'*'", "'huge', 'many'");
    rig.migrate(&[&admin(), BILLING, store, &app]).await;
    let mut services = Vec::new();
    for name in ["ingress", "inbox", "admin", "effect store", "effect app"] {
        services.push((name, rig.serve(name).await));
    }
    let deliver = async |event: serde_json::Value| {
        let body = event.to_string();
        testkit::eventually(200, async || answer(services[0].1.signed("billing", &body)).await.0).await;
    };
    let finished = async |effect: &str, count: usize| {
        let query = format!("select count(*) from @{effect}.actions where state in ('done', 'dead')");
        let mut done = 0;
        while done < count {
            done = until(async || rig.sql(&query).await[0].parse().unwrap(), |now| *now > done).await;
        }
    };

    deliver(event("evt_dense", "dense", 1, json!(vec![json!({ "a": 1 }); 780_000]))).await;
    finished("store", 1).await;
    for effect in ["store", "app"] {
        rig.succeed(&format!("pause {effect}")).await;
    }
    let text = noise(1 << 20);
    for number in 0..200 {
        deliver(event(&format!("evt_{number}"), "many", 1, json!({ "text": text, "then": "refuse" }))).await;
    }
    let text = text.repeat(25)[..(25 << 20) - 1000].to_owned();
    for number in 0..4 {
        deliver(event(&format!("evt_huge_{number}"), "huge", 1, json!({ "text": text }))).await;
    }
    rig.await_sql("select count(*) from @app.actions", &["204"]).await;
    for effect in ["store", "app"] {
        rig.succeed(&format!("resume {effect}")).await;
    }
    finished("store", 201).await;
    finished("app", 204).await;
    rig.succeed("pause app").await;
    assert_contains(&rig.succeed("resolve replan --state dead --yes").await, &["200 changed"]);

    assert_eq!((rig.sql("select count(*) from documents").await, receiver.requests().len()), (vec!["201".into()], 204));
    let peaks = Vec::from_iter(services.iter().map(|(name, service)| (name, peak_memory(service))));
    println!("Peak memory in MiB: {peaks:?}");
    assert!(peaks.iter().all(|(_, peak)| *peak < MEMORY_LIMIT), "{peaks:?}");
}

#[tokio::test]
async fn case_77_a_process_whose_clock_is_a_year_ahead_stops_and_says_so() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_1", "in_1")]).await;
    all.stop().await;

    // For this role alone, PostgreSQL's clock is a year behind.
    rig.sql(
        "create schema late; create function late.clock_timestamp() returns timestamptz return now() - interval '1 year';
         create role ahead superuser login password 'ahead'; alter role ahead set search_path = late, pg_catalog",
    )
    .await;
    let (ingress, mut command) = (rig.serve("ingress").await, rig.command("serve effect mail"));
    command.env("DATABASE_URL", format!("postgres://ahead:ahead@127.0.0.1:{}/postgres", rig.postgres.port));
    ingress.deliver(invoice_paid("evt_2", "in_2")).await;
    let ahead = Service::spawn(command, rig.folder.path()).await;
    assert_eq!(ahead.reports("claims: stopped: this machine's clock is 31").await, 503);
    assert_eq!(rig.sql("select event_id from @mail.receipts").await, ["evt_1"]);

    let _mail = rig.serve("effect mail").await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_2"]);
}

#[tokio::test]
async fn case_78_absurd_settings_are_refused_by_name_and_no_password_is_printed() {
    let rig = Rig::unconfigured().await;
    let top = "database.connections = 4000000000\nstream.partitions = 4000000000\ningress.max_connections = 4000000000\n\
        ingress.max_in_flight = '7 EiB'\nadmin.tokens = [{ name = 'ada', role = 'operator', secret = 'abc123' }]";
    let effect = forward("http://127.0.0.1:1", "deduplicates = true\nrate = '1/100000y'\nconcurrency = 4000000000");
    let chains = format!(
        "when = \"{}1\"\nonce_per = \"body{}\"\npath = \"{{{{ 1{} }}}}\"",
        "body.a ~ ".repeat(20_000),
        "[0]".repeat(20_000),
        " | abs".repeat(20_000)
    );
    rig.configure(&[top, BILLING, &effect, &chains]);
    let keys = [
        "database.connections",
        "partitions",
        "max_connections",
        "max_in_flight",
        "tokens[0].secret",
        "app.rate",
        "concurrency",
    ];
    let report = rig.fail("check").await;
    assert_contains(&report, &keys);
    assert_eq!(report.matches("operators and values in a row").count(), 3, "{report:.2000}");

    // The longest chain that is allowed has to fit the stack.
    rig.configure(&[
        BILLING,
        &forward("http://127.0.0.1:1", "deduplicates = true"),
        &format!("when = \"{}body.a\"", "1 ~ ".repeat(248)),
    ]);
    rig.succeed("check").await;

    for line in [
        "status --url http://ada:hunter2@127.0.0.1:1",
        "status --url http://ada:hunter2@",
        "status --help",
        "send --source billing --url http://ada:hunter2@ x",
    ] {
        let mut command = rig.command(line);
        command.env("HOOKLATCH_TOKEN", "operator-token").env("HOOKLATCH_URL", "http://ada:hunter2@127.0.0.1:1");
        let (_, text) = run(command).await;
        assert!(!text.is_empty() && !text.contains("hunter2"), "{text}");
    }
}

#[tokio::test]
async fn a_nats_that_does_not_sync_is_refused_at_first_and_fails_the_status_later() {
    let mut monitor_url = String::new();
    let rig = Rig::with_broker(async |folder| {
        let nats = Nats::start(&tools(), folder, "jetstream { store_dir: data }").await.unwrap();
        monitor_url = format!("stream.monitor_url = '{}'", nats.monitor_url);
        Broker::new(nats.url, vec![nats.daemon])
    })
    .await;
    let (settings, path) = (admin(), rig.folder.path().join("hooklatch.toml"));
    rig.configure(&[&settings, BILLING]);
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("stream.syncs = true", "")).unwrap();
    assert_contains(
        &rig.fail("migrate").await,
        &["not known whether NATS syncs", "stream.monitor_url", "stream.syncs"],
    );
    rig.configure(&[&settings, &monitor_url, BILLING]);
    assert_contains(&rig.fail("migrate").await, &["acknowledges before it syncs"]);
    assert_eq!(rig.sql("select from pg_namespace where nspname like 'hooklatch%'").await, [""; 0]);

    rig.migrate(&[&settings, &monitor_url, "stream.accept_loss = true", BILLING]).await;
    let all = rig.serve("all").await;
    rig.succeed("status --check").await;
    all.stop().await;

    rig.migrate(&[&settings, &monitor_url, BILLING]).await;
    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_1", "in_1")).await;
    assert_contains(&rig.fail("status --check").await, &["The broker can lose events", "sync_interval: always"]);
}

#[tokio::test]
async fn an_event_that_kills_its_process_is_set_aside_and_the_rest_go_on() {
    let rig = Rig::unconfigured().await;
    rig.sql("create table orders (id text)").await;
    let effect = "[effects.orders]\nkind = 'sql'\n[[effects.orders.rules]]\nname = 'all'\nsource = 'billing'\ntypes = ['*']\n\
        statement = \"insert into public.orders select $1::text from pg_sleep(case when $1 = 'fatal' then 4 else 0 end)\"\nparams = ['event.id']";
    rig.migrate(&[BILLING, effect]).await;
    let ingress = rig.serve("ingress").await;
    for id in ["before", "fatal", "after"] {
        ingress.deliver(event(id, "x", 1, json!({}))).await;
    }

    // Whenever a process gets to that event, it is killed, as it would be for its memory.
    let (sleeping, mut deaths) = ("from pg_stat_activity where wait_event = 'PgSleep'", 0);
    let look = format!("select exists (select {sleeping}), (select count(*) from @orders.receipts)");
    let _survivor = loop {
        let process = rig.serve("effect orders").await;
        if until(async || rig.sql(&look).await.remove(0), |seen| seen.starts_with('t') || seen == "f|3").await == "f|3"
        {
            break process;
        }
        process.kill();
        rig.sql(&format!("select pg_terminate_backend(pid, 10000) {sleeping}")).await;
        deaths += 1;
        assert!(deaths <= 5);
    };
    assert_eq!(rig.sql("select id from orders order by 1").await, ["after", "before"]);
    assert_contains(&rig.states("orders").await[2], &["fatal|dead|", "died three times"]);
}
