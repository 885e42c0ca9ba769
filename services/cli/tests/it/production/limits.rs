//! The stream's space, memory, clocks, and settings that cannot work.

use std::{fs, process::Command};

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

/// A memory cgroup needs privileges. This limit needs none, and it counts all that the process has allocated, used or not.
async fn within_the_memory_limit(rig: &Rig, what: &str) -> Service {
    let (service, mut limit) = (rig.serve(what).await, Command::new("prlimit"));
    limit.args([format!("--pid={}", service.daemon.id().unwrap()), format!("--data={}", MEMORY_LIMIT << 20)]);
    assert_eq!(run(limit).await, (true, String::new()));
    service
}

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
        services.push((name, within_the_memory_limit(&rig, name).await));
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

const YEAR: i64 = 365 * 86_400;

/// Starts `hooklatch serve WHAT` with a clock that is so many seconds ahead.
async fn with_wrong_clock(rig: &Rig, what: &str, seconds: i64) -> Service {
    let library = rig.folder.path().join(format!("clock{seconds}.so"));
    if !library.exists() {
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", &format!("-DSHIFT={seconds}"), "-o"]).arg(&library);
        compile.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/wrong_clock.c"));
        assert_eq!(run(compile).await, (true, String::new()));
    }
    let mut command = rig.command(&format!("serve {what}"));
    command.env("LD_PRELOAD", library);
    Service::spawn(command, rig.folder.path()).await
}

#[tokio::test]
async fn case_77_a_process_whose_clock_is_a_year_ahead_stops_and_says_so() {
    let polled = StandIn::accepting().await;
    let sources = format!(
        "{BILLING}api.url = '{}'\napi.key = 'sk_test'\n[sources.shop]\nprovider = 'app'\nsecrets = ['app-token']\noutbox = {{}}",
        polled.url
    );
    let rig = Rig::new(&[&admin(), &sources, MAIL]).await;
    let all = rig.serve("all").await;
    rig.in_turn(&all, "mail", &[&invoice_paid("evt_1", "in_1")]).await;
    rig.settle(&["inbox"]).await;
    all.stop().await;

    let ingress = rig.serve("ingress").await;
    ingress.deliver(invoice_paid("evt_2", "in_2")).await;
    rig.sql("select hooklatch_outbox_shop.publish('order.paid', '{}')").await;
    let mut ahead = Vec::new();
    for (what, tasks) in [("effect mail", &["claims"][..]), ("inbox", &["claims"]), ("fetcher", &["fetches", "outbox"])]
    {
        let service = with_wrong_clock(&rig, what, YEAR).await;
        for task in tasks {
            assert_eq!(service.reports(&format!("{task}: stopped: this machine's clock is 31")).await, 503);
        }
        ahead.push(service);
    }
    let admin = with_wrong_clock(&rig, "admin", YEAR).await;
    admin.ready().await;
    assert_contains(&rig.fail("pause mail").await, &["this machine's clock is 31"]);
    for ledger in ["mail.receipts", "inbox.events"] {
        assert_eq!(rig.sql(&format!("select event_id from @{ledger}")).await, ["evt_1"]);
    }
    assert_eq!(rig.sql("select count(*) from hooklatch_outbox_shop.outbox").await, ["1"]);

    drop((ahead, admin));
    let _mail = rig.serve("effect mail").await;
    ingress.deliver(invoice_paid("evt_1", "in_1")).await;
    rig.settle(&["mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt in_1", "Receipt in_2"]);
}

