//! `hooklatch new-effect`: a crate made from `examples/custom-effect`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};

use crate::init::write_new;

#[derive(clap::Args)]
pub struct Arguments {
    /// The effect's name, which is also the crate's and its folder's
    name: String,
    /// A checkout or git URL of hooklatch to take the SDK from [default: the source that this program was built from]
    #[arg(long, value_name = "PATH|URL")]
    sdk: Option<String>,
}

impl Arguments {
    pub fn run(self) -> anyhow::Result<()> {
        let name = &self.name;
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-' || byte == b'_');
        ensure!(
            is_plain && name.len() <= 40 && name.starts_with(char::is_alphabetic),
            "use up to 40 of a-z, 0-9, - and _, a letter first"
        );
        let folder = Path::new(name);
        ensure!(!folder.exists(), "{name} exists already");

        let sdk = self.sdk.unwrap_or_else(|| concat!(env!("CARGO_MANIFEST_DIR"), "/../..").to_owned());
        let checkout = (!sdk.contains("://")).then(|| find_checkout(&sdk)).transpose()?;
        let source = |lib| {
            checkout
                .as_ref()
                .map_or_else(|| format!("git = {sdk:?}"), |root| format!("path = {:?}", root.join("libs").join(lib)))
        };
        let mut manifest = include_str!("../starters/effect/Cargo.toml.in")
            .replace("EFFECT_SOURCE", &source("effect"))
            .replace("TESTKIT_SOURCE", &source("testkit"));

        // Under hooklatch's `services` the crate joins that workspace. Anywhere else it is a workspace of its own.
        let here = std::env::current_dir()?;
        if !checkout.as_ref().is_some_and(|root| here == root.join("services") || here == root.join("libs")) {
            let workspace = include_str!("../../../Cargo.toml");
            manifest +=
                &format!("\n[workspace]\n\n{}", &workspace[workspace.find("[profile").unwrap_or(workspace.len())..]);
            // The versions that the SDK was tested with.
            write_new(&folder.join("Cargo.lock"), include_str!("../../../Cargo.lock"), 0o644)?;
        }
        let (context, copy) = match &checkout {
            Some(root) => {
                (format!("--build-context sdk={} ", root.display()), format!("COPY --from=sdk . {}\n", root.display()))
            }
            None => Default::default(),
        };
        let dockerfile = (include_str!("../starters/effect/Dockerfile").replace("COPY_SDK\n", &copy))
            .replace("BUILD_COMMAND", &format!("docker build {context}--tag custom-effect:0.1.0 ."));
        let main =
            include_str!("../../../examples/custom-effect/main.rs").replace("include_str!(\"", "include_str!(\"../");
        for (file, text) in [
            ("Cargo.toml", &*manifest),
            ("src/main.rs", &main),
            ("hooklatch.toml", include_str!("../../../examples/custom-effect/hooklatch.toml")),
            ("event.json", include_str!("../../../examples/custom-effect/event.json")),
            ("Dockerfile", &dockerfile),
            ("values.yaml", include_str!("../starters/effect/values.yaml")),
            ("rustfmt.toml", include_str!("../../../rustfmt.toml")),
            (".gitignore", "/target/\n"),
        ] {
            write_new(&folder.join(file), &text.replace("custom-effect", name), 0o644)?;
        }
        println!(
            "Wrote the crate {name}. Next:\n  cd {name}\n  cargo test\n  cargo run -- plan --source billing event.json"
        );
        Ok(())
    }
}

fn find_checkout(path: &str) -> anyhow::Result<PathBuf> {
    let root = fs::canonicalize(path).ok().filter(|root| root.join("libs/effect").is_dir());
    root.context("the SDK's source is not here; name a checkout or git URL of hooklatch with --sdk")
}
