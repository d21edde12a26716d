//! Makes a guest's programs trust the gateway's root certificate, through environment variables, the system's trust
//! stores and Chromium's NSS database.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use porthole_helper_protocol::{
    BUNDLE_PATH, CHROMIUM_POLICY_PATH, GatewayRoot, JAVA_STORE_PATH, KNOWN_HOSTS_PATH, STORE_LINKS, Trust,
};

/// The environment variables that are set to the path of the CA bundle.
pub(crate) const VARIABLES: [&str; 15] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HEX_CACERTS_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PERL_LWP_SSL_CA_FILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

/// The folders from which distributions rebuild their bundles, as when `ca-certificates` is upgraded.
const ANCHORS: [&str; 4] = [
    "/usr/local/share/ca-certificates",
    "/etc/ca-certificates/trust-source/anchors",
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
];
/// NSS database folders, relative to the home folder. Chromium uses the first if it exists, and old releases know only
/// the first.
const NSS_FOLDERS: [&str; 2] = [".pki/nssdb", ".local/share/pki/nssdb"];
/// The DER prefix of an X.500 name attribute's OID. Every certificate contains it, so finding it shows that a database
/// holds a certificate.
const NAME_ATTRIBUTE: [u8; 4] = [6, 3, 0x55, 4];
const SUDOERS: &str = "/etc/sudoers.d/porthole";

/// Writes the trust files under `/run/porthole`. Programs may be reading them, so an unchanged file is not rewritten.
pub(crate) fn install(trust: &Trust) -> io::Result<()> {
    fs::create_dir_all("/run/porthole")?;
    let java_store = BASE64_STANDARD.decode(&trust.java_store).map_err(io::Error::other)?;
    write_if_changed(BUNDLE_PATH, trust.bundle.as_bytes())?;
    write_if_changed(JAVA_STORE_PATH, &java_store)?;
    let Some(root) = &trust.gateway_root else { return Ok(()) };
    write_if_changed(KNOWN_HOSTS_PATH, root.known_hosts.as_bytes())?;
    write_if_changed(CHROMIUM_POLICY_PATH, root.chromium_policy.as_bytes())
}

fn write_if_changed(path: impl AsRef<Path>, contents: &[u8]) -> io::Result<()> {
    if fs::read(&path).is_ok_and(|found| found == contents) { Ok(()) } else { fs::write(path, contents) }
}

/// Adds the root to the system's trust stores, for programs that ignore the environment variables or start without
/// them, as under cron. Errors are ignored, because a guest with a full or read-only disk must still boot.
pub(crate) fn add_to_system(root: &GatewayRoot) {
    for (store, own) in STORE_LINKS {
        let store = Path::new(store);
        let _ = match fs::read_to_string(store) {
            Ok(roots) if own == BUNDLE_PATH && !roots.contains(&root.pem) => {
                File::options().append(true).open(store).and_then(|mut store| write!(store, "\n{}", root.pem))
            }
            Ok(_) => Ok(()),
            // `symlink` fails if the path exists, so an image's own store or link is never replaced.
            Err(_) => store.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| symlink(own, store)),
        };
    }
    // Create Debian's folder even if it is missing, since `ca-certificates` may be installed later.
    let _ = fs::create_dir_all(ANCHORS[0]);
    let hashed = Path::new("/etc/ssl/certs").join(&root.hashed_name);
    let anchors = ANCHORS.map(|folder| Path::new(folder).join("porthole.crt"));
    for file in anchors.iter().chain([&hashed]) {
        let _ = write_if_changed(file, root.pem.as_bytes());
    }
    let _ = keep_variables_under_sudo();
}

/// Makes sudo keep the CA variables, because Node.js and most Python libraries ignore the system's trust store.
fn keep_variables_under_sudo() -> io::Result<()> {
    let line = format!("Defaults env_keep += \"{}\"\n", VARIABLES.join(" "));
    if fs::read_to_string(SUDOERS).is_ok_and(|found| found == line) {
        return Ok(());
    }
    // This fails, as intended, if the image has no sudo.
    let mut sudoers = File::options().write(true).create(true).truncate(true).mode(0o440).open(SUDOERS)?;
    sudoers.write_all(line.as_bytes())
}

/// Installs an NSS database that trusts the root, for Chromium. If an existing database holds any certificate it is
/// left alone, and Chromium relies on its policy file.
pub(crate) fn add_to_home(root: &GatewayRoot, home: &Path) -> io::Result<()> {
    let folders = NSS_FOLDERS.map(|folder| home.join(folder));
    let mut databases = folders.iter().filter_map(|folder| fs::read(folder.join("cert9.db")).ok());
    if databases.any(|bytes| bytes.windows(NAME_ATTRIBUTE.len()).any(|part| part == NAME_ATTRIBUTE)) {
        return Ok(());
    }
    // Chromium leaves an empty database wherever it has run. Move it aside, because NSS signs our trust entry only when
    // it creates a new `key4.db`.
    let _ = fs::rename(&folders[0], folders[0].with_extension("empty"));
    fs::create_dir_all(&folders[0])?;
    let database = BASE64_STANDARD.decode(&root.nss_database).map_err(io::Error::other)?;
    fs::write(folders[0].join("cert9.db"), database)
}
