//! Applies a request's settings to a sandbox's row, and validates the result.
//!
//! This is the only file in control that a new field of [`Spec`] touches: the store, snapshots, the watch stream and
//! the API's responses all carry the whole `Spec`. The requests are destructured without `..`, so a new field
//! does not compile until it is applied.

use std::collections::BTreeMap;

use jiff::Timestamp;
use porthole_api::model::{Applied, NewForks, NewSandbox, Sandbox, SandboxChange};
use porthole_config::quota::Allocation;
use porthole_config::sandbox::{Driver, Resources, Spec};
use porthole_config::settings::Api;
use porthole_config::{Name, Period, ScopedName};

use super::describe;
use crate::auth::rights::Right;
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::ops::labels;
use crate::placement::Placement;
use crate::store::{ApiKeyRow, ImageRow, SandboxRow, SandboxSettings, SnapshotRow, Tx};

const MAX_BINDINGS: usize = 64;

/// Requires the operator's right for the settings that reach the host's own files or programs.
pub(super) fn authorise_new(key: &ApiKeyRow, new: &NewSandbox, api: &Api) -> Result<()> {
    let has_unlisted_image =
        new.image.as_ref().is_some_and(|image| is_folder(image) && !api.images.contains(&image.into()));
    let restricted = [
        (!new.mounts.is_empty(), "a mount"),
        (new.hook.is_some(), "a hook"),
        (has_unlisted_image, "an image folder that [api] images does not list"),
    ];
    let mut used = restricted.iter().filter(|(is_used, _)| *is_used);
    used.try_for_each(|(_, setting)| Right::Operate.require(key, setting))
}

/// Whether a sandbox's `image` is the folder of a VM's kernel and root disk, and not an OCI image.
pub(super) fn is_folder(image: &str) -> bool {
    image.starts_with('/')
}

/// Builds the row of a new sandbox, and chooses its host. `oci_image` is the image that `new` names.
pub(super) fn new_row(
    tx: &Tx<'_>,
    placement: &Placement,
    tenant: Name,
    new: NewSandbox,
    oci_image: Option<ImageRow>,
    request_digest: String,
) -> Result<SandboxRow> {
    let NewSandbox {
        name,
        snapshot,
        driver,
        image,
        policy,
        labels,
        env,
        secrets,
        mounts,
        command,
        cpus,
        memory,
        disk,
        sleep,
        hook,
        link,
        helper,
        host,
        host_labels,
        entrypoint,
        user,
        cwd,
        credentials: _,
    } = new;
    let blank = SandboxRow::new(ScopedName { tenant, name }, request_digest);
    let link = link.or((driver == Some(Driver::External)).then(Default::default));
    // `apply` sets the other fields, which can also be changed later.
    let mut spec =
        Spec { driver: driver.unwrap_or_default(), image, user, cwd, mounts, link, ..Spec::default() };
    let (mut words, mut default_command) = (Vec::new(), Vec::new());
    if let Some(ImageRow { manifest, defaults, .. }) = oci_image {
        (spec.image_digest, spec.image_env) = (Some(manifest.digest), defaults.env);
        (spec.user, spec.cwd) = (spec.user.or(defaults.user), spec.cwd.or(defaults.cwd));
        (words, default_command) = (defaults.entrypoint, defaults.command);
    }
    spec.command = match entrypoint {
        Some(entrypoint) => [entrypoint, command],
        None => [words, if command.is_empty() { default_command } else { command }],
    }
    .concat();
    let sets_nothing_fixed =
        spec == Spec { driver: spec.driver, ..Spec::default() } && (cpus, memory, disk) == (None, None, None);
    if snapshot.is_some() && (!sets_nothing_fixed || driver.is_some_and(|driver| !driver.runs_vm())) {
        return Err(Error::Invalid(
            "a snapshot determines the driver, image, command, user, working folder, mounts, CPUs, memory and disk: leave them out"
                .into(),
        ));
    }
    let snapshot = snapshot.map(|name| tx.snapshot(&blank.name.sibling(&name))).transpose()?;
    let mut row = match &snapshot {
        Some(snapshot) => snapshot.initialise_child(blank),
        None => SandboxRow { settings: SandboxSettings { spec, ..blank.settings }, ..blank },
    };
    row.settings.host_labels.extend(host_labels);
    let (policy, labels, env, secrets) =
        (policy.map(Some), as_patch(labels), as_patch(env), as_patch(secrets));
    let change = SandboxChange { policy, labels, env, secrets, cpus, memory, disk, sleep, hook, helper };
    apply(tx, change, &mut row)?;
    row.host = Some(match snapshot {
        Some(snapshot) => host_for_child(placement, &row, snapshot, host)?,
        None => placement.choose(&row, host.as_ref(), &[])?,
    });
    Ok(row)
}

