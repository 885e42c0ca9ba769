//! Brokers and consumers die under traffic. Every event that got a 200 must act, and once.

use std::{cell::RefCell, collections::BTreeSet};

use futures_util::future::join_all;
use sqlx::Executor;
use testkit::until;

use crate::rig::{stripe::*, *};

/// Sends events as a provider would, each until it gets a 200.
struct Traffic<'a> {
    ingress: &'a Service,
    accepted: RefCell<BTreeSet<String>>,
    is_over: RefCell<bool>,
}

impl Traffic<'_> {
    async fn run(&self) {
        let sender = async |sender: u32| {
            for number in 0.. {
                let id = format!("cus_{sender}_{number}");
                let event = customer(&format!("evt_{id}"), now(), &id, "a@example.com");
                // Every tenth is delivered twice.
                for _ in 0..if number % 10 == 0 { 2 } else { 1 } {
                    let status =
                        until(async || answer(self.ingress.signed("billing", &event)).await.0, |status| *status != 503)
                            .await;
                    assert_eq!(status, 200);
                }
                self.accepted.borrow_mut().insert(id);
                if *self.is_over.borrow() {
                    return;
                }
            }
        };
        join_all((0..4).map(sender)).await;
    }

    /// Waits until more events have been accepted.
    async fn flows(&self) {
        let target = self.accepted.borrow().len() + 40;
        until(async || self.accepted.borrow().len(), |accepted| *accepted >= target).await;
    }
}

async fn under_traffic(nodes: usize, faults: impl AsyncFnOnce(&mut Rig, &Traffic)) {
    let mut rig = Rig::on_own_broker(nodes, &[BILLING, CONTACTS]).await;
    rig.watch_contact_writes().await;
    let (ingress, _inbox) = (rig.serve("ingress").await, rig.serve("inbox").await);
    let traffic = Traffic { ingress: &ingress, accepted: RefCell::default(), is_over: RefCell::default() };
    tokio::join!(traffic.run(), async {
        faults(&mut rig, &traffic).await;
        traffic.is_over.replace(true);
    });

    let _last = rig.serve("effect contacts").await;
    rig.settle(&["inbox", "contacts"]).await;
    let accepted = Vec::from_iter(traffic.accepted.take());
    assert_eq!(rig.sql("select value from writes order by value collate \"C\"").await, accepted);
    assert_eq!(rig.sql("select count(*) from @inbox.events").await, [accepted.len().to_string()]);
    assert_eq!(rig.sql("table @inbox.gaps union all table @contacts.gaps").await, [""; 0]);
}

/// Starts a consumer, and kills it once it has written the destination but not committed.
async fn kill_in_mid_batch(rig: &Rig) {
    let mut blocker = rig.connect().await;
    blocker.execute("select pg_advisory_lock(1)").await.unwrap();
    let doomed = rig.serve("effect contacts").await;
    rig.await_sql("select count(*) from pg_stat_activity where wait_event = 'advisory'", &["1"]).await;
    doomed.kill();
}

#[tokio::test]
async fn the_broker_is_killed_and_consumers_come_and_go() {
    under_traffic(1, async |rig, traffic| {
        kill_in_mid_batch(rig).await;
        let (first, second) = (rig.serve("effect contacts").await, rig.serve("effect contacts").await);
        traffic.flows().await;
        rig.broker.kill(0);
        traffic.ingress.reports("unavailable").await;
        rig.broker.restart(0).await;
        traffic.flows().await;

        first.stop().await;
        let _third = rig.serve("effect contacts").await;
        traffic.flows().await;
        second.kill();
        traffic.flows().await;
    })
    .await;
}

#[tokio::test]
async fn each_node_of_three_is_killed_in_turn() {
    under_traffic(3, async |rig, traffic| {
        assert_contains(&rig.succeed("migrate").await, &["3 replica"]);
        kill_in_mid_batch(rig).await;
        let mut consumers = vec![rig.serve("effect contacts").await, rig.serve("effect contacts").await];
        // In turn, so that one of them is the leader.
        for node in 0..3 {
            traffic.flows().await;
            rig.broker.kill(node);
            traffic.flows().await;
            if node == 1 {
                consumers.remove(0).stop().await
            } else {
                consumers.remove(0).kill()
            }
            consumers.push(rig.serve("effect contacts").await);
            rig.broker.restart(node).await;
        }
    })
    .await;
}
