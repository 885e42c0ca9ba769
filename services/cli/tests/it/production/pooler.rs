//! PostgreSQL behind a real PgBouncer in transaction mode.

use std::{fs, process::Command};

use futures_util::future::join_all;
use testkit::{
    StandIn,
    local::{Daemon, Signal, free_port},
    tools, until,
};

use crate::{
    operate::admin,
    rig::{stripe::*, *},
};

const ORDERS: &str = "[effects.orders]\nkind = 'sql'\n[[effects.orders.rules]]\nname = 'paid'\nsource = 'billing'\n\
    types = ['invoice.paid']\nonce_per = 'body.data.object.id'\n\
    statement = 'insert into public.orders values ($1)'\nparams = ['body.data.object.id']";

/// What `migrate` needs: one for each ledger, and one more.
const SERVER_CONNECTIONS: usize = 4;

/// Starts PgBouncer, and points the rig's commands at it.
async fn pgbouncer(rig: &mut Rig, max_prepared_statements: u32) -> Daemon {
    let (folder, port, server) = (rig.folder.path(), free_port(), rig.postgres.port);
    let password = url::Url::parse(&rig.postgres.url).unwrap().password().unwrap().to_owned();
    fs::write(folder.join("users"), format!("\"hooklatch\" \"{password}\"\n")).unwrap();
    // In turn, so that a client's next transaction is on another server connection whenever there is one.
    let settings = format!(
        "[databases]\npostgres = host=127.0.0.1 port={server}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
         unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n\
         default_pool_size = {SERVER_CONNECTIONS}\nmax_prepared_statements = {max_prepared_statements}\n"
    );
    fs::write(folder.join("pgbouncer.ini"), settings).unwrap();

    let mut command = Command::new(tools().program("pgbouncer", "pgbouncer").unwrap());
    if nix::unistd::geteuid().is_root() {
        command.arg("--user=nobody");
    }
    command.arg("pgbouncer.ini").current_dir(folder);
    let mut daemon = Daemon::new(command, &folder.join("pgbouncer.log"), Signal::SIGKILL);
    daemon.start_until("process up").await.unwrap();
    rig.env = vec![("DATABASE_URL", rig.postgres.url.replace(&format!(":{server}/"), &format!(":{port}/")))];
    daemon
}

#[tokio::test]
#[ignore = "it needs PgBouncer, so `make test-all` runs it"]
async fn everything_works_through_pgbouncer_in_transaction_mode() {
    let (mut rig, app, settings) = (Rig::unconfigured().await, StandIn::accepting().await, admin());
    rig.sql("create table orders (id text)").await;
    let pooler = pgbouncer(&mut rig, 200).await;
    let remote = forward(&app.url, "deduplicates = false");
    rig.migrate(&[&settings, BILLING, &ORDERS.replace("invoice.paid", "invoice.payed"), &remote]).await;
    // Whatever `migrate` left on a server connection would pass to the next client.
    assert_eq!(rig.sql("select from pg_locks where locktype = 'advisory'").await, [""; 0]);
    let mut client = rig.postgres.client("psql");
    client.args(["--dbname", &rig.env[0].1, "-Atq"]).args(["--command=show lock_timeout"; SERVER_CONNECTIONS]);
    assert_eq!(run(client).await, (true, "0\n".repeat(SERVER_CONNECTIONS)));

    let all = rig.serve("all").await;
    all.deliver(invoice_paid("evt_0", "in_0")).await;
    rig.settle(&["inbox", "orders", "app"]).await;
    all.stop().await;

    rig.migrate(&[&settings, BILLING, ORDERS, &remote]).await;
    let (all, _replica) = (rig.serve("all").await, rig.serve("effect orders").await);
    let events = Vec::from_iter((1..=40).map(|number| invoice_paid(&format!("evt_{number}"), &format!("in_{number}"))));
    for copies in events.chunks(4) {
        join_all(copies.iter().chain(copies).map(|event| all.deliver(event))).await;
    }
    rig.settle(&["inbox", "orders", "app"]).await;
    let orders = "select count(*), count(distinct id) from orders";
    assert_eq!(rig.sql(orders).await, ["40|40"]);

    rig.succeed("replay --event evt_0 --yes --note typo").await;
    rig.settle(&["inbox", "orders", "app"]).await;
    assert_eq!(rig.sql(orders).await, ["41|41"]);
    let mut sent = Vec::from_iter(app.requests().iter().map(|request| request.json()["id"].to_string()));
    sent.sort();
    assert!(sent.len() == 41 && sent.windows(2).all(|pair| pair[0] != pair[1]), "{sent:?}");
    assert_contains(&rig.succeed("explain evt_0").await, &["orders  replay     added"]);
    assert_contains(&rig.succeed("events").await, &["evt_40"]);
    until(async || run(rig.command("status --check")).await, |(is_healthy, _)| *is_healthy).await;

    let log = pooler.log();
    assert!(log.matches("login attempt").count() > 3 * SERVER_CONNECTIONS, "{log}");
    let connections = "select count(*) from pg_stat_activity where application_name like 'hooklatch%'";
    assert!(rig.sql(connections).await[0].parse::<usize>().unwrap() <= SERVER_CONNECTIONS);
    assert!(!all.daemon.log().contains("\"ERROR\""));
}

#[tokio::test]
#[ignore = "it needs PgBouncer, so `make test-all` runs it"]
async fn a_pgbouncer_without_prepared_statements_stops_the_work_and_loses_nothing() {
    let mut rig = Rig::unconfigured().await;
    rig.sql("create table orders (id text)").await;
    rig.migrate(&[BILLING, ORDERS]).await;
    let remedy = "PgBouncer must be 1.21 or later, with `max_prepared_statements` above 0";
    let pooler = pgbouncer(&mut rig, 0).await;
    assert_contains(&rig.fail("migrate").await, &[remedy]);

    let all = Service::spawn(rig.command("serve all"), rig.folder.path()).await;
    all.reports(remedy).await;
    until(async || all.daemon.log(), |log| log.contains(remedy)).await;
    // Ingress has no database, so the event waits in the stream.
    let delivery = || all.signed("billing", invoice_paid("evt_1", "in_1"));
    until(async || answer(delivery()).await, |(status, _)| *status == 200).await;
    all.stop().await;
    assert_eq!(rig.sql("table orders").await, [""; 0]);

    drop(pooler);
    let _pooler = pgbouncer(&mut rig, 200).await;
    let _all = rig.serve("all").await;
    rig.settle(&["orders"]).await;
    assert_eq!(rig.sql("table orders").await, ["in_1"]);
}
