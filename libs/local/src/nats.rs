use std::{fs, path::Path, process::Command};

use crate::{Daemon, Signal, Tools, free_port};

pub struct Nats {
    pub daemon: Daemon,
    pub url: String,
    pub port: u16,
    pub monitor_url: String,
}

impl Nats {
    /// What it logs once it serves.
    pub const READY: &str = "Server is ready";

    /// `extra` is added to the server's configuration.
    pub async fn start(tools: &Tools, folder: &Path, extra: &str) -> anyhow::Result<Self> {
        let program = tools.program("nats", "nats-server")?;
        fs::create_dir_all(folder)?;
        let (port, monitor_port) = (free_port(), free_port());
        // By default NATS syncs every two minutes, and takes messages of 1 MiB.
        let settings = format!(
            "listen: 127.0.0.1:{port}\nhttp: 127.0.0.1:{monitor_port}\nmax_payload: 32MB\njetstream {{ store_dir: \"data\", sync_interval: always }}\n{extra}\n"
        );
        fs::write(folder.join("nats.conf"), settings)?;

        let mut command = Command::new(program);
        command.args(["--config", "nats.conf"]).current_dir(folder);
        let daemon = Daemon::new(command, &folder.join("log"), Signal::SIGINT);
        let (url, monitor_url) = (format!("nats://127.0.0.1:{port}"), format!("http://127.0.0.1:{monitor_port}"));
        let mut server = Self { daemon, url, port, monitor_url };
        server.restart().await?;
        Ok(server)
    }

    pub async fn restart(&mut self) -> anyhow::Result<()> {
        self.daemon.start_until(Self::READY).await
    }
}
