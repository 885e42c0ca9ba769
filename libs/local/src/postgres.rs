use std::{
    collections::HashMap,
    fs,
    os::unix::fs::{DirBuilderExt, MetadataExt, chown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};
use nix::unistd::{User, geteuid};
use rand::distr::{Alphanumeric, SampleString};

use crate::{Daemon, Signal, Tools, free_port};

pub struct Postgres {
    pub daemon: Daemon,
    pub url: String,
    pub port: u16,
    folder: PathBuf,
    /// Where its client programs are.
    pub programs: PathBuf,
}

impl Postgres {
    /// Keeps everything under `folder`, and opens what is there.
    pub async fn start(tools: &Tools, folder: &Path) -> anyhow::Result<Self> {
        let (initdb, postgres) = (tools.program("postgres", "initdb")?, tools.program("postgres", "postgres")?);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let folder = folder.canonicalize()?;
        let (data, password) = (folder.join("data"), folder.join("password"));

        if !data.exists() {
            // Made aside, so that an interrupted start leaves nothing that looks like a database.
            let unfinished = folder.join("unfinished");
            let _ = fs::remove_dir_all(&unfinished);
            fs::write(&password, Alphanumeric.sample_string(&mut rand::rng(), 24))?;
            let mut initdb = unprivileged(&initdb, &folder)?;
            initdb.args([
                "--username=hooklatch",
                "--auth=scram-sha-256",
                "--encoding=UTF8",
                "--no-locale",
                "--no-sync",
            ]);
            let output = initdb
                .arg("--pwfile")
                .arg(&password)
                .arg("-D")
                .arg(&unfinished)
                .output()
                .context("cannot run initdb")?;
            ensure!(output.status.success(), "initdb failed: {}", String::from_utf8_lossy(&output.stderr));
            fs::rename(&unfinished, &data)?;
        }

        let port = free_port();
        let mut command = unprivileged(&postgres, &folder)?;
        command.arg("-D").arg(&data).args(["-h", "127.0.0.1", "-p", &port.to_string(), "-k", ""]);
        let url = format!("postgres://hooklatch:{}@127.0.0.1:{port}/postgres", fs::read_to_string(&password)?);
        // SIGINT is its fast shutdown; SIGTERM would wait for every client.
        let daemon = Daemon::new(command, &folder.join("log"), Signal::SIGINT);
        let mut server = Self { daemon, url, port, folder, programs: postgres.canonicalize()?.with_file_name("") };
        server.restart().await?;
        Ok(server)
    }

    pub async fn restart(&mut self) -> anyhow::Result<()> {
        self.daemon.start_until("ready to accept connections").await
    }

    /// A client program, such as `pg_dump`, that connects to this server.
    pub fn client(&self, name: &str) -> Command {
        let mut command = Command::new(self.programs.join(name));
        command.arg("--dbname").arg(&self.url);
        command
    }

    /// Makes a replica, which is not started and so lags from now on.
    pub fn make_replica(&self) -> anyhow::Result<()> {
        let mut copy = unprivileged(&self.programs.join("pg_basebackup"), &self.folder)?;
        copy.args([
            "--dbname",
            &self.url,
            "--pgdata=replica",
            "--checkpoint=fast",
            "--no-sync",
            "--write-recovery-conf",
        ]);
        let output = copy.output()?;
        ensure!(output.status.success(), "pg_basebackup failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    /// Loses the server, and starts the replica at its address. That only reads until it is promoted.
    pub async fn fail_over(&mut self) -> anyhow::Result<()> {
        self.daemon.end(Signal::SIGQUIT);
        fs::remove_dir_all(self.folder.join("data"))?;
        fs::rename(self.folder.join("replica"), self.folder.join("data"))?;
        self.daemon.start_until("ready to accept read").await
    }

    /// The committed transactions that `log_statement = all` has put in the log, each with the text of its round trips.
    pub fn logged_transactions(&self) -> Vec<Vec<String>> {
        let (mut open, mut committed) = (HashMap::<String, Vec<String>>::new(), Vec::new());
        for line in self.daemon.log().replace("\n\t", " ").lines() {
            let Some((process, text)) = line.split_once("] LOG:  ") else { continue };
            let statements = open.entry(process.rsplit('[').next().unwrap_or_default().to_owned()).or_default();
            match text.to_lowercase() {
                text if text.starts_with("statement: begin") => *statements = vec![text],
                text if text.ends_with(": commit") => committed.push([std::mem::take(statements), vec![text]].concat()),
                text => statements.push(text),
            }
        }
        committed
    }
}

/// PostgreSQL refuses to run as root, so for root it runs as `nobody`, who is given `folder`.
fn unprivileged(program: &Path, folder: &Path) -> anyhow::Result<Command> {
    let mut command = Command::new(program);
    if geteuid().is_root() {
        let nobody = User::from_name("nobody")?.context("there is no user `nobody` to run PostgreSQL as")?;
        for path in [folder, &folder.join("password")] {
            chown(path, Some(nobody.uid.as_raw()), Some(nobody.gid.as_raw()))?;
        }
        command = Command::new("setpriv");
        command.args([format!("--reuid={}", nobody.uid), format!("--regid={}", nobody.gid), "--clear-groups".into()]);
        // Under a closed folder such as /root, it needs a capability to reach its own files.
        let is_closed = |path: &Path| path.metadata().is_ok_and(|metadata| metadata.mode() & 0o001 == 0);
        if folder.ancestors().skip(1).chain(program.ancestors()).any(is_closed) {
            command.args(["--inh-caps=+dac_override", "--ambient-caps=+dac_override", "--securebits=+no_setuid_fixup"]);
        }
        command.arg(program);
    }
    command.current_dir(folder).env("LC_ALL", "C");
    Ok(command)
}
