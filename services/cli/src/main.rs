//! The `hooklatch` binary, which puts the services together.

mod dev;
mod init;
mod new_effect;
mod operate;
mod send;
mod serve;
mod settings;
mod starters;
mod verify;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use config::Document;
use effect::program::{self, CheckArguments, ConfigArgument, MigrateArguments, PlanArguments};

use crate::settings::Settings;

/// Receives webhooks and makes each business effect happen once.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(flatten)]
    config: ConfigArgument,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Write a starter configuration
    Init(init::Arguments),
    /// Validate the configuration, listing every fault
    Check(CheckArguments),
    /// Run everything in one process, with private servers for whatever has no URL
    Dev(dev::Arguments),
    /// Create or upgrade the stream, its consumers and the ledgers
    Migrate(MigrateArguments),
    /// Run a service
    Serve(serve::Arguments),
    /// Sign a payload as its provider would, and post it
    Send(send::Arguments),
    /// Check a captured request offline, and explain the verdict
    Verify(verify::Arguments),
    /// Show, offline, the actions that a payload would cause
    Plan(PlanArguments),
    #[command(flatten)]
    Operate(operate::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Create a crate for an effect of your own
    NewEffect(new_effect::Arguments),
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    program::run(async {
        run(arguments).await.map(|succeeded| if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    })
}

/// Gives false if the command ran and its answer is no.
async fn run(Arguments { config: ConfigArgument { config: path }, command }: Arguments) -> anyhow::Result<bool> {
    let load = || {
        let document = Document::load(&path)?;
        anyhow::Ok((Settings::read(&document)?, document))
    };
    match command {
        Command::Init(init) => init.run(&path)?,
        Command::NewEffect(new_effect) => new_effect.run()?,
        Command::Operate(command) => return command.run(&path).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "hooklatch", &mut script);
            operate::output::raw(&String::from_utf8_lossy(&script));
        }
        Command::Check(check) => {
            let (settings, document) = load()?;
            check.finish(&document, &settings.summary())?;
        }
        Command::Dev(dev) => return dev.run(&path).await,
        Command::Migrate(arguments) => {
            let (settings, document) = load()?;
            program::require_secrets(&document, &settings.migrate_tables())?;
            settings.migrate(arguments).await?.iter().for_each(|note| println!("{note}"));
        }
        Command::Serve(serve) => {
            let (settings, document) = load()?;
            serve.run(settings, document).await?;
        }
        Command::Send(send) => return send.run(&load()?.0).await,
        Command::Verify(verify) => return verify.run(&path),
        Command::Plan(plan) => {
            let (settings, _) = load()?;
            for name in settings.external_effects() {
                eprintln!("note: the effect {name} is external and left out; its own binary has `plan`");
            }
            return plan.show(&settings.shared.sources, &Vec::from_iter(&settings.effects));
        }
    }
    Ok(true)
}
