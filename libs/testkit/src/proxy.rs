use std::sync::Arc;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::watch,
    task::JoinSet,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToServer,
    ToClient,
}

/// Stands between a client and a server on loopback, and can hold back a chosen piece of their talk.
/// That stops a process at an exact step, with no hook in the process itself.
pub struct Proxy {
    pub port: u16,
    state: Arc<watch::Sender<State>>,
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct State {
    trap: Option<(Direction, Vec<u8>)>,
    is_holding: bool,
    cuts: u32,
}

impl Proxy {
    pub async fn start(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, state) = (listener.local_addr().unwrap().port(), Arc::new(watch::Sender::default()));
        let (mut tasks, shared) = (JoinSet::new(), state.clone());
        tasks.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, server_port, shared.clone()));
            }
        });
        Self { port, state, _tasks: tasks }
    }

    /// Holds back the next piece going that way which contains `pattern`, and all behind it on its connection.
    pub fn hold(&self, direction: Direction, pattern: &str) {
        self.state.send_modify(|state| state.trap = Some((direction, pattern.into())));
    }

    /// Waits until something is held.
    pub async fn holding(&self) {
        crate::eventually(true, async || self.state.borrow().is_holding).await;
    }

    /// Lets what is held go on.
    pub fn release(&self) {
        self.state.send_modify(|state| state.is_holding = false);
    }

    /// Closes every connection. What is held is lost.
    pub fn cut(&self) {
        self.state.send_modify(|state| (state.cuts, state.is_holding) = (state.cuts + 1, false));
    }
}

async fn relay(client: TcpStream, server_port: u16, state: Arc<watch::Sender<State>>) {
    let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
    let (mut changes, cuts) = (state.subscribe(), state.borrow().cuts);
    tokio::select! {
        // First, so that a cut wins over the release that comes with it.
        biased;
        _ = changes.wait_for(|state| state.cuts != cuts) => {}
        _ = copy(from_client, to_server, Direction::ToServer, &state, cuts) => {}
        _ = copy(from_server, to_client, Direction::ToClient, &state, cuts) => {}
    }
}

async fn copy(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    direction: Direction,
    state: &watch::Sender<State>,
    cuts: u32,
) -> Option<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = from.read(&mut buffer).await.ok().filter(|length| *length > 0)?;
        let piece = &buffer[..length];
        let is_caught = state.send_if_modified(|state| {
            let matches = |(way, pattern): &mut (Direction, Vec<u8>)| {
                *way == direction && piece.windows(pattern.len()).any(|part| part == pattern)
            };
            let is_caught = state.trap.take_if(matches).is_some();
            state.is_holding |= is_caught;
            is_caught
        });
        if is_caught && state.subscribe().wait_for(|state| !state.is_holding).await.ok()?.cuts != cuts {
            return None;
        }
        to.write_all(piece).await.ok()?;
    }
}
