//! Turns a template's name, and the operator's settings for it, into the settings of a new sandbox.

use aws_lc_rs::digest::{SHA256, digest};
use porthole_api::model::NewSandbox;
use porthole_config::sandbox::Driver;
use porthole_config::settings::{E2b, Template};
use porthole_config::{Name, ScopedName, Size};

use crate::error::{Error, Result};
use crate::random;
use crate::store::{ApiKeyRow, Tx};

/// The account that E2B's templates have, and that programs for E2B expect.
pub(super) const USER: &str = "user";
/// The template that always exists.
const BASE: &str = "base";
const DEFAULT_POLICY: &str = "e2b";
/// As much as E2B gives.
const DEFAULT_VM_MEMORY: Size = Size(512 << 20);
const HASHED_CHARACTERS: usize = 12;

/// Returns the new sandbox's settings, and whether its previews are public by default.
pub(super) fn resolve(
    tx: &Tx<'_>,
    settings: &E2b,
    key: &ApiKeyRow,
    sandbox: &ScopedName,
    template: &str,
) -> Result<(NewSandbox, bool)> {
    let configured = settings.templates.get(without_default_tag(template));
    let Template { image, driver, policy, public, cpus, memory, disk } =
        configured.cloned().unwrap_or_default();
    let (name, is_public) = (sandbox.sibling(&porthole_name(template)), public.unwrap_or(settings.public));
    let image = image.or(tx.image(&name.tenant, name.name.as_str())?.map(|image| image.name));
    let is_base = name.name.as_str() == BASE;
    let snapshot = if image.is_some() || is_base { None } else { found(tx.snapshot(&name))? };

    let default_policy = sandbox.sibling(&DEFAULT_POLICY.parse()?);
    let policy = policy_of_key(settings, key)
        .or(policy)
        .or_else(|| snapshot.as_ref()?.policy().cloned())
        .or(settings.policy.clone())
        .or(found(tx.revisions(&default_policy))?.map(|_| default_policy.name));
    let blank = NewSandbox { policy, ..NewSandbox::named(sandbox.name.clone()) };
    if snapshot.is_some() {
        return Ok((NewSandbox { snapshot: Some(name.name), ..blank }, is_public));
    } else if image.is_none() && !is_base && configured.is_none() {
        return Err(Error::NotFound(format!(
            "there is no template {template:?}; add an image of that name with `porthole image add {} SOURCE`",
            name.name
        )));
    }
    let driver = driver.unwrap_or(settings.driver);
    let new = NewSandbox {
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

pub(super) fn policy_of_key(settings: &E2b, key: &ApiKeyRow) -> Option<Name> {
    let tenant = key.tenant.clone().unwrap_or_else(Name::default_tenant);
    let bare = (tenant == Name::default_tenant()).then(|| key.name.to_string());
    [format!("{tenant}/{}", key.name)]
        .into_iter()
        .chain(bare)
        .find_map(|name| settings.keys.get(&name).cloned())
}

/// Whether a template of this name would be something other than a snapshot.
pub(super) fn is_taken(tx: &Tx<'_>, tenant: &Name, name: &Name) -> Result<bool> {
    Ok(name.as_str() == BASE || tx.image(tenant, name.as_str())?.is_some())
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
    name.strip_suffix(":default").or(name.strip_suffix(":latest")).unwrap_or(name)
}

fn found<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::NotFound(_)) => Ok(None),
        outcome => outcome.map(Some),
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
