//! The `process` driver: runs the guest under bubblewrap, on the host's kernel.
//!
//! bubblewrap runs as root, so that it can bind folders that the sandbox's user cannot reach. The helper is
//! the first program inside, and switches to the sandbox's user before it does anything else.

mod apparmor;
mod bubblewrap;
pub(crate) mod home;
mod host_root;
mod id_maps;
mod image_root;
mod loop_device;
pub(crate) mod mounts;
pub(super) mod swap;

use std::path::Path;

use porthole_config::Size;
use porthole_config::lifecycle::Limits;
use porthole_config::sandbox::{DEFAULT_PROCESS_MEMORY, Resources};
use porthole_wire::helper::ProcessSetup;

use self::bubblewrap::Bubblewrap;
use self::home::Home;
use self::image_root::Root;
use self::mounts::GuestOwner;
use super::console::Console;
use super::guest::Launch;
use super::mounts::Source;
use super::spawn::{Confinement, spawn};
use crate::error::Result;
use crate::resources::limits;

const HELPER: &str = "/run/porthole/helper";

/// Sets `applied_limits` as soon as the limits are known, even if the launch then fails.
pub(super) async fn launch(launch: Launch<'_>, applied_limits: &mut Option<Limits>) -> Result<Console> {
    let Launch { guest, definition, slot } = launch;
    let mut bwrap = Bubblewrap::new()?;
    bwrap.args(["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup", "--as-pid-1"]);
    bwrap.args(["--cap-drop", "ALL", "--hostname", definition.name.as_str()]);

    let sources =
        definition.spec.mounts.iter().map(|mount| Source::open(guest, mount)).collect::<Result<Vec<_>>>()?;
    mounts::migrate_owners(guest, &sources).await;
    let (Resources { cpus, memory, disk }, cgroup) = (definition.spec.resources, &guest.cgroup);
    let (home, network) = tokio::join!(Home::open(guest, disk), slot.add_veth());
    let (home, network) = (home?, network?);
    let memory = memory.or_else(|| limits::try_enable(cgroup, "memory").then_some(DEFAULT_PROCESS_MEMORY));
    *applied_limits = Some(Limits { memory, disk: home.volume.as_ref().map(|volume| Size(volume.size)) });

    let Root { identity, owner, targets } = match &definition.oci_image {
        Some(image) => {
            let image = guest.host.images.root_for(image, &guest.folder)?;
            image_root::set_up(&mut bwrap, launch, home, image, &sources).await?
        }
        None => Root {
            identity: host_root::set_up(&mut bwrap, launch, home)?,
            owner: GuestOwner { uid: guest.uid, gid: guest.uid, range: guest.uid..guest.uid + 1 },
            targets: sources.iter().map(|source| source.mount.guest.clone()).collect(),
        },
    };
    bwrap.args(["--proc", "/proc", "--dev", "/dev"]);
    ["/dev/shm", "/run/porthole"].into_iter().for_each(|folder| bwrap.scratch(folder));
    bwrap.bind(&guest.host.paths.helper, Path::new(HELPER), true);
    let forbids_set_id = mounts::add_all(&mut bwrap, guest, sources.into_iter().zip(targets), &owner).await?;
    let setup = serde_json::to_string(&ProcessSetup { identity, forbids_set_id })?;
    bwrap.args(["--chdir", "/", HELPER, "process", &setup]);

    let (mut command, descriptors) = bwrap.finish(&guest.host.paths.slots)?;
    apparmor::exec_unconfined(&mut command);
    let (limits, network, (console, output)) = (Resources { cpus, memory, disk }, &network, Console::pipe()?);
    let confinement = Confinement { cgroup, limits, network, user: None, descriptors, output };
    spawn(command, &guest.folder, confinement).await.map(|()| console)
}
