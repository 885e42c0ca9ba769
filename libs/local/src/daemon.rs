use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
pub use nix::sys::signal::Signal;
use nix::{sys::signal, unistd::Pid};

/// A child process that writes to a log, and does not outlive this process.
pub struct Daemon {
    command: Command,
    log: PathBuf,
    stop_with: Signal,
    running: Option<Running>,
}

struct Running {
    child: Child,
    /// A shell that waits on a pipe from this process. Even after `kill -9` the pipe closes, and it stops the child.
    watchdog: Child,
    log_start: u64,
}

impl Daemon {
    pub fn new(mut command: Command, log: &Path, stop_with: Signal) -> Self {
        // In a group of its own, so that Ctrl-C reaches only this process, which drains before its servers stop.
        command.process_group(0).stdin(Stdio::null());
        Self { command, log: log.to_owned(), stop_with, running: None }
    }

    pub fn start(&mut self) -> anyhow::Result<()> {
        self.stop();
        let log = File::options().create(true).append(true).open(&self.log)?;
        let log_start = log.metadata()?.len();
        let child = self.command.stdout(log.try_clone()?).stderr(log).spawn();
        let child = child.with_context(|| format!("cannot run {}", self.command.get_program().display()))?;

        let script = format!("read _; kill -{} {1}; kill -CONT {1}", &self.stop_with.as_str()[3..], child.id());
        let mut watchdog = Command::new("sh");
        watchdog
            .args(["-c", &script])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        self.running = Some(Running { child, watchdog: watchdog.spawn()?, log_start });
        Ok(())
    }

    /// Starts it, and waits until it has logged `text`.
    pub async fn start_until(&mut self, text: &str) -> anyhow::Result<()> {
        self.start()?;
        self.wait_for(text).await
    }

    /// Waits until it has logged `text` since it was last started.
    pub async fn wait_for(&mut self, text: &str) -> anyhow::Result<()> {
        let deadline = Instant::now() + Duration::from_secs(180);
        loop {
            let has_ended = self.exit_status().is_some();
            let recent = self.log_from(self.running.as_ref().map_or(0, |running| running.log_start));
            if recent.contains(text) {
                return Ok(());
            }
            if has_ended || Instant::now() > deadline {
                let tail = &recent[recent.floor_char_boundary(recent.len().saturating_sub(2000))..];
                bail!("a server did not start. {} ends:\n{tail}", self.log.display());
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    pub fn log(&self) -> String {
        self.log_from(0)
    }

    fn log_from(&self, start: u64) -> String {
        let mut bytes = Vec::new();
        let _ = File::open(&self.log)
            .and_then(|mut log| log.seek(SeekFrom::Start(start)).and_then(|_| log.read_to_end(&mut bytes)));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn id(&self) -> Option<u32> {
        self.running.as_ref().map(|running| running.child.id())
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let running = self.running.as_mut()?;
        let status = running.child.try_wait().ok()??;
        // The child's ID is free for another process now, which the watchdog must never signal.
        let _ = running.watchdog.kill();
        Some(status)
    }

    pub fn signal(&mut self, signal: Signal) {
        if let (None, Some(id)) = (self.exit_status(), self.id()) {
            let _ = signal::kill(Pid::from_raw(id as i32), signal);
        }
    }

    /// Signals it and waits for its end.
    pub fn end(&mut self, signal: Signal) -> Option<ExitStatus> {
        self.signal(signal);
        self.signal(Signal::SIGCONT);
        let Running { mut child, mut watchdog, .. } = self.running.take()?;
        let _ = watchdog.kill();
        let _ = watchdog.wait();
        child.wait().ok()
    }

    pub fn stop(&mut self) {
        self.end(self.stop_with);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.stop();
    }
}
