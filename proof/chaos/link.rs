//! The network between hooklatch and one server, and the ways in which it fails.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{Mutex, watch},
    time::sleep,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// The connections are closed.
    Cut,
    /// Nothing moves for a while, and then all of it does.
    Stall,
    /// Requests arrive, but no reply does. Then the connections are closed.
    LoseReplies,
}

#[derive(Clone, Copy, Default)]
struct State {
    holds_requests: bool,
    holds_replies: bool,
    cuts: u32,
}

pub struct Link {
    pub port: u16,
    state: Arc<watch::Sender<State>>,
    /// How often a connection has been cut, or bytes have been held.
    hits: Arc<AtomicU64>,
    one_at_a_time: Mutex<()>,
}

impl Link {
    /// Each reply takes `latency`, so that a fault finds calls at every step.
    pub async fn start(port: u16, server_port: u16, latency: Duration) -> anyhow::Result<Self> {
        let (listener, state) = (TcpListener::bind(("127.0.0.1", port)).await?, Arc::new(watch::Sender::default()));
        let (port, hits) = (listener.local_addr()?.port(), Arc::<AtomicU64>::default());
        let shared = (state.clone(), hits.clone());
        tokio::spawn(async move {
            loop {
                if let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(relay(client, server_port, latency, shared.0.subscribe(), shared.1.clone()));
                }
            }
        });
        Ok(Self { port, state, hits, one_at_a_time: Mutex::default() })
    }

    /// Gives whether the trouble has hit any connection.
    pub async fn suffer(&self, trouble: Trouble, time: Duration) -> bool {
        let (_turn, before) = (self.one_at_a_time.lock().await, self.hits.load(Relaxed));
        if trouble == Trouble::Cut {
            // A mail's connection is open only for a moment.
            let started = Instant::now();
            while self.state.receiver_count() == 0 && started.elapsed() < time {
                sleep(Duration::from_millis(10)).await;
            }
        } else {
            self.state
                .send_modify(|state| (state.holds_requests, state.holds_replies) = (trouble == Trouble::Stall, true));
            sleep(time).await;
        }
        let more = u32::from(trouble != Trouble::Stall);
        self.state.send_modify(|state| *state = State { cuts: state.cuts + more, ..State::default() });
        if trouble == Trouble::Cut {
            sleep(Duration::from_millis(100)).await;
        }
        self.hits.load(Relaxed) > before
    }
}

async fn relay(
    client: TcpStream,
    server_port: u16,
    latency: Duration,
    mut state: watch::Receiver<State>,
    hits: Arc<AtomicU64>,
) {
    let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
    let cuts = state.borrow().cuts;
    let requests = copy(from_client, to_server, Duration::ZERO, (state.clone(), &hits), |now| {
        now.cuts == cuts && !now.holds_requests
    });
    let replies =
        copy(from_server, to_client, latency, (state.clone(), &hits), |now| now.cuts == cuts && !now.holds_replies);
    tokio::select! {
        _ = state.wait_for(|now| now.cuts != cuts) => drop(hits.fetch_add(1, Relaxed)),
        _ = requests => {}
        _ = replies => {}
    }
}

async fn copy(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    latency: Duration,
    (mut state, hits): (watch::Receiver<State>, &AtomicU64),
    is_open: impl Fn(&State) -> bool,
) -> Option<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = from.read(&mut buffer).await.ok().filter(|length| *length > 0)?;
        if !latency.is_zero() {
            sleep(latency).await;
        }
        hits.fetch_add(u64::from(!is_open(&state.borrow())), Relaxed);
        state.wait_for(&is_open).await.map(drop).ok()?;
        to.write_all(&buffer[..length]).await.ok()?;
    }
}
