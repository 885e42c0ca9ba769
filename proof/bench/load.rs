//! Sends deliveries over a number of connections, as fast as they are answered or at a fixed rate.

use std::{cell::RefCell, collections::HashMap, ops::Range, time::Duration};

use anyhow::ensure;
use futures_util::{TryStreamExt, stream::FuturesUnordered};
use hooklatch_proof::{Connection, now};

use crate::events;

/// Times are Unix seconds, to be compared with PostgreSQL's.
#[derive(Default)]
pub struct Sent {
    pub deliveries: u64,
    pub started: f64,
    pub ended: f64,
    /// Only at a fixed rate: how long each answer took, and when each event was first sent.
    pub acknowledgements: Vec<f64>,
    pub first_sent: HashMap<u64, f64>,
}

pub async fn send(port: u16, events: Range<u64>, connections: usize, rate: Option<f64>) -> anyhow::Result<Sent> {
    let mut open = Vec::new();
    for _ in 0..connections {
        open.push(Connection::open(port).await?);
    }
    let started = now();
    let (queue, sent) = (RefCell::new(events::deliveries(events).enumerate()), RefCell::new(Sent::default()));
    let next = || queue.borrow_mut().next();
    let work = async |mut connection: Connection| {
        let mut body = Vec::new();
        while let Some((index, event)) = next() {
            events::write(event, &mut body);
            let began = match rate {
                Some(rate) => Some(turn(started + index as f64 / rate).await),
                None => None,
            };
            let status = connection.deliver(&body).await?;
            ensure!(status == 200, "a delivery was answered with {status}");
            let mut sent = sent.borrow_mut();
            sent.deliveries += 1;
            if let Some(began) = began {
                sent.acknowledgements.push(now() - began);
                sent.first_sent.entry(event).and_modify(|first| *first = first.min(began)).or_insert(began);
            }
        }
        Ok(())
    };
    FuturesUnordered::from_iter(open.into_iter().map(work)).try_collect::<()>().await?;
    Ok(Sent { started, ended: now(), ..sent.into_inner() })
}

/// Waits until `due`, and gives the time to count from. If every connection was busy then, the wait counts too.
async fn turn(due: f64) -> f64 {
    let Ok(wait) = Duration::try_from_secs_f64(due - now()) else { return due };
    tokio::time::sleep(wait).await;
    now()
}
