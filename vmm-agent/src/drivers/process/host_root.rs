//! The root file system of a `process` sandbox without an image: the host's programs, read-only, and a home.

use std::fs;
use std::path::Path;

use porthole_config::link::GATEWAY_ADDRESS;
use porthole_config::sandbox::{SYSTEM_ETC, SYSTEM_FOLDERS};
use porthole_runtime::users::is_rootless;
use porthole_wire::helper::{Identity, STORE_LINKS};

use super::bubblewrap::Bubblewrap;
use super::home::Home;
use crate::drivers::guest::Launch;
use crate::error::Result;

/// In rootless mode the host has only uid 0, so the guest gets this id in a nested user namespace.
const ROOTLESS_UID: u32 = 1000;

/// Returns the user that the helper is to become.
pub(super) fn set_up(
    bwrap: &mut Bubblewrap,
    Launch { guest, definition, .. }: Launch<'_>,
    home: Home,
) -> Result<Identity> {
    let id = if is_rootless() { ROOTLESS_UID } else { guest.uid };
    match is_rootless() {
        true => bwrap.args(["--unshare-user", "--uid", &id.to_string(), "--gid", &id.to_string()]),
        false => bwrap.args(["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]),
    }
    for folder in ["/etc", "/etc/ssl", "/home", "/run", "/var"] {
        bwrap.args(["--dir", folder]);
    }
    ["/tmp", "/var/tmp"].into_iter().for_each(|folder| bwrap.scratch(folder));
    bind_system(bwrap, &guest.host.paths.state_root)?;
    if let Some(volume) = home.volume {
        bwrap.attach(volume.mount, &home.folder)?;
    }
    let (user, home_path) = definition.spec.only_account();
    bwrap.bind(&home.folder, Path::new(&home_path), false);

    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    for (file, contents) in [
        ("passwd", format!("root:x:0:0::/root:/bin/sh\n{user}:x:{id}:{id}::{home_path}:{shell}\n")),
        ("group", format!("root:x:0:\n{user}:x:{id}:\n")),
        ("hosts", format!("127.0.0.1 localhost {}\n::1 localhost\n", definition.name)),
        ("resolv.conf", format!("nameserver {GATEWAY_ADDRESS}\n")),
        ("nsswitch.conf", "hosts: files dns\n".to_owned()),
    ] {
        bwrap.file(&format!("/etc/{file}"), &contents)?;
    }
    Ok(Identity::User { id, home: home_path })
}

fn bind_system(bwrap: &mut Bubblewrap, state: &Path) -> Result<()> {
    for folder in SYSTEM_FOLDERS {
        match fs::read_link(folder) {
            Ok(target) => bwrap.symlink(target, folder),
            Err(_) => bwrap.args(["--ro-bind-try", folder, folder]),
        }
    }
    if SYSTEM_FOLDERS.iter().any(|folder| state.starts_with(folder)) {
        bwrap.args([Path::new("--tmpfs"), state]);
    }
    for entry in fs::read_dir("/etc")? {
        let entry = entry?;
        if SYSTEM_ETC.iter().any(|start| entry.file_name().to_string_lossy().starts_with(start)) {
            bwrap.expose(&entry.path());
        }
    }
    bwrap.expose(Path::new("/etc/ssl/openssl.cnf"));
    STORE_LINKS.into_iter().for_each(|(store, own)| bwrap.symlink(own, store));
    Ok(())
}
