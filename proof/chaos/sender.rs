//! Sends as a provider does: again and again, until the answer is 200. Only then does a delivery go into the log.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::ensure;
use futures_util::future::try_join_all;
use hooklatch_proof::Connection;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use crate::{
    cluster::Cluster,
    traffic::{Delivery, Kind, Traffic},
};

/// Enough that slow answers, with some twenty processes on a few cores, do not set the pace.
const CONNECTIONS: usize = 400;
const TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_millis(250);

pub struct Sender {
    traffic: Mutex<Traffic>,
    log: Mutex<BufWriter<File>>,
    start: u64,
    begun: AtomicU64,
    /// How many webhook deliveries may have begun. The campaign raises it, and so keeps traffic and faults in step.
    pub allowed: watch::Sender<u64>,
    pub accepted: AtomicU64,
    pub refused: AtomicU64,
}

impl Sender {
    pub fn new(traffic: Traffic, log: &Path) -> anyhow::Result<Self> {
        let (allowed, begun, accepted, refused) = Default::default();
        let (traffic, log) = (Mutex::new(traffic), Mutex::new(BufWriter::new(File::create(log)?)));
        Ok(Self { traffic, log, start: hooklatch_proof::now() as u64 - 3600, begun, allowed, accepted, refused })
    }

    /// Ends when `total` webhook deliveries have been answered 200.
    pub async fn run(&self, cluster: &Cluster, total: u64) -> anyhow::Result<()> {
        let (orders, mut outbox) = mpsc::unbounded_channel();
        let posts =
            try_join_all((0..CONNECTIONS).map(|replica| self.post_all(cluster, total, replica, orders.clone())));
        drop(orders);
        // On their own, so that webhooks go on while the database is down.
        let publish = async {
            while let Some(order) = outbox.recv().await {
                self.publish(cluster, &order).await;
                self.record(&order)?;
            }
            Ok(())
        };
        tokio::try_join!(posts, publish)?;
        Ok(self.log.lock().unwrap().flush()?)
    }

    async fn post_all(
        &self,
        cluster: &Cluster,
        total: u64,
        replica: usize,
        orders: mpsc::UnboundedSender<Delivery>,
    ) -> anyhow::Result<()> {
        let (mut allowed, mut connection) = (self.allowed.subscribe(), None);
        let mut ports = cluster.ingress_ports.iter().copied().cycle().skip(replica);
        loop {
            let number = self.begun.fetch_add(1, Relaxed);
            if number >= total {
                return Ok(());
            }
            allowed.wait_for(|allowed| *allowed > number).await?;
            let delivery = loop {
                match self.traffic.lock().unwrap().next(cluster.generation()) {
                    order if order.kind == Kind::Order => orders.send(order)?,
                    delivery => break delivery,
                }
            };
            for attempt in 1.. {
                let post = async {
                    let mut open = match connection.take() {
                        Some(open) => open,
                        None => Connection::open(ports.next().unwrap_or_default()).await?,
                    };
                    let body = delivery.body(self.start, attempt).to_string();
                    anyhow::Ok((open.deliver(body.as_bytes()).await?, open))
                };
                match timeout(TIMEOUT, post).await {
                    Ok(Ok((200, open))) => {
                        // Now and then it moves on, or a replica that had failed would get no more traffic.
                        connection = (!number.is_multiple_of(50)).then_some(open);
                        break;
                    }
                    Ok(Ok((status, _))) => ensure!(status == 503, "a signed delivery was answered with {status}"),
                    _ => {}
                }
                self.refused.fetch_add(1, Relaxed);
                tokio::time::sleep(RETRY_AFTER).await;
            }
            self.record(&delivery)?;
            self.accepted.fetch_add(1, Relaxed);
        }
    }

    async fn publish(&self, cluster: &Cluster, order: &Delivery) {
        let publish = || {
            let publish = sqlx::query("select hooklatch_outbox_shop.publish('order.paid', $1, $2)");
            publish.bind(order.body(self.start, 0)).bind(&order.event).execute(&cluster.database)
        };
        while publish().await.is_err() {
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    fn record(&self, delivery: &Delivery) -> anyhow::Result<()> {
        Ok(writeln!(self.log.lock().unwrap(), "{}", serde_json::to_string(delivery)?)?)
    }
}
