//! The settings file. Every key has a default.

mod acme;
mod approvals;
mod archive;
mod cluster;
mod e2b;
mod edge;
mod oidc;
mod telemetry;
mod values;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

pub use self::acme::Acme;
pub use self::approvals::Approvals;
pub use self::archive::{Archive, Bucket};
pub use self::cluster::{Cluster, MachineRole};
pub use self::e2b::{E2b, Template};
pub use self::edge::{CertificateFiles, Edge, Issuer, KeySource};
pub use self::oidc::{DashboardSignIn, Oidc};
pub use self::telemetry::{LogFormat, Percent, Telemetry};
pub use self::values::{Listen, ProxyUrl, Resolver, StoreUrl, UidBlock, WebUrl};
pub use crate::address::Network;
use crate::document::{Diagnostic, Document};
use crate::{HostName, HostPattern, Period, Size};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Settings {
    pub edge: Edge,
    pub api: Api,
    pub gateway: Gateway,
    pub host: Host,
    pub images: Images,
    pub store: Store,
    pub log: Log,
    pub telemetry: Telemetry,
    pub reload: Reload,
    pub e2b: E2b,
    /// Without this table, certificates come from files or from the local certificate authority.
    pub acme: Option<Acme>,
    /// Without this table, the machine is standalone and runs every role.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Cluster>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<Archive>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approvals: Option<Approvals>,
}

impl Settings {
    /// `locate` maps each file path in the settings to an absolute path, or to an error message.
    pub fn parse(
        document: &Document,
        locate: impl Fn(&Path) -> Result<PathBuf, String>,
    ) -> Result<Self, Diagnostic> {
        let mut settings: Self = document.parse()?;
        let Self { edge, api, gateway, host, store, acme, cluster, archive, .. } = &mut settings;
        let validation_error =
            cluster.as_ref().and_then(|cluster| cluster.validation_error(store.url.is_some()));
        if let Some((keyword, reason)) = validation_error
            .or_else(|| archive.as_ref()?.validation_error())
            .or_else(|| edge.validation_error())
        {
            return Err(document.diagnostic(document.line_mentioning(keyword, 1), &reason));
        }
        let mut paths = Vec::from_iter(&mut gateway.extra_roots);
        paths.extend(acme.iter_mut().flat_map(|acme| acme.dns_hook.iter_mut().chain(&mut acme.extra_roots)));
        paths.extend(&mut gateway.proxy_credentials);
        paths.extend(&mut store.roots);
        if let Some(Archive::S3(bucket)) = archive {
            paths.push(&mut bucket.credentials);
        }
        paths.extend(&mut edge.error_page);
        paths.extend(edge.oidc.as_mut().map(|oidc| &mut oidc.client_secret));
        paths.extend(api.certificate.iter_mut().flat_map(|files| [&mut files.chain, &mut files.key]));
        let make_absolute = |path: &mut PathBuf| {
            let line = || document.line_mentioning(&path.to_string_lossy(), 1);
            *path = locate(path).map_err(|reason| document.diagnostic(line(), &reason))?;
            Ok(())
        };
        paths.into_iter().try_for_each(make_absolute)?;
        if let Some(folder) = &mut host.kernel {
            let line = document.line_mentioning("kernel", 1);
            let kernel =
                locate(&folder.join("kernel")).map_err(|reason| document.diagnostic(line, &reason))?;
            *folder = kernel.with_file_name("");
        }
        if let Some(url) = &mut store.url
            && let Some(roots) = url.take_parameter("sslrootcert").filter(|roots| !roots.is_empty())
        {
            let mut roots = PathBuf::from(roots);
            if roots.as_os_str() != "system" {
                make_absolute(&mut roots)?;
            }
            url.add_parameter("sslrootcert", &roots.to_string_lossy());
        }
        edge.watched_files().try_for_each(make_absolute)?;
        Ok(settings)
    }
}

#[derive(Debug, Clone, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [api]")]
pub struct Api {
    #[default(Listen::loopback(7070))]
    pub listen: Listen,
    /// Served to clients whose SNI matches one of the certificate's names.
    pub certificate: Option<CertificateFiles>,
    /// More names for the API's certificate from the local authority, in addition to this machine's name and
    /// addresses.
    pub names: Vec<HostName>,
    /// The folders of the VM images that any API key may use.
    pub images: Vec<PathBuf>,
}

