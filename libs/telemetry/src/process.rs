use std::{io, net::SocketAddr, time::Duration};

use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};

use crate::{Health, monitor};

/// Cancelled when the process is to stop: a service then takes no new work and finishes what it has.
pub type Shutdown = tokio_util::sync::CancellationToken;

/// Below Kubernetes' default grace period of 30 seconds.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);

/// The tasks of one process. They stop together.
pub struct Process {
    pub health: Health,
    pub shutdown: Shutdown,
    tasks: JoinSet<()>,
}

impl Process {
    pub fn new(shutdown: Shutdown) -> Self {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        return_large_blocks();
        Self { health: Health::default(), shutdown, tasks: JoinSet::new() }
    }

    /// Runs a task that ends when [`Process::shutdown`] is cancelled, and not before.
    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    pub fn monitor(&self, address: SocketAddr) -> io::Result<()> {
        monitor::spawn(listen("monitor", address)?, self.health.clone(), self.shutdown.clone())
    }

    /// Waits for the stop, then drains. A task that ends early stops the others, so the process is restarted whole.
    pub async fn run(mut self) -> io::Result<()> {
        let ended = self.shutdown.run_until_cancelled(self.tasks.join_next()).await;
        let failed = ended.is_some() && !self.shutdown.is_cancelled();
        self.shutdown.cancel();
        tracing::info!("draining");
        let drain = async { while self.tasks.join_next().await.is_some() {} };
        if tokio::time::timeout(DRAIN_LIMIT, drain).await.is_err() {
            tracing::warn!("stopping with work in flight; another process will take it up");
        }
        let _ = tokio::task::spawn_blocking(crate::trace::flush).await;
        if failed { Err(io::Error::other("a service ended unexpectedly")) } else { Ok(()) }
    }
}

/// glibc learns to keep freed blocks as large as the largest that it has seen. After large events, a process would then hold
/// several times what it uses. So large blocks are always mapped, and go back to the system when they are freed.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
fn return_large_blocks() {
    const LARGE: i32 = 1 << 20;
    // SAFETY: `mallopt` takes two numbers, and locks the allocator itself.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 * LARGE);
    }
}

/// A [`Shutdown`] that SIGTERM, Ctrl-C or a closed terminal cancels.
pub fn stop_signal() -> io::Result<Shutdown> {
    let shutdown = Shutdown::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
        let (mut signal, shutdown) = (signal(kind)?, shutdown.clone());
        tokio::spawn(async move {
            signal.recv().await;
            shutdown.cancel();
        });
    }
    Ok(shutdown)
}

/// Binds `address`, and logs the one that it got, which differs for port 0.
pub fn listen(service: &str, address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    let listener = socket.bind(address).and_then(|()| socket.listen(4096));
    let listener = listener
        .map_err(|error| io::Error::new(error.kind(), format!("{service} cannot listen on {address}: {error}")))?;
    tracing::info!(service, address = %listener.local_addr()?, "listening");
    Ok(listener)
}
