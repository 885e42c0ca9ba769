use std::{fs, path::Path, process::Command, time::Duration};

use serde::Deserialize;
use tokio::net::TcpStream;

use crate::{Daemon, Signal, Tools, free_port, http_client};

/// A real SMTP server that keeps what it is sent, with a web interface.
pub struct Mailpit {
    pub daemon: Daemon,
    pub smtp_port: u16,
    pub web_url: String,
    web_port: u16,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Mail {
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(rename = "MessageID")]
    pub message_id: String,
    pub to: Vec<Recipient>,
    pub subject: String,
    pub snippet: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Recipient {
    pub address: String,
}

impl Mailpit {
    pub async fn start(tools: &Tools, folder: &Path, web_port: u16, extra: &[&str]) -> anyhow::Result<Self> {
        let program = tools.program("mailpit", "mailpit")?;
        fs::create_dir_all(folder)?;
        let smtp_port = free_port();
        let mut command = Command::new(program);
        command.args(["--listen", &format!("127.0.0.1:{web_port}"), "--smtp", &format!("127.0.0.1:{smtp_port}")]);
        command.args(["--database", "mail.db", "--max", "0", "--disable-version-check", "--smtp-disable-rdns"]);
        command.args(extra).current_dir(folder);

        let daemon = Daemon::new(command, &folder.join("log"), Signal::SIGTERM);
        let mut server = Self { daemon, smtp_port, web_url: format!("http://127.0.0.1:{web_port}"), web_port };
        server.restart().await?;
        Ok(server)
    }

    pub async fn restart(&mut self) -> anyhow::Result<()> {
        self.daemon.start_until("accessible via").await?;
        // It logs that before it listens.
        for port in [self.smtp_port, self.web_port] {
            while TcpStream::connect(("127.0.0.1", port)).await.is_err() {
                anyhow::ensure!(self.daemon.exit_status().is_none(), "Mailpit did not start:\n{}", self.daemon.log());
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        Ok(())
    }

    /// Every message, newest first.
    pub async fn messages(&self) -> anyhow::Result<Vec<Mail>> {
        #[derive(Deserialize)]
        struct Page {
            messages: Vec<Mail>,
        }
        let response = http_client().get(format!("{}/api/v1/messages?limit=1000000", self.web_url)).send().await?;
        Ok(response.error_for_status()?.json::<Page>().await?.messages)
    }
}