impl Api {
    pub fn has_tls(&self) -> bool {
        self.certificate.is_some() || !self.listen.0.ip().is_loopback()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [gateway]")]
pub struct Gateway {
    /// The upstream DNS servers. If empty, the system's resolvers are used.
    pub resolvers: Vec<Resolver>,
    /// PEM files of root certificates to trust for upstreams, in addition to the system's.
    pub extra_roots: Vec<PathBuf>,
    /// An HTTP proxy for all outgoing TCP.
    pub proxy: Option<ProxyUrl>,
    /// A file that holds `USER:PASSWORD`.
    pub proxy_credentials: Option<PathBuf>,
    /// Lets the proxy resolve names, for a network whose DNS cannot resolve internet names.
    pub proxy_resolves: bool,
    /// Names and addresses that are dialled without the proxy.
    pub direct_hosts: Vec<HostPattern>,
    pub direct_cidrs: Vec<Network>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [store]")]
pub struct Store {
    /// The PostgreSQL URL. The default store is SQLite in the state folder.
    pub url: Option<StoreUrl>,
    /// PEM files of root certificates to trust for PostgreSQL, in addition to the system's or the URL's.
    pub roots: Vec<PathBuf>,
}

#[derive(Debug, Clone, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [log]")]
pub struct Log {
    /// The oldest entries are deleted when the egress log exceeds this size.
    #[default(Size(500_000_000))]
    pub max_size: Size,
}

#[derive(Debug, Clone, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [host]")]
pub struct Host {
    pub first_uid: UidBlock,
    /// The total memory of the sandboxes that are in RAM. The default is nine tenths of the machine's memory.
    pub memory: Option<Size>,
    /// How long an `external` sandbox's hook may take. The default is a minute.
    pub hook_timeout: Option<Period>,
    /// How long after its last activity a stopped sandbox turns cold, and is evicted from the roles' memory.
    /// The default is an hour.
    pub shelve_after: Option<Period>,
    /// The folder of the `kernel` and `modules/` that boot an OCI image. The default is the base image's.
    pub kernel: Option<PathBuf>,
    /// How many snapshots of freshly booted VMs to keep, for new VMs to start from. With 0, every VM boots.
    #[default(16)]
    pub boot_snapshots: u16,
}

#[derive(Debug, Clone, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [images]")]
pub struct Images {
    /// The most that an image may have, both as it is downloaded and unpacked.
    #[default(Size(32 << 30))]
    pub max_size: Size,
    /// How long an image without a name is kept after a sandbox was last created from it.
    #[default(Period::Seconds(7 * 86_400))]
    pub keep_unused: Period,
}

#[derive(Debug, Clone, SmartDefault, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [reload]")]
pub struct Reload {
    /// How long a role's old process may keep serving its open connections after a reload.
    #[default(Period::Seconds(3600))]
    pub drain: Period,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Settings, String> {
        let document = Document { file: "p.toml".into(), text: text.into() };
        Settings::parse(&document, |path| Ok(Path::new("/etc/porthole").join(path)))
            .map_err(|diagnostic| diagnostic.to_string())
    }

    #[test]
    fn the_example_shows_the_defaults() {
        assert_eq!(parse(include_str!("../../examples/porthole.toml")), Ok(Settings::default()));
        assert_eq!(parse(""), Ok(Settings::default()));
    }

    #[test]
    fn relative_paths_start_at_the_settings_file() {
        let settings = parse("[gateway]\nextra_roots = ['ca.pem', '/ca.pem']").unwrap();
        assert_eq!(settings.gateway.extra_roots, [Path::new("/etc/porthole/ca.pem"), Path::new("/ca.pem")]);

        for (written, located) in [("a%20b.pem", "/etc/porthole/a b.pem"), ("system", "system")] {
            let settings = parse(&format!("store.url = 'postgres://me:a?b@db?sslrootcert={written}&port=1'"));
            let mut url = settings.unwrap().store.url.unwrap();
            assert_eq!(url.take_parameter("sslrootcert").unwrap(), located);
            assert_eq!(url.0.expose(), "postgres://me:a?b@db?port=1");
        }
    }

    #[test]
    fn a_byte_order_mark_and_crlf_change_nothing() {
        assert_eq!(parse("\u{feff}[edge]\r\nthreads = 2\r\n"), Ok(parse("[edge]\nthreads = 2").unwrap()));
    }

    #[test]
    fn an_error_has_file_line_and_what_was_expected() {
        for (text, expected) in [
            (
                "[edge]\n\ndomian = 'a.test'",
                "p.toml:3: unknown key `domian`; the nearest known one is `domain`",
            ),
            ("[gatway]", "p.toml:1: unknown key `gatway`; the nearest known one is `gateway`"),
            ("[api]\nlisten = 7070", "p.toml:2: invalid type: integer `7070`, expected an address and port"),
            ("[api]\nlisten = 'localhost:1'", "p.toml:2: expected an address and port"),
            ("[gateway]\nresolvers = [\n'::1',\n'dns',\n]", "p.toml:4: expected a resolver's address"),
            ("[gateway]\nresolvers = '::1'", "p.toml:2: invalid type: string \"::1\", expected a list"),
            ("[[edge.issuers]]\njwks = 'http://id.test/keys'", "p.toml:2: keys fetched from"),
            ("[edge]\ntoken_headers = ['Authorization']", "p.toml:2: \"Authorization\" belongs to the app"),
            ("[gateway]\nproxy = 'http://me:pw@proxy.test:1'", "p.toml:2: every role reads the settings"),
            ("[gateway]\nproxy = 'proxy.test'", "p.toml:2: expected a proxy's URL"),
            ("[host]\nfirst_uid = 0", "p.toml:2: expected a user id from 65536"),
            ("[store]\nurl = 'mysql://me:pw@db'", "p.toml:2: expected a URL that begins postgres://"),
            ("[telemetry]\ntrace_percent = 101", "p.toml:2: expected 0 to 100"),
            ("\n[cluster]\nroles = ['host']", "p.toml:2: a control or a host needs `address`"),
            ("[cluster]\naddress = '10.0.0.1'", "p.toml:1: a control in a cluster needs [store] url"),
            ("[cluster]\nroles = ['edge']\nmax_silence = '1s'", "p.toml:3: expected at least 5s"),
            ("[archive]\nfolder = 'here'", "p.toml:2: expected an absolute path"),
            ("[edge]\ndomain = 'a", "p.toml:2: "),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
