//! Resolves a policy's `include` list, recursively, to presets and stored policies.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::file::File;
use crate::Name;
use crate::document::{Diagnostic, Document};

macro_rules! presets {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../presets/", $name, ".toml")))),*] };
}

/// The name and text of each policy that ships with Porthole.
pub const PRESETS: [(&str, &str); 5] = presets!["anthropic", "gemini", "github", "models", "openai"];

const MAX_DEPTH: usize = 16;

/// The files needed to compile a policy, except for presets, which are built in.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sources {
    pub document: Document,
    /// The stored policies that `document` includes, directly or indirectly.
    pub included: BTreeMap<Name, Document>,
}

pub fn preset(name: &Name) -> Option<Document> {
    let (_, text) = PRESETS.iter().find(|(known, _)| *known == name.as_str())?;
    Some(Document { file: format!("preset/{name}.toml"), text: (*text).into() })
}

/// Finds a stored policy by name.
pub(super) type FindStored<'a> = &'a mut dyn FnMut(&Name) -> Option<Document>;

pub(super) struct ResolvedIncludes {
    pub(super) sources: Sources,
    /// Each file once, starting with the policy's own file.
    pub(super) files: Vec<(Document, File)>,
    /// A diagnostic for each include that is neither a preset nor a stored policy.
    pub(super) missing: Vec<Diagnostic>,
    /// Each include, and whether it was found among the stored policies.
    pub(super) seen: HashSet<(Name, bool)>,
}

impl ResolvedIncludes {
    pub(super) fn of(document: &Document, stored: FindStored<'_>) -> Result<Self, Diagnostic> {
        let sources = Sources { document: document.clone(), included: BTreeMap::new() };
        let mut resolved = Self { sources, files: Vec::new(), missing: Vec::new(), seen: HashSet::new() };
        resolved.add(document.clone(), Some(stored), &mut Vec::new())?;
        Ok(resolved)
    }

    /// A stored policy shadows a preset of the same name, so that shipping a new preset changes no existing
    /// policy. `stored` is `None` inside a preset, which can include only presets.
    fn add(
        &mut self,
        document: Document,
        mut stored: Option<FindStored<'_>>,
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
                let cycle = Vec::from_iter(chain.iter().chain([&name]).map(Name::as_str)).join(", ");
                return Err(diagnostic(format!("policies include one another in a cycle: {cycle}")));
            } else if chain.len() > MAX_DEPTH {
                return Err(diagnostic(format!("includes can nest at most {MAX_DEPTH} deep")));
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
                    "`{name}` is not a preset (the presets are {}), so a policy of that name must be applied first",
                    PRESETS.map(|(name, _)| name).join(", ")
                ))),
            }
        }
        chain.pop();
        Ok(())
    }
}
