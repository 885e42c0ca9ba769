use std::{
    env,
    fs::{self, File},
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};

/// The folder that `scripts/tools.sh` fills.
#[derive(Clone)]
pub struct Tools(pub PathBuf);

impl Tools {
    /// `HOOKLATCH_TOOLS`, or else a folder in the user's cache.
    pub fn from_env() -> anyhow::Result<Self> {
        let cache =
            || env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
        let folder =
            env::var_os("HOOKLATCH_TOOLS").map(PathBuf::from).or_else(|| Some(cache()?.join("hooklatch/tools")));
        Ok(Self(std::path::absolute(
            folder.context("set HOOKLATCH_TOOLS to a folder for PostgreSQL, NATS and Mailpit")?,
        )?))
    }

    /// The path of one of `tool`'s programs. The tool is fetched if it is not there yet.
    pub fn program(&self, tool: &str, program: &str) -> anyhow::Result<PathBuf> {
        let path = self.0.join("bin").join(program);
        if !path.exists() {
            fs::create_dir_all(&self.0).with_context(|| format!("cannot make {}", self.0.display()))?;
            let lock = File::create(self.0.join("lock"))?;
            lock.lock()?;
            let mut script = Command::new("bash");
            script.args(["-c", include_str!("../../../scripts/tools.sh"), "tools.sh"]).arg(&self.0).arg(tool);
            ensure!(
                script.stdin(Stdio::null()).status().context("cannot run bash")?.success(),
                "{program} could not be had"
            );
        }
        // PostgreSQL finds its files from its real place.
        Ok(path.canonicalize()?)
    }
}
