//! The connections. `axum::serve` bounds neither their number, their headers nor their silence.

use std::{
    collections::VecDeque,
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use telemetry::Shutdown;
use tokio::{
    net::{TcpListener, TcpStream},
    task::AbortHandle,
};
use tokio_util::task::TaskTracker;

use crate::{Settings, route::Ingress};

/// The most that a request's line and headers may take.
const MAX_HEAD: usize = 32 << 10;

/// Longer than a load balancer's usual 60 seconds: if ingress closed first, a request could be lost in the race.
const KEEP_ALIVE: Duration = Duration::from_secs(75);

#[derive(Default)]
struct Seen {
    request: AtomicBool,
    signed_request: AtomicBool,
}

pub(crate) async fn serve(listener: TcpListener, ingress: Arc<Ingress>, settings: Settings, shutdown: Shutdown) {
    let tasks = TaskTracker::new();
    let mut open = VecDeque::<(AbortHandle, Arc<Seen>)>::new();
    while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
        // Failing to accept nearly always means that the process is out of file descriptors.
        if open.len() >= settings.max_connections || accepted.is_err() {
            make_room(&mut open, if accepted.is_ok() { settings.max_connections } else { 0 });
        }
        let Ok((socket, _)) = accepted else {
            tokio::time::sleep(Duration::from_millis(5)).await;
            continue;
        };
        let seen = Arc::new(Seen::default());
        let task = tasks.spawn(connection(
            socket,
            ingress.clone(),
            seen.clone(),
            settings.read_timeout,
            shutdown.child_token(),
        ));
        open.push_back((task.abort_handle(), seen));
    }
    drop(listener);
    tasks.close();
    tasks.wait().await;
}

/// Closes the oldest connection that never brought a signed request, so that strangers cannot lock a provider out.
fn make_room(open: &mut VecDeque<(AbortHandle, Arc<Seen>)>, limit: usize) {
    open.retain(|(task, _)| !task.is_finished());
    if open.len() >= limit {
        let stranger = open.iter().position(|(_, seen)| !seen.signed_request.load(Relaxed));
        if let Some((task, _)) = open.remove(stranger.unwrap_or(0)) {
            task.abort();
        }
    }
}

async fn connection(
    socket: TcpStream,
    ingress: Arc<Ingress>,
    seen: Arc<Seen>,
    read_timeout: Duration,
    shutdown: Shutdown,
) {
    let _ = socket.set_nodelay(true);
    let service = service_fn(|request| async {
        seen.request.store(true, Relaxed);
        let response = ingress.receive(request).await;
        seen.signed_request.fetch_or(response.status().is_success(), Relaxed);
        Ok::<_, Infallible>(response)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(KEEP_ALIVE).max_buf_size(MAX_HEAD).max_header_size(MAX_HEAD);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));

    let silent = async {
        tokio::time::sleep(read_timeout).await;
        if seen.request.load(Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        _ = &mut connection => {}
        () = silent => {}
        () = shutdown.cancelled() => {
            connection.as_mut().graceful_shutdown();
            let _ = tokio::time::timeout(read_timeout, connection).await;
        }
    }
}
