//! The client of the helper inside a guest. A guest can stall or lie, so every exchange needs a timeout.

pub(crate) mod connection;
mod version_1;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use porthole_config::Port;
use porthole_config::sandbox::{Access, Mount, Spec};
use porthole_netd::Slot;
use porthole_wire::helper::{Job, MAX_LISTED_PORTS, Options, Program, Reply, Request, Trust};
use porthole_wire::watch::Definition;
use tokio::net::TcpStream;
use tokio::time::timeout;

use self::connection::{
    HELLO_TIMEOUT, NO_RESPONSE, Negotiated, RENEWAL_TIMEOUT, call, connect, entropy, exchange, handshake,
    handshake_without_timeout, negotiate, now, send_renewal,
};
use crate::error::{Context, Result, bail};

/// The helper program, statically linked.
pub const HELPER: &[u8] = include_bytes!(env!("PORTHOLE_GUEST_HELPER"));

pub(crate) const CLOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LIST_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a responsive guest has to flush its page cache.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);

/// The connection that keeps a VM's programs frozen. They thaw when it closes, or when the clock is set on
/// it.
pub(crate) struct Frozen(pub(crate) Option<TcpStream>);

/// Waits for the guest to boot, and has it do the part of its setup that is the same for every sandbox. The caller
/// sets the timeout.
pub(crate) async fn set_up(slot: &Slot, trust: &Trust) -> Result<()> {
    call(slot, || Request::SetUp(trust.clone())).await.map(drop)
}

/// Waits until the helper responds. The caller sets the timeout.
pub(crate) async fn ping(slot: &Slot) -> Result<()> {
    handshake_without_timeout(slot).await.map(drop)
}

/// Gives a guest that has been set up its identity, and has it start its command. The caller sets the timeout.
pub(crate) async fn start(slot: &Slot, definition: &Definition) -> Result<()> {
    let Spec { command, user, cwd, .. } = definition.spec.clone();
    let program = Program { command, env: environment(definition), user, cwd };
    let (hostname, entropy) = (definition.name.to_string(), entropy()?);
    call(slot, || Request::Start { hostname, unix_millis: now(), entropy, program }).await.map(drop)
}

/// Starts a job on a new connection to the helper, which then carries the job's streams. The caller sets the timeout.
pub(crate) async fn run(
    slot: &Slot,
    mut helper: TcpStream,
    definition: &Definition,
    mut job: Job,
) -> Result<TcpStream> {
    let (Options { user, cwd, .. }, spec) = (&mut job.options, &definition.spec);
    *user = user.take().or_else(|| spec.user.clone());
    // A relative folder starts at the sandbox's.
    *cwd = match (cwd.take(), &spec.cwd) {
        (Some(own), Some(default)) if !Path::new(&own).starts_with("~") => {
            Some(Path::new(default).join(own).to_string_lossy().into())
        }
        (own, default) => own.or_else(|| default.clone()),
    };
    if job.oldest_version() > 1 {
        let Negotiated { connection, version } = negotiate(slot, helper).await?;
        (helper, job) = (connection, if version == 1 { version_1::translate(job)? } else { job });
    }
    let request = Request::Exec { job: job.into(), env: environment(definition) };
    let Reply::Done = exchange(&mut helper, request).await? else { bail!("{NO_RESPONSE}") };
    Ok(helper)
}

/// Has a VM mount a FUSE file system. Returns the connection that carries its messages, and the (uid, gid) of the
/// sandbox's user. The caller sets the timeout.
pub(crate) async fn mount(
    slot: &Slot,
    spec: &Spec,
    mount: &Mount,
    is_file: bool,
) -> Result<(TcpStream, (u32, u32))> {
    let (mut helper, path) = (connect(slot).await, mount.guest.to_string_lossy().into());
    let request = Request::Mount {
        path,
        is_file,
        read_only: mount.access == Access::ReadOnly,
        user: spec.user.clone(),
    };
    let Reply::Mounted { uid, gid } = exchange(&mut helper, request).await? else { bail!("{NO_RESPONSE}") };
    Ok((helper, (uid, gid)))
}

