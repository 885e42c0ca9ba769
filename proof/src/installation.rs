use std::{path::PathBuf, process::Command};

use anyhow::ensure;
use local::{Daemon, Signal};

/// The `hooklatch` binary, with a folder for its configuration and logs.
#[derive(Clone)]
pub struct Installation {
    pub program: PathBuf,
    pub folder: PathBuf,
    pub env: Vec<(&'static str, String)>,
}

impl Installation {
    /// `line` is a command line without quotes.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(line.split(' ')).current_dir(&self.folder).env_clear();
        command.env("STRIPE_SECRET", crate::SECRET).envs(self.env.iter().cloned());
        command
    }

    /// Runs a command to its end, and gives what it printed.
    pub async fn run(&self, line: &str) -> anyhow::Result<String> {
        let output = tokio::process::Command::from(self.command(line)).kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "`hooklatch {line}` failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// `hooklatch serve WHAT`, not yet started. It logs to `name.log`.
    pub fn service(&self, what: &str, name: &str) -> Daemon {
        let log = self.folder.join(format!("{name}.log"));
        Daemon::new(self.command(&format!("serve {what}")), &log, Signal::SIGKILL)
    }
}
