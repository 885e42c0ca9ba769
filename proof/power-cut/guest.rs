//! The machine whose power is cut: QEMU, with the kernel and the disk that `scripts/guest.sh` makes.

use std::{path::Path, process::Command};

use anyhow::{Context, ensure};
use local::{Daemon, Nats, Signal, Tools, free_port};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Syncs {
    /// PostgreSQL has `fsync = on`, and NATS has `sync_interval: always`
    On,
    /// NATS syncs every two minutes, which is its default
    NatsOff,
    /// PostgreSQL also has `fsync = off`
    Off,
}

impl Syncs {
    /// What `scripts/guest-init.sh` reads from the kernel's command line.
    fn switches(self) -> &'static str {
        match self {
            Self::On => "postgres_syncs=on nats_syncs=on",
            Self::NatsOff => "postgres_syncs=on nats_syncs=off",
            Self::Off => "postgres_syncs=off nats_syncs=off",
        }
    }
}

pub struct Guest {
    qemu: Daemon,
    pub database_url: String,
    pub stream_url: String,
}

impl Guest {
    /// A guest with its own copy of the disk in `folder`, not yet booted. Its console goes to `guest.log` there.
    pub fn new(tools: &Tools, folder: &Path, syncs: Syncs) -> anyhow::Result<Self> {
        let image = tools.0.join("guest");
        ensure!(image.join("recipe").exists(), "there is no guest. Run: scripts/guest.sh {}", tools.0.display());
        let copied = Command::new("cp").arg("--sparse=always").arg(image.join("disk")).arg(folder).status()?;
        ensure!(copied.success(), "the guest's disk could not be copied");

        let (postgres, nats) = (free_port(), free_port());
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(["-accel", "tcg", "-cpu", "max", "-smp", "1", "-m", "1024", "-no-reboot"]);
        qemu.args(["-nodefaults", "-display", "none", "-serial", "stdio"]).current_dir(folder);
        qemu.arg("-kernel").arg(image.join("vmlinuz")).arg("-append");
        qemu.arg(format!("root=/dev/nvme0n1 rw rootwait init=/init console=ttyS0 quiet panic=-1 {}", syncs.switches()));
        // The host keeps its power, so a write is safe once it has left the guest, and the host need not sync it.
        qemu.args(["-drive", "file=disk,format=raw,if=none,id=disk,cache=unsafe"]);
        qemu.args(["-device", "nvme,drive=disk,serial=disk"]);
        // `restrict` leaves the guest no way out. The only ways in are these two ports on loopback.
        let forwards = format!("hostfwd=tcp:127.0.0.1:{postgres}-:5432,hostfwd=tcp:127.0.0.1:{nats}-:4222");
        qemu.args(["-netdev", &format!("user,id=net,restrict=on,ipv6=off,{forwards}")]);
        qemu.args(["-device", "virtio-net-pci,netdev=net,romfile="]);
        Ok(Self {
            qemu: Daemon::new(qemu, &folder.join("guest.log"), Signal::SIGKILL),
            database_url: format!("postgres://hooklatch@127.0.0.1:{postgres}/postgres"),
            stream_url: format!("nats://127.0.0.1:{nats}"),
        })
    }

    /// Returns when both servers are ready.
    pub async fn boot(&mut self) -> anyhow::Result<()> {
        self.qemu.start_until("ready to accept connections").await?;
        self.qemu.wait_for(Nats::READY).await
    }

    /// Whatever was only in the guest's memory is gone when this returns.
    pub fn cut_power(&mut self) -> anyhow::Result<()> {
        ensure!(self.qemu.exit_status().is_none(), "the guest had stopped by itself");
        self.qemu.end(Signal::SIGKILL).map(drop).context("the guest was not running")
    }

    /// How many times PostgreSQL has logged that it is recovering from a crash.
    pub fn recoveries(&self) -> u64 {
        self.qemu.log().matches("not properly shut down; automatic recovery in progress").count() as u64
    }
}