/// Prefers the snapshot's own host, which need not fetch it.
fn host_for_child(
    placement: &Placement,
    row: &SandboxRow,
    snapshot: SnapshotRow,
    named: Option<Name>,
) -> Result<Name> {
    if !snapshot.is_archived() {
        let own = snapshot.host.filter(|own| named.as_ref().is_none_or(|named| named == own));
        return own
            .ok_or_else(|| Error::Conflict("the snapshot is not on that host, nor in the archive".into()));
    }
    let unplaced = SandboxRow { host: None, ..row.clone() };
    let own = snapshot
        .host
        .filter(|_| named.is_none())
        .and_then(|own| placement.choose(&unplaced, Some(&own), &[]).ok());
    own.map_or_else(|| placement.choose(&unplaced, named.as_ref(), &[]), Ok)
}

pub(super) fn fork_row(
    tx: &Tx<'_>,
    new: &NewForks,
    snapshot: &SnapshotRow,
    blank: SandboxRow,
) -> Result<SandboxRow> {
    let change =
        SandboxChange { labels: as_patch(new.labels.clone()), sleep: new.sleep, ..SandboxChange::default() };
    let mut row = snapshot.initialise_child(blank);
    apply(tx, change, &mut row).map(|()| row)
}

/// Changes the settings of an existing sandbox.
pub(crate) async fn change(
    leader: &Leader,
    key: &ApiKeyRow,
    name: ScopedName,
    change: SandboxChange,
) -> Result<Applied<Sandbox>> {
    if change.hook.is_some() {
        Right::Operate.require(key, "a hook")?;
    }
    let changed = leader.queue.apply(move |tx, changes| {
        let mut row = tx.sandbox(&name)?;
        let (before, allocated) = (row.settings.sleep, Allocation::of(&row.settings.spec));
        apply(tx, change, &mut row)?;
        tx.reallocate(&name.tenant, allocated, Allocation::of(&row.settings.spec))?;
        tx.update_sandbox(&row)?;
        if row.host.is_none() && row.settings.sleep != before {
            // A host restarts the idle time when the timers change. Do the same for an archived sandbox, which has no
            // host.
            row.archive_record.iter_mut().for_each(|record| record.last_use = Timestamp::now());
            tx.set_location(&row)?;
        }
        changes.update_sandbox(tx, &row)?;
        Ok(name)
    });
    let changed = changed.await?;
    let sandbox = describe::current(leader, changed.result.clone()).await?;
    Ok(changed.with(sandbox))
}

