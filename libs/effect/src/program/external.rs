//! The program of an effect that is not built in.

use std::process::ExitCode;

use clap::Parser;
use config::Document;
use consumer::Shared;

use super::{CheckArguments, ConfigArgument, PlanArguments, ServeArguments};
use crate::{Definition, Setup};

/// An effect for hooklatch. It runs the table [effects.NAME] with kind = "external".
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    config: ConfigArgument,
    /// The effect's name in the configuration, if it is not this program's
    #[arg(long, global = true, env = "HOOKLATCH_EFFECT", value_name = "NAME")]
    effect: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Validate the effect's configuration, listing every fault
    Check(CheckArguments),
    /// Show, offline, the actions that a payload would cause
    Plan(PlanArguments),
    /// Create or upgrade the effect's ledger and consumer
    Migrate(super::MigrateArguments),
    /// Run the effect
    Serve(ServeArguments),
}

/// The whole `main` of an external effect: `effect::program::main("name", Definition::remote::<Mine>)`.
pub fn main(name: &str, define: fn(&Setup) -> Option<Definition>) -> ExitCode {
    let arguments = Arguments::parse();
    super::run(async {
        let name = arguments.effect.as_deref().unwrap_or(name);
        let document = Document::load(&arguments.config.config)?;
        let (shared, definition) = document.finish(read(&document, name, define))?;
        match arguments.command {
            Command::Check(check) => check.finish(&document, &format!("the effect {name}"))?,
            Command::Plan(plan) if plan.show(&shared.sources, &[&definition])? => {}
            Command::Plan(_) => return Ok(ExitCode::FAILURE),
            Command::Migrate(arguments) => {
                let parts = super::Installation { effects: vec![&definition], ..Default::default() };
                super::migrate(&shared, parts, arguments).await?.iter().for_each(|note| println!("{note}"))
            }
            Command::Serve(serve) => {
                super::require_secrets(&document, &[vec!["stream".into()], definition.tables()].concat())?;
                let (mut process, stream) = serve.begin(&shared, &format!("hooklatch-effect-{name}")).await?;
                definition.start(stream, &mut process)?;
                process.run().await?;
            }
        }
        Ok(ExitCode::SUCCESS)
    })
}

fn read(document: &Document, name: &str, define: fn(&Setup) -> Option<Definition>) -> Option<(Shared, Definition)> {
    let root = document.root();
    let shared = Shared::read(&root);
    // The rest of the file is for `hooklatch check`.
    root.skip();
    let mut effects = root.named_sections("effects");
    effects.iter().filter(|(other, _)| other.name != name).for_each(|(_, section)| section.skip());
    let Some((named, section)) = effects.extract_if(.., |(named, _)| named.name == name).next() else {
        let fix = format!("add [effects.{name}] with kind = \"external\", or name another with --effect");
        root.fault("effects", format_args!("there is no effect {name:?}"), fix);
        return None;
    };
    section.required_choice("kind", &[("external", ())]);
    let definition = define(&Setup::new(&named, &section, &shared))?;
    Some((shared, definition))
}
