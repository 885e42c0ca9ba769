use std::{fs, path::Path, process::Command};

use crate::{Daemon, Signal, Tools, free_port};

/// Jaeger 2, keeping traces in memory.
pub struct Jaeger {
    pub daemon: Daemon,
    pub otlp_url: String,
    pub web_url: String,
}

impl Jaeger {
    pub async fn start(tools: &Tools, folder: &Path) -> anyhow::Result<Self> {
        let program = tools.program("jaeger", "jaeger")?;
        fs::create_dir_all(folder)?;
        let [otlp, web, grpc] = [(); 3].map(|()| format!("127.0.0.1:{}", free_port()));
        // Without a configuration it opens a dozen ports, some on every interface.
        let settings = format!(
            "service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines: {{traces: {{receivers: [otlp], exporters: [jaeger_storage_exporter]}}}}
  telemetry: {{metrics: {{level: none}}}}
receivers: {{otlp: {{protocols: {{http: {{endpoint: '{otlp}'}}}}}}}}
exporters: {{jaeger_storage_exporter: {{trace_storage: memory}}}}
extensions:
  jaeger_storage: {{backends: {{memory: {{memory: {{max_traces: 10000}}}}}}}}
  jaeger_query: {{storage: {{traces: memory}}, enable_tracing: false, http: {{endpoint: '{web}'}}, grpc: {{endpoint: '{grpc}'}}}}
"
        );
        fs::write(folder.join("jaeger.yaml"), settings)?;
        let mut command = Command::new(program);
        command.args(["--config", "jaeger.yaml"]).current_dir(folder);
        let mut daemon = Daemon::new(command, &folder.join("log"), Signal::SIGKILL);
        daemon.start_until("Everything is ready").await?;
        Ok(Self { daemon, otlp_url: format!("http://{otlp}"), web_url: format!("http://{web}") })
    }
}
