//! `porthole plugin new`: creates a plugin project from a template.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use clap::{Args, ValueEnum};

use crate::output::Output;

macro_rules! files {
    ($($to:literal <- $from:literal),* $(,)?) => { &[$(($to, include_str!(concat!("../../../plugins/", $from)))),*] };
}

/// A project gets its own copy of the WIT world and the SDK, so that it builds against this exact release.
const RUST: &[(&str, &str)] = files![
    ".cargo/config.toml" <- "templates/rust/config.toml",
    "Cargo.toml" <- "templates/rust/Cargo.toml.in",
    "src/lib.rs" <- "templates/rust/lib.rs",
    "sdk/Cargo.toml" <- "sdk/Cargo.toml",
    "sdk/src/credentials.rs" <- "sdk/src/credentials.rs",
    "sdk/src/lib.rs" <- "sdk/src/lib.rs",
    "sdk/src/token.rs" <- "sdk/src/token.rs",
    "wit/plugin.wit" <- "wit/plugin.wit",
];
const PYTHON: &[(&str, &str)] =
    files!["app.py" <- "templates/python/app.py", "wit/plugin.wit" <- "wit/plugin.wit"];

#[derive(Args)]
pub(crate) struct New {
    /// The folder to create. Its last component is the plugin's name
    folder: PathBuf,
    /// The plugin's language
    #[arg(long, value_enum, default_value = "rust")]
    language: Language,
}

#[derive(Clone, Copy, ValueEnum)]
enum Language {
    Rust,
    Python,
}

impl New {
    pub(super) fn run(self, output: Output) -> Result<()> {
        let Self { folder, language } = self;
        let name: porthole_config::Name = folder.file_name().unwrap_or_default().to_string_lossy().parse()?;
        ensure!(name.as_str().starts_with(char::is_alphabetic), "a plugin's name starts with a letter");
        let is_unused = fs::read_dir(&folder).map_or(!folder.exists(), |mut files| files.next().is_none());
        ensure!(is_unused, "{} exists already", folder.display());
        let (files, build, wasm) = match language {
            Language::Rust => (
                RUST,
                ["rustup target add wasm32-unknown-unknown".into(), "cargo build --release".into()],
                format!("target/wasm32-unknown-unknown/release/{}.wasm", name.as_str().replace('-', "_")),
            ),
            Language::Python => (
                PYTHON,
                [
                    "pip install componentize-py".into(),
                    format!("componentize-py -d wit -w plugin componentize --stub-wasi app -o {name}.wasm"),
                ],
                format!("{name}.wasm"),
            ),
        };
        for (file, text) in files {
            let (path, text) =
                (folder.join(file), text.replace("name = \"NAME\"", &format!("name = \"{name}\"")));
            let write = || fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, &text));
            write().with_context(|| format!("cannot write {}", path.display()))?;
        }
        let test = format!("porthole plugin test {wasm} --secret key=sample");
        let next = Vec::from_iter(build.into_iter().chain([test, format!("porthole plugin add {wasm}")]));
        let created = serde_json::json!({ "folder": folder, "wasm": wasm, "next": next });
        let (folder, next) = (folder.display(), next.join("\n  "));
        let text =
            format!("{folder} holds an example plugin that signs requests. In that folder, run:\n  {next}");
        output.show(&created, |_| text)
    }
}
