//! Turns a template's name, and the operator's settings for it, into the settings of a new sandbox.

use aws_lc_rs::digest::{SHA256, digest};
use porthole_api::model::NewSandbox;
use porthole_config::sandbox::Driver;
use porthole_config::settings::{E2b, Template};
use porthole_config::{Name, ScopedName, Size};

use crate::error::{Error, Result};
use crate::random;
use crate::store::Tx;

/// The account that E2B's templates have, and that programs for E2B expect.
pub(super) const USER: &str = "user";
/// The template that always exists.
const BASE: &str = "base";
const DEFAULT_POLICY: &str = "e2b";
/// As much as E2B gives.
const DEFAULT_VM_MEMORY: Size = Size(512 << 20);
const HASHED_CHARACTERS: usize = 12;

/// Returns the new sandbox's settings, and whether its previews are public by default. `key` names the API key.
pub(super) fn resolve(
    tx: &Tx<'_>,
    settings: &E2b,
    key: &Name,
    sandbox: &ScopedName,
    template: &str,
) -> Result<(NewSandbox, bool)> {
    let Template { image, driver, policy, public, cpus, memory, disk } =
        settings.templates.get(without_default_tag(template)).cloned().unwrap_or_default();
    let (name, is_public) = (porthole_name(template), public.unwrap_or(settings.public));
    let policy = settings.keys.get(key).cloned().or(policy);
    let blank = NewSandbox::named(sandbox.name.clone());
    if image.is_none() && exists(tx.snapshot(&sandbox.sibling(&name)))? {
        return Ok((NewSandbox { snapshot: Some(name), policy, ..blank }, is_public));
    }
    let image = match image {
        Some(image) => Some(image),
        None if tx.image(&sandbox.tenant, name.as_str())?.is_some() => Some(name.to_string()),
        None if name.as_str() == BASE || settings.templates.contains_key(without_default_tag(template)) => {
            None
        }
        None => {
            return Err(Error::NotFound(format!(
                "there is no template {template:?}; add an image of that name with `porthole image add {name} SOURCE`"
            )));
        }
    };
    let default_policy = DEFAULT_POLICY.parse::<Name>()?;
    let has_default_policy = exists(tx.revisions(&sandbox.sibling(&default_policy)))?;
    let driver = driver.unwrap_or(settings.driver);
    let new = NewSandbox {
        policy: policy.or(settings.policy.clone()).or(has_default_policy.then_some(default_policy)),
        user: (driver == Driver::Process && image.is_none()).then(|| USER.into()),
        // A template's image is a place to run commands in. E2B does not run its entrypoint either.
        entrypoint: Some(Vec::new()),
        memory: memory.or(driver.runs_vm().then_some(DEFAULT_VM_MEMORY)),
        driver: Some(driver),
        image,
        cpus,
        disk,
        ..blank
    };
    Ok((new, is_public))
}

/// The name of the image or snapshot for one of E2B's names, which can be longer and have other characters. Those get
/// a hash, so that two of them never share a name.
pub(super) fn porthole_name(name: &str) -> Name {
    let name = without_default_tag(name);
    name.parse().unwrap_or_else(|_| {
        let plain =
            name.to_ascii_lowercase().replace(|character: char| !character.is_ascii_alphanumeric(), "-");
        let start = &plain[..plain.len().min(Name::MAX_LENGTH - HASHED_CHARACTERS - 1)];
        let hash = random::base32(&digest(&SHA256, name.as_bytes()).as_ref()[..HASHED_CHARACTERS]);
        format!("{start}-{hash}").trim_start_matches('-').parse().expect("this is what a name is")
    })
}

fn without_default_tag(name: &str) -> &str {
    name.strip_suffix(":default").unwrap_or(name)
}

fn exists<T>(found: Result<T>) -> Result<bool> {
    match found {
        Err(Error::NotFound(_)) => Ok(false),
        found => found.map(|_| true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_has_a_porthole_name_of_its_own() {
        assert_eq!(porthole_name("my-app:default").as_str(), "my-app");
        let names =
            ["my-app", "my_app", "My-App", "my-app:v2", "", "é", "-", &"x".repeat(41), &"x".repeat(42)];
        assert_eq!(std::collections::HashSet::from(names.map(porthole_name)).len(), names.len());
    }
}
