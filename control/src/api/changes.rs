//! Applies what a request asks of a sandbox, and checks it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use porthole_api::model::{Labels, MAX_LABELS, SandboxChange};
use porthole_config::sandbox::{Driver, Resources};
use porthole_config::{Name, Period};

use crate::error::{Error, Result};
use crate::store::{SandboxRow, Tx};

const MAX_BINDINGS: usize = 64;
const MAX_LABEL_BYTES: usize = 256;

/// Changes the row, and checks what comes of it.
pub(super) fn apply(tx: &Tx<'_>, change: SandboxChange, row: &mut SandboxRow) -> Result<()> {
    let SandboxChange { policy, labels, env, secrets, cpus, memory, disk, sleep, hook, helper } = change;
    if let Some(size) = row.spec.resources.disk.filter(|size| disk.is_some_and(|disk| disk < *size)) {
        return Err(Error::Invalid(format!("a disk can only grow, and this one has {size}")));
    }
    if sleep
        .lifetime
        .and_then(Period::duration)
        .is_some_and(|lifetime| row.created_at + lifetime <= Timestamp::now())
    {
        return Err(Error::Invalid(
            "a lifetime counts from the sandbox's creation, and this one is already over".into(),
        ));
    }
    row.policy = policy.unwrap_or(row.policy.take());
    row.spec.resources = Resources { cpus, memory, disk }.or(row.spec.resources);
    row.sleep = sleep.over(row.sleep);
    if hook.is_some() && porthole_runtime::users::has_one_user() {
        return Err(Error::Invalid(
            "hooks take a Porthole that runs as root: without, they would have no network".into(),
        ));
    }
    if disk.is_some() && row.spec.driver == Driver::Process && porthole_runtime::users::has_one_user() {
        return Err(Error::Invalid(
            "limiting a process sandbox's disk takes a Porthole that runs as root".into(),
        ));
    }
    if row.sleep.archive_after != Period::Never && !row.spec.driver.runs_vm() {
        return Err(Error::Invalid("only a VM that Porthole runs can be archived".into()));
    }
    row.spec.hook = hook.or(row.spec.hook.take());
    row.spec.helper = helper.unwrap_or(row.spec.helper);
    if row.spec.driver == Driver::External && row.spec.hook.is_none() && row.sleep.has_idle_timers() {
        return Err(Error::Invalid("an external sandbox needs a hook for its timers to work".into()));
    }
    secrets
        .iter()
        .filter(|(_, stored)| stored.is_some())
        .try_for_each(|(name, _)| check_binding(tx, row, name))?;
    merge(&mut row.labels, labels);
    merge(&mut row.spec.env, env);
    merge(&mut row.bindings, secrets);
    if row.bindings.len() > MAX_BINDINGS {
        return Err(Error::Invalid(format!("a sandbox can bind {MAX_BINDINGS} secrets")));
    }
    row.spec.check()?;
    check_labels(&row.labels).and(check_labels(&row.host_labels))
}

/// With a slip in the name, the sandbox would go on using somebody else's key.
fn check_binding(tx: &Tx<'_>, row: &SandboxRow, name: &Name) -> Result<()> {
    let policy = row.policy_name().map(|policy| tx.linked(&policy)).transpose()?;
    let mut named = policy
        .iter()
        .flat_map(|policy| policy.injections())
        .flat_map(|injection| injection.setup.secrets.values());
    match named.any(|named| named == name) {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "the sandbox's policy names no secret `{name}`, so that cannot be bound"
        ))),
    }
}

pub(super) fn merge<K: Ord, V>(map: &mut BTreeMap<K, V>, changes: BTreeMap<K, Option<V>>) {
    for (key, value) in changes {
        match value {
            Some(value) => map.insert(key, value),
            None => map.remove(&key),
        };
    }
}

pub(super) fn check_labels(labels: &Labels) -> Result<()> {
    let is_fit = |text: &str| text.len() <= MAX_LABEL_BYTES && !text.contains(char::is_control);
    if labels.len() > MAX_LABELS {
        return Err(Error::Invalid(format!("there can be {MAX_LABELS} labels")));
    }
    match labels
        .iter()
        .find(|(key, value)| key.is_empty() || key.contains('=') || !is_fit(key) || !is_fit(value))
    {
        Some((key, _)) => Err(Error::Invalid(format!(
            "the label {key:?} is unfit: key and value have at most {MAX_LABEL_BYTES} bytes each and no control \
             characters, and the key is not empty and has no ="
        ))),
        None => Ok(()),
    }
}