fn apply(tx: &Tx<'_>, change: SandboxChange, row: &mut SandboxRow) -> Result<()> {
    let SandboxChange { policy, labels, env, secrets, cpus, memory, disk, sleep, hook, helper } = change;
    if let Some(size) = row.settings.spec.resources.disk.filter(|size| disk.is_some_and(|disk| disk < *size))
    {
        return Err(Error::Invalid(format!("a disk can only grow, and this one has {size}")));
    }
    let lifetime = sleep.lifetime.and_then(Period::duration);
    if lifetime.is_some_and(|lifetime| row.created_at + lifetime <= Timestamp::now()) {
        return Err(Error::Invalid(
            "a lifetime counts from the sandbox's creation, and this one is already over".into(),
        ));
    }
    let settings = &mut row.settings;
    let may_clash = policy.is_some() || env.values().any(Option::is_some);
    settings.policy = policy.unwrap_or(settings.policy.take());
    settings.spec.resources = Resources { cpus, memory, disk }.or(settings.spec.resources);
    settings.sleep = sleep.over(settings.sleep);
    if hook.is_some() && porthole_runtime::users::is_rootless() {
        return Err(Error::Invalid(
            "hooks need a Porthole that runs as root, because otherwise they would have no network".into(),
        ));
    }
    if disk.is_some() && settings.spec.driver == Driver::Process && porthole_runtime::users::is_rootless() {
        return Err(Error::Invalid(
            "limiting a process sandbox's disk needs a Porthole that runs as root".into(),
        ));
    }
    if settings.sleep.archive_after != Period::Never && !settings.spec.is_portable() {
        return Err(Error::Invalid(
            "only a VM that Porthole runs can be archived, and only if it has no mounts".into(),
        ));
    }
    settings.spec.hook = hook.or(settings.spec.hook.take());
    settings.spec.helper = helper.unwrap_or(settings.spec.helper);
    if settings.spec.driver == Driver::External
        && settings.spec.hook.is_none()
        && settings.sleep.has_idle_timers()
    {
        return Err(Error::Invalid("an external sandbox needs a hook for its timers to work".into()));
    }
    let mut bound = secrets.iter().filter(|(_, stored)| stored.is_some());
    bound.try_for_each(|(name, _)| check_binding(tx, row, name))?;
    let settings = &mut row.settings;
    labels::merge(&mut settings.labels, labels);
    labels::merge(&mut settings.spec.env, env);
    labels::merge(&mut settings.bindings, secrets);
    if settings.bindings.len() > MAX_BINDINGS {
        return Err(Error::Invalid(format!("a sandbox can bind {MAX_BINDINGS} secrets")));
    }
    settings.spec.check()?;
    labels::check(&settings.labels).and(labels::check(&settings.host_labels))?;
    if may_clash { check_variables(tx, row) } else { Ok(()) }
}

/// Rejects a binding of a secret that the policy does not name. After such a typo, the sandbox would silently go on
/// using the policy's own secret.
fn check_binding(tx: &Tx<'_>, row: &SandboxRow, name: &Name) -> Result<()> {
    let policy = row.policy_name().map(|policy| tx.compiled_policy(&policy)).transpose()?;
    let injections = policy.iter().flat_map(|policy| policy.injections());
    let mut named = injections.flat_map(|injection| &injection.secrets);
    match named.any(|named| named == name) {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "the sandbox's policy names no secret `{name}`, so that cannot be bound"
        ))),
    }
}

/// Rejects a variable that a placeholder would override.
fn check_variables(tx: &Tx<'_>, row: &SandboxRow) -> Result<()> {
    let Some(policy) = row.policy_name().map(|policy| tx.compiled_policy(&policy)).transpose()? else {
        return Ok(());
    };
    let clash =
        row.settings.spec.env.keys().find_map(|name| {
            Some((name, policy.injections().find(|injection| injection.env.contains(name))?))
        });
    clash.map_or(Ok(()), |(name, injection)| {
        Err(Error::Invalid(format!(
            "{name} holds the placeholder of the injection at {}, so the sandbox cannot set it too; `placeholder` there sets its shape",
            injection.location
        )))
    })
}

/// Turns a map into the merge patch that sets each of its keys.
fn as_patch<K: Ord, V>(map: BTreeMap<K, V>) -> BTreeMap<K, Option<V>> {
    map.into_iter().map(|(key, value)| (key, Some(value))).collect()
}
