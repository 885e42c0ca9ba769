use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::{Context, ensure};
use clap::builder::PossibleValuesParser;
use rand::distr::{Alphanumeric, SampleString};

use crate::starters;

#[derive(clap::Args)]
pub struct Arguments {
    /// The provider to write an example for
    #[arg(long, default_value = "stripe", ignore_case = true, value_parser = PossibleValuesParser::new(providers::names()))]
    provider: String,
}

impl Arguments {
    pub fn run(self, path: &Path) -> anyhow::Result<()> {
        ensure!(!path.exists(), "{} exists already; move it away, or name another file with --config", path.display());
        let starter = starters::of(&self.provider.to_lowercase());
        let folder = path.parent().unwrap_or(Path::new(""));
        let example = folder.join(starter.example_file);

        write_new(&folder.join("secrets/.gitignore"), "*\n", 0o644)?;
        for (name, prefix) in &starter.secrets {
            // 32 letters and digits are also valid base64, which Standard Webhooks needs.
            let secret = format!("{prefix}{}\n", Alphanumeric.sample_string(&mut rand::rng(), 32));
            write_new(&folder.join("secrets").join(name), &secret, 0o600)?;
        }
        write_new(&example, starter.example, 0o644)?;
        write_new(path, &starter.configuration, 0o644)?;

        let config = config_option(path);
        println!("Wrote {}, with random secrets in {}. Next:", path.display(), folder.join("secrets").display());
        println!("  hooklatch{config} dev");
        println!(
            "  hooklatch{config} send --source {} --fresh {}{}",
            starter.source,
            starter.send_options,
            example.display()
        );
        Ok(())
    }
}

/// What a command that is shown to the user needs in order to find this configuration.
pub fn config_option(path: &Path) -> String {
    if path == Path::new("hooklatch.toml") { String::new() } else { format!(" --config {}", path.display()) }
}

/// Leaves a file that exists alone: it may hold a real secret.
pub fn write_new(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        File::options().write(true).create_new(true).mode(mode).open(path)?.write_all(text.as_bytes())
    };
    match write() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.exists() => Ok(()),
        result => result.with_context(|| format!("cannot write {}", path.display())),
    }
}
