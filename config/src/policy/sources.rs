//! Gathers a policy's file and all that it includes.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::file::File;
use crate::Name;
use crate::document::{Diagnostic, Document};

macro_rules! presets {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../presets/", $name, ".toml")))),*] };
}

/// The shipped policies, by name.
pub const PRESETS: [(&str, &str); 5] = presets!["anthropic", "gemini", "github", "models", "openai"];

const MAX_DEPTH: usize = 16;

/// All the text from which a policy is made, less the presets.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sources {
    pub document: Document,
    /// The stored policies that it includes, at any depth.
    pub included: BTreeMap<Name, Document>,
}

pub fn preset(name: &Name) -> Option<Document> {
    let (_, text) = PRESETS.iter().find(|(known, _)| *known == name.as_str())?;
    Some(Document { file: format!("preset/{name}.toml"), text: (*text).into() })
}

/// Looks a stored policy up.
pub(super) type Stored<'a> = &'a mut dyn FnMut(&Name) -> Option<Document>;

pub(super) struct Gathered {
    pub(super) sources: Sources,
    /// The policy's own comes first, and each comes once.
    pub(super) files: Vec<(Document, File)>,
    /// Includes that name nothing.
    pub(super) missing: Vec<Diagnostic>,
    /// Each include, and whether it was found among the stored policies.
    pub(super) seen: HashSet<(Name, bool)>,
}

impl Gathered {
    pub(super) fn from(document: &Document, stored: Stored<'_>) -> Result<Self, Diagnostic> {
        let sources = Sources { document: document.clone(), included: BTreeMap::new() };
        let mut gathered = Self { sources, files: Vec::new(), missing: Vec::new(), seen: HashSet::new() };
        gathered.add(document.clone(), Some(stored), &mut Vec::new())?;
        Ok(gathered)
    }

    /// A stored policy goes before a preset of its name, so that a new preset changes nobody's policy.
    /// Presets have no `stored`, and include only presets.
    fn add(
        &mut self,
        document: Document,
        mut stored: Option<Stored<'_>>,
        chain: &mut Vec<Name>,
    ) -> Result<(), Diagnostic> {
        let mut file = File::read(&document)?;
        let (includes, own_name, lines) =
            (std::mem::take(&mut file.include), file.name.clone(), document.lines());
        let file_name = document.file.clone();
        self.files.push((document, file));
        chain.push(own_name.clone());

        for include in includes {
            let (line, name) = (lines.at(include.span().start), include.into_inner());
            let diagnostic = |message| Diagnostic { file: file_name.clone(), line, message };
            let may_be_stored = stored.is_some() && (name != own_name || preset(&name).is_none());
            if may_be_stored && chain.contains(&name) {
                let circle: Vec<_> = chain.iter().chain([&name]).map(Name::as_str).collect();
                return Err(diagnostic(format!(
                    "policies include one another in a circle: {}",
                    circle.join(", ")
                )));
            } else if chain.len() > MAX_DEPTH {
                return Err(diagnostic(format!("includes can nest {MAX_DEPTH} deep")));
            }
            let found = stored.as_mut().filter(|_| may_be_stored).and_then(|stored| stored(&name));
            if !self.seen.insert((name.clone(), found.is_some())) {
                continue;
            }
            match (found, preset(&name), &mut stored) {
                (Some(document), _, Some(stored)) => {
                    self.sources.included.insert(name, document.clone());
                    self.add(document, Some(&mut **stored), chain)?;
                }
                (_, Some(document), _) => self.add(document, None, chain)?,
                _ => self.missing.push(diagnostic(format!(
                    "`{name}` is no preset (those are {}), so a policy of that name must be applied first",
                    PRESETS.map(|(name, _)| name).join(", ")
                ))),
            }
        }
        chain.pop();
        Ok(())
    }
}
