use std::{fs, path::Path, process::Command};

use anyhow::ensure;

use crate::{Daemon, Signal, Tools, free_port};

/// A real Apache Kafka in KRaft mode, each node both broker and controller.
pub struct Kafka {
    pub nodes: Vec<Daemon>,
    pub url: String,
}

impl Kafka {
    /// `extra` is added to each node's properties, in which `{listeners}` stands for the usual listeners.
    /// `format` holds further arguments for the storage tool.
    pub async fn start(
        tools: &Tools,
        folder: &Path,
        size: usize,
        extra: &str,
        format: &[&str],
    ) -> anyhow::Result<Self> {
        let java = tools.program("kafka", "kafka-java")?;
        let ports = Vec::from_iter((0..size).map(|_| (free_port(), free_port())));
        let voters =
            Vec::from_iter((1..).zip(&ports).map(|(id, (_, controller))| format!("{id}@127.0.0.1:{controller}")))
                .join(",");

        let mut nodes = Vec::new();
        for (id, (port, controller)) in (1..).zip(&ports) {
            let folder = folder.join(id.to_string());
            fs::create_dir_all(&folder)?;
            // With the offsets topic left at three replicas, groups would never form on a smaller cluster.
            let properties = format!(
                "process.roles=broker,controller\nnode.id={id}\ncontroller.quorum.voters={voters}\n\
                 controller.listener.names=CONTROLLER\ninter.broker.listener.name=PLAINTEXT\nlog.dirs=data\n\
                 listeners={{listeners}}\nlistener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT\n\
                 offsets.topic.replication.factor={size}\noffsets.topic.num.partitions=1\nauto.create.topics.enable=false\n\
                 group.initial.rebalance.delay.ms=0\ngroup.min.session.timeout.ms=1000\nlog.cleaner.dedupe.buffer.size=8388608\n\
                 broker.heartbeat.interval.ms=500\nbroker.session.timeout.ms=4000\n{extra}\n"
            );
            let listeners = format!("PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}");
            fs::write(folder.join("server.properties"), properties.replace("{listeners}", &listeners))?;

            let command = |arguments: &[&str]| {
                let mut command = Command::new(&java);
                command.args(arguments).current_dir(&folder);
                command
            };
            if !folder.join("data/meta.properties").exists() {
                let mut tool = command(&[
                    "kafka.tools.StorageTool",
                    "format",
                    "--cluster-id=aG9va2xhdGNoLWxvY2FsIQ",
                    "--config",
                    "server.properties",
                ]);
                tool.args(format);
                let output = tokio::process::Command::from(tool).output().await?;
                ensure!(
                    output.status.success(),
                    "Kafka's storage tool failed: {}",
                    String::from_utf8_lossy(&output.stderr)
                );
            }
            // Its orderly stop waits for a quorum, which the last nodes of a cluster no longer have.
            let stop_with = if size == 1 { Signal::SIGTERM } else { Signal::SIGKILL };
            nodes.push(Daemon::new(command(&["kafka.Kafka", "server.properties"]), &folder.join("log"), stop_with));
        }

        nodes.iter_mut().try_for_each(Daemon::start)?;
        for node in &mut nodes {
            node.wait_for(Self::READY).await?;
        }
        let servers = Vec::from_iter(ports.iter().map(|(port, _)| format!("127.0.0.1:{port}")));
        Ok(Self { nodes, url: format!("kafka://{}", servers.join(",")) })
    }

    /// What a node logs once it serves.
    pub const READY: &str = "Kafka Server started";
}
