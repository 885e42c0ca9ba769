//! Found by the crash campaign. Kafka 4.1 can open its group coordinator after a crash before it has loaded the
//! groups, and then never expires the members that it loads. A rebalance waits for them as long as they once asked.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use testkit::until;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::rig::{stripe::*, *};

const ILLEGAL_GENERATION: i16 = 22;
const REBALANCE_IN_PROGRESS: i16 = 27;

/// The broker's race cannot be had at will. Heartbeats in a dead member's name leave the group in the same state.
struct Ghost {
    socket: TcpStream,
    group: String,
    member: String,
    generation: i32,
}

impl Ghost {
    async fn of_the_one_member(broker: &Broker, consumer: &str) -> Self {
        let group = format!("{}.{consumer}", broker.stream);
        let groups = broker.kafka::<BaseConsumer>().fetch_group_list(Some(&group), Duration::from_secs(30)).unwrap();
        let member = groups.groups()[0].members()[0].id().to_owned();
        let socket = TcpStream::connect(&broker.url["kafka://".len()..]).await.unwrap();
        let mut ghost = Self { socket, group, member, generation: 1 };
        while ghost.heartbeat().await == ILLEGAL_GENERATION {
            ghost.generation += 1;
        }
        ghost
    }

    /// Sends version 0 of the request, and gives the answer's error code.
    async fn heartbeat(&mut self) -> i16 {
        let text = |text: &str| [&(text.len() as i16).to_be_bytes(), text.as_bytes()].concat();
        let header = [vec![0, 12, 0, 0, 0, 0, 0, 0], text("ghost")].concat();
        let request = [header, text(&self.group), self.generation.to_be_bytes().into(), text(&self.member)].concat();
        self.socket.write_all(&[&(request.len() as i32).to_be_bytes(), &request[..]].concat()).await.unwrap();
        let _size_and_correlation = self.socket.read_u64().await.unwrap();
        self.socket.read_i16().await.unwrap()
    }
}

#[tokio::test]
#[ignore = "it needs Kafka, so `make test-all` runs it"]
async fn a_member_that_kafka_never_expires_holds_its_group_up_only_briefly() {
    let rig = Rig::with_broker(async |folder| Broker::own_kafka(folder, 1).await).await;
    rig.migrate(&[BILLING, CONTACTS]).await;
    let (ingress, doomed) = (rig.serve("ingress").await, rig.serve("effect contacts").await);
    let records = "select match_value from @contacts.records order by 1";
    ingress.deliver(customer("evt_1", now(), "cus_1", "a@example.com")).await;
    rig.await_sql(records, &["cus_1"]).await;

    let mut ghost = Ghost::of_the_one_member(&rig.broker, "effect-contacts").await;
    doomed.kill();
    let successor = async {
        let _successor = rig.serve("effect contacts").await;
        ingress.deliver(customer("evt_2", now(), "cus_2", "b@example.com")).await;
        rig.await_sql(records, &["cus_1", "cus_2"]).await;
    };
    let haunt = async {
        until(async || ghost.heartbeat().await, |code| *code == REBALANCE_IN_PROGRESS).await;
        until(async || ghost.heartbeat().await, |code| *code != REBALANCE_IN_PROGRESS).await;
    };
    tokio::join!(successor, haunt);
}