#[tokio::test]
async fn case_77_deliveries_through_an_ingress_with_a_wrong_clock_get_the_right_time() {
    let rig = Rig::new(&[BILLING, MAIL]).await;
    let all = rig.serve("all").await;
    for (name, seconds) in [("ahead", YEAR), ("behind", -YEAR)] {
        let ingress = with_wrong_clock(&rig, "ingress", seconds).await;
        ingress.ready().await;
        let body = invoice_paid(name, name).to_string();
        assert_eq!(answer(ingress.signed("billing", &body)).await.0, 401);
        // Signed for the wrong clock, it stands for a delivery whose signature has no time.
        let signature = signature(SECRET, now() + seconds, body.as_bytes());
        let request = ingress.request("billing").header("stripe-signature", signature).body(body.clone());
        assert_eq!(answer(request).await.0, 200);
        all.deliver(body).await;
    }
    rig.settle(&["inbox", "mail"]).await;
    assert_eq!(rig.subjects().await, ["Receipt ahead", "Receipt behind"]);
    let times = "select count(*) from @inbox.deliveries where received_at between now() - interval '1 hour' and now()";
    assert_eq!(rig.sql(times).await, ["4"]);
    assert_contains(&all.daemon.log(), &["set the clock of ingress"]);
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

/// Runs the effect `orders` until `finished` counts three. Whenever a process gets to the statement that sleeps, it is killed,
/// as it would be for its memory.
async fn kill_whenever_it_sleeps(rig: &Rig, finished: &str) -> Service {
    let sleeping = "from pg_stat_activity where wait_event = 'PgSleep'";
    let look = format!("select exists (select {sleeping}), ({finished})");
    for _ in 0..6 {
        // It is not ready before its first retry has ended.
        let process = Service::spawn(rig.command("serve effect orders"), rig.folder.path()).await;
        if until(async || rig.sql(&look).await.remove(0), |seen| seen.starts_with('t') || seen == "f|3").await == "f|3"
        {
            return process;
        }
        process.kill();
        rig.sql(&format!("select pg_terminate_backend(pid, 10000) {sleeping}")).await;
    }
    panic!("six processes have died, and nothing was set aside");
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

    let _survivor = kill_whenever_it_sleeps(&rig, "select count(*) from @orders.receipts").await;
    assert_eq!(rig.sql("select id from orders order by 1").await, ["after", "before"]);
    assert_contains(&rig.states("orders").await[2], &["fatal|dead|", "died three times"]);
}

#[tokio::test]
async fn a_retry_that_kills_its_process_is_set_aside_and_the_rest_go_on() {
    let rig = Rig::unconfigured().await;
    rig.sql("create table orders (id text); create table switch ()").await;
    let effect = "[effects.orders]\nkind = 'sql'\nretry_delay = '1h'\n[[effects.orders.rules]]\nname = 'all'\nsource = 'billing'\n\
        types = ['*']\nparams = ['event.id']\nstatement = \"insert into public.orders select $1::text from public.switch \
        where (select true from pg_sleep(case when $1 = 'fatal' and switch is not null then 4 else 0 end))\"";
    rig.migrate(&[&admin(), BILLING, effect]).await;
    let (ingress, _admin, first) =
        (rig.serve("ingress").await, rig.serve("admin").await, rig.serve("effect orders").await);
    for id in ["before", "fatal", "after"] {
        ingress.deliver(event(id, "x", 1, json!({}))).await;
    }
    // While `switch` is empty, each attempt changes no row.
    rig.await_sql("select count(*) from @orders.actions where state = 'pending' and attempts = 1", &["3"]).await;
    first.stop().await;
    rig.sql("insert into switch default values").await;
    rig.succeed("resolve retry --state pending --yes").await;

    let _survivor =
        kill_whenever_it_sleeps(&rig, "select count(*) from @orders.actions where state <> 'pending'").await;
    assert_eq!(rig.sql("select id from orders order by 1").await, ["after", "before"]);
    assert_contains(&rig.states("orders").await[2], &["fatal|dead|", "died three times while it attempted"]);
    assert_eq!(rig.sql("select count(*) from @orders.in_hand").await, ["0"]);
}

#[tokio::test]
async fn a_remote_action_is_given_up_when_eight_workers_have_died_in_its_attempts() {
    let receiver = StandIn::start(async |request: testkit::Request| {
        if request.body.contains("fatal") {
            std::future::pending::<()>().await;
        }
    })
    .await;
    let effect = forward(&receiver.url, "deduplicates = true").replace("'2s'", "'1s'").replace("50ms", "1ms");
    let rig = Rig::new(&[BILLING, &effect]).await;
    let (ingress, mut process) = (rig.serve("ingress").await, rig.serve("effect app").await);
    ingress.deliver(event("fatal", "x", 1, json!({}))).await;
    rig.await_sql("select state from @app.actions", &["running"]).await;
    for calls in 1..=8 {
        receiver.wait_for(calls).await;
        process.kill();
        process = rig.serve("effect app").await;
    }
    // It is not dead, as any of those calls may have had its effect.
    rig.await_sql("select state, attempts from @app.actions", &["unknown|8"]).await;
    ingress.deliver(event("next", "x", 1, json!({}))).await;
    rig.await_sql("select count(*) from @app.actions where state = 'done'", &["1"]).await;
    assert_eq!(receiver.requests().len(), 9);
}
