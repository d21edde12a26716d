//! Makes a guest's programs trust the gateway: by variables, by the system's stores, and by Chromium's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use porthole_guest::{BUNDLE_PATH, CHROMIUM_POLICY_PATH, GatewayRoot, JAVA_STORE_PATH, STORE_LINKS, Trust};

/// Each names the bundle.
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
/// In the home. Chromium takes the first if it exists, and old releases know only that one.
const NSS_FOLDERS: [&str; 2] = [".pki/nssdb", ".local/share/pki/nssdb"];

/// Writes the files under `/run/porthole`. Programs may be reading them, so one that is right is left alone.
pub(crate) fn install(trust: &Trust) -> io::Result<()> {
    fs::create_dir_all("/run/porthole")?;
    let java_store = BASE64_STANDARD.decode(&trust.java_store).map_err(io::Error::other)?;
    let policy =
        trust.gateway_root.as_ref().map(|root| (CHROMIUM_POLICY_PATH, root.chromium_policy.as_bytes()));
    let files =
        [(BUNDLE_PATH, trust.bundle.as_bytes()), (JAVA_STORE_PATH, &java_store)].into_iter().chain(policy);
    let mut stale = files.filter(|(path, contents)| !fs::read(path).is_ok_and(|found| found == *contents));
    stale.try_for_each(|(path, contents)| fs::write(path, contents))
}

/// For programs that are started without the variables, as by `sudo`, or that read none. A guest whose disk is
/// full or read-only must still boot, so errors are passed over.
pub(crate) fn add_to_system(root: &GatewayRoot) {
    for (store, own) in STORE_LINKS {
        let store = Path::new(store);
        let _ = match fs::read_to_string(store) {
            Ok(roots) if own == BUNDLE_PATH && !roots.contains(&root.pem) => {
                File::options().append(true).open(store).and_then(|mut store| write!(store, "\n{}", root.pem))
            }
            Ok(_) => Ok(()),
            // An image's own store, or its own link, is never replaced.
            Err(_) => store.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| symlink(own, store)),
        };
    }
    // An image may install `ca-certificates` later.
    let _ = fs::create_dir_all(ANCHORS[0]);
    let hashed = Path::new("/etc/ssl/certs").join(&root.hashed_name);
    let anchors = ANCHORS.map(|folder| Path::new(folder).join("porthole.crt"));
    for file in anchors
        .iter()
        .chain([&hashed])
        .filter(|file| fs::read(file).ok().as_deref() != Some(root.pem.as_bytes()))
    {
        let _ = fs::write(file, &root.pem);
    }
}

/// A database that the home already has is left alone. Chromium then has only its policy to go by.
pub(crate) fn add_to_home(root: &GatewayRoot, home: &Path) -> io::Result<()> {
    let folders = NSS_FOLDERS.map(|folder| home.join(folder));
    if folders.iter().any(|folder| folder.join("cert9.db").exists()) {
        return Ok(());
    }
    fs::create_dir_all(&folders[0])?;
    fs::write(
        folders[0].join("cert9.db"),
        BASE64_STANDARD.decode(&root.nss_database).map_err(io::Error::other)?,
    )
}
