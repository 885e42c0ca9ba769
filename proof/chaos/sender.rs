//! Sends as a provider does: again and again, until the answer is 200. Only then does a delivery go into the log.

use std::{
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
    sync::{Semaphore, mpsc},
    time::{sleep, timeout},
};

use crate::{
    cluster::Cluster,
    traffic::{Delivery, Kind, Route, Traffic},
};

/// Enough that slow answers, with some twenty processes on a few cores, do not set the pace.
const CONNECTIONS: usize = 400;
pub const TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// A chain starts after each so many deliveries.
const CHAIN_EVERY: u64 = 50;

pub struct Sender {
    traffic: Mutex<Traffic>,
    log: Mutex<Vec<Delivery>>,
    start: u64,
    /// One permit for each webhook delivery that may begin. The campaign adds them, and closes it at the end.
    pub allowed: Semaphore,
    pub accepted: AtomicU64,
    pub refused: AtomicU64,
}

impl Sender {
    pub fn new(traffic: Traffic) -> Self {
        let ((log, accepted, refused), start) = (Default::default(), hooklatch_proof::now() as u64 - 3600);
        Self { traffic: Mutex::new(traffic), log, start, allowed: Semaphore::new(0), accepted, refused }
    }

    /// Ends when `allowed` is closed, and every delivery that was begun has been answered 200.
    pub async fn run(&self, cluster: &Cluster) -> anyhow::Result<()> {
        let (orders, mut outbox) = mpsc::unbounded_channel();
        let posts = try_join_all((0..CONNECTIONS).map(|_| self.post_traffic(cluster, orders.clone())));
        drop(orders);
        // On their own, so that webhooks go on while the database is down.
        let publish = async {
            while let Some(order) = outbox.recv().await {
                self.publish(cluster, order).await;
            }
            Ok(())
        };
        tokio::try_join!(posts, publish, self.start_chains(cluster)).map(drop)
    }

    /// Sends webhook deliveries beside the traffic.
    pub async fn send_all(&self, cluster: &Cluster, mut deliveries: Vec<Delivery>) -> anyhow::Result<()> {
        deliveries.retain(|delivery| delivery.kind != Kind::Order);
        let send = async |share: &[Delivery]| {
            let mut connection = None;
            for delivery in share {
                self.post(cluster, delivery.clone(), &mut connection).await?;
            }
            anyhow::Ok(())
        };
        try_join_all(deliveries.chunks(deliveries.len() / 100 + 1).map(send)).await.map(drop)
    }

    pub fn logged(&self) -> usize {
        self.log.lock().unwrap().len()
    }

    pub fn log_from(&self, first: usize) -> Vec<Delivery> {
        self.log.lock().unwrap()[first..].to_vec()
    }

    pub fn invoice_of(&self, event: &str) -> String {
        self.traffic.lock().unwrap().invoices.get(event).cloned().unwrap_or_default()
    }

    /// Every third invoice is voided. That is sent first and occurs later, so its reminder must never go.
    async fn start_chains(&self, cluster: &Cluster) -> anyhow::Result<()> {
        let (mut number, mut connection) = (0, None);
        while !self.allowed.is_closed() {
            if !cluster.has_chain.load(Relaxed) || self.accepted.load(Relaxed) < number * CHAIN_EVERY {
                sleep(RETRY_AFTER).await;
                continue;
            }
            number += 1;
            let delivery = |kind, route, position| Delivery {
                event: format!("evt_due_{number}_{position}"),
                kind,
                route,
                object: format!("due_{number}"),
                position,
                value: number,
                generation: 0,
            };
            if number % 3 == 0 {
                // If the broker lost it, the reminder could rightly go before it came again.
                let _timeline = cluster.timeline.read().await;
                self.post(cluster, delivery(Kind::Void, Route::Keyed, 1), &mut connection).await?;
            }
            for _ in 0..=number % 2 {
                self.post(cluster, delivery(Kind::Failure, Route::None, 0), &mut connection).await?;
            }
        }
        Ok(())
    }

    async fn post_traffic(&self, cluster: &Cluster, orders: mpsc::UnboundedSender<Delivery>) -> anyhow::Result<()> {
        let mut connection = None;
        while let Ok(permit) = self.allowed.acquire().await {
            permit.forget();
            let delivery = loop {
                match self.traffic.lock().unwrap().next(cluster.rules().generation) {
                    order if order.kind == Kind::Order => orders.send(order)?,
                    delivery => break delivery,
                }
            };
            self.post(cluster, delivery, &mut connection).await?;
        }
        Ok(())
    }

    async fn post(
        &self,
        cluster: &Cluster,
        delivery: Delivery,
        connection: &mut Option<Connection>,
    ) -> anyhow::Result<()> {
        for attempt in 1.. {
            let post = async {
                let mut open = match connection.take() {
                    Some(open) => open,
                    None => Connection::open(cluster.ingress_ports[rand::random_range(0..2)]).await?,
                };
                let body = delivery.body(self.start, attempt).to_string();
                anyhow::Ok((open.deliver_to(delivery.source(), body.as_bytes()).await?, open))
            };
            match timeout(TIMEOUT, post).await {
                Ok(Ok((200, open))) => {
                    // Now and then it moves on, or a replica that had failed would get no more traffic.
                    *connection = rand::random_bool(0.98).then_some(open);
                    break;
                }
                Ok(Ok((status, _))) => ensure!(status == 503, "a signed delivery was answered with {status}"),
                _ => {}
            }
            self.refused.fetch_add(1, Relaxed);
            sleep(RETRY_AFTER).await;
        }
        self.log.lock().unwrap().push(delivery);
        self.accepted.fetch_add(1, Relaxed);
        Ok(())
    }

    async fn publish(&self, cluster: &Cluster, order: Delivery) {
        // A failover would lose the application's own transaction, which is not for hooklatch to bring back.
        let _timeline = cluster.timeline.read().await;
        let publish = || {
            let publish = sqlx::query("select hooklatch_outbox_shop.publish('order.paid', $1, $2)");
            publish.bind(order.body(self.start, 0)).bind(&order.event).execute(&cluster.database)
        };
        while publish().await.is_err() {
            sleep(RETRY_AFTER).await;
        }
        self.log.lock().unwrap().push(order);
    }
}