/// Sets the guest's clock, ignoring failure. Tries the `idle` connection first, which saves connecting.
pub(crate) async fn set_clock(slot: &Slot, idle: Option<TcpStream>, limit: Duration) {
    let request = || Request::SetClock { unix_millis: now() };
    let set = async {
        if let Some(mut helper) = idle
            && request().ask(&mut helper).await.is_ok()
        {
            return;
        }
        let _ = call(slot, request).await;
    };
    let _ = timeout(limit, set).await;
}

/// Tells a VM that it is in a new slot: it resets its connections, sets its clock and reseeds its RNG.
pub(crate) async fn renew(slot: &Slot, definition: &Definition) -> Result<()> {
    send_renewal(slot, definition, false).await
}

/// Like [`renew`], for a VM that has just been cloned from a snapshot.
pub(crate) async fn renew_clone(slot: &Slot, definition: &Definition) -> Result<()> {
    // Renew before the handshake, because under a version 1 helper the clone's programs are already running.
    send_renewal(slot, definition, true).await?;
    if handshake(slot).await?.version == 1
        && let Err(error) = version_1::replace_boot_id(slot).await
    {
        tracing::warn!(sandbox = %definition.id, "the sandbox keeps its parent's boot_id: {error}");
    }
    Ok(())
}

/// Installs the trusted roots in an `external` guest.
pub(crate) async fn install_trust(slot: &Slot, trust: &Trust) -> Result<()> {
    let install = async {
        exchange(&mut handshake_without_timeout(slot).await?.connection, Request::Trust(trust.clone())).await
    };
    timeout(RENEWAL_TIMEOUT, install).await.ok().context("no helper answers in the guest")?.map(drop)
}

/// Freezes a VM's programs, and flushes its disk if `sync` is set. A version 1 helper cannot freeze programs.
pub(crate) async fn freeze(slot: &Slot, sync: bool) -> Result<Frozen> {
    let Negotiated { mut connection, version } = handshake(slot).await?;
    let freeze = async {
        match version {
            1 if sync => version_1::run(connection, &["sync"]).await.map(|()| None),
            1 => Ok(None),
            _ => exchange(&mut connection, Request::Freeze { sync }).await.map(|_| Some(connection)),
        }
    };
    let limit = if sync { FLUSH_TIMEOUT } else { HELLO_TIMEOUT };
    timeout(limit, freeze).await.ok().context(NO_RESPONSE)?.map(Frozen)
}

/// Also returns the connection, on which the helper accepts another request.
pub(crate) async fn list_ports(slot: &Slot) -> Option<(Vec<Port>, TcpStream)> {
    let list = async {
        let mut helper = connect(slot).await;
        let Ok(Reply::Listening(ports)) = Request::ListPorts.ask(&mut helper).await else { return None };
        Some((ports.into_iter().filter_map(Port::new).take(MAX_LISTED_PORTS).collect(), helper))
    };
    timeout(LIST_TIMEOUT, list).await.ok()?
}

/// Stops the guest's programs and flushes its disk.
pub(crate) async fn shut_down(slot: &Slot, definition: &Definition) -> Result<()> {
    let Negotiated { mut connection, version } = handshake(slot).await?;
    let shut_down = async {
        exchange(&mut connection, Request::Shutdown).await?;
        if version == 1 && definition.spec.driver.runs_vm() {
            version_1::finish_shutdown(slot, definition).await?;
        }
        Ok(())
    };
    timeout(FLUSH_TIMEOUT, shut_down).await.ok().context(NO_RESPONSE)?
}

pub(crate) fn environment(definition: &Definition) -> BTreeMap<String, String> {
    let own = definition.spec.env.iter().map(|(name, value)| (name.to_string(), value.clone()));
    definition.spec.image_env.clone().into_iter().chain(own).collect()
}
