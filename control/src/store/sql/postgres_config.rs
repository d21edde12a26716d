//! The settings for connecting to PostgreSQL.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use porthole_config::address::is_this_machine;
use porthole_config::settings;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::postgres_tls::Security;

/// Limits connecting, and waiting for a TCP acknowledgement. It is short because every API call waits meanwhile.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct PostgresConfig {
    pub(super) config: Config,
    pub(super) tls: MakeRustlsConnect,
    /// Whether standbys may be waiting for the leader's lock. A leader that loses its connection then must not
    /// reconnect.
    pub(crate) is_contested: bool,
}

impl PostgresConfig {
    /// Reads the root certificates, so call this before dropping privileges. Returns `None` if the store is in
    /// SQLite.
    pub(crate) fn of(settings: &settings::Store) -> anyhow::Result<Option<Self>> {
        let Some(url) = &settings.url else { return Ok(None) };
        // `tokio_postgres` knows neither `sslrootcert` nor the modes that verify.
        let mut url = url.clone();
        let (mode, root_file) = (url.take_parameter("sslmode"), url.take_parameter("sslrootcert"));
        let mut config: Config = url.0.expose().parse().context("[store] url is wrong")?;
        let is_local = |host: &Host| match host {
            Host::Tcp(host) => is_this_machine(host),
            Host::Unix(_) => true,
        };
        let is_local =
            config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
        let security = Security::choose(mode.as_deref(), root_file.as_deref(), &settings.roots, is_local)?;
        config.ssl_mode(if security == Security::Plain { SslMode::Disable } else { SslMode::Require });
        config.application_name("porthole").target_session_attrs(TargetSessionAttrs::ReadWrite);
        config.connect_timeout(NETWORK_TIMEOUT).tcp_user_timeout(NETWORK_TIMEOUT);
        config.keepalives_idle(NETWORK_TIMEOUT).keepalives_interval(NETWORK_TIMEOUT);
        let tls = MakeRustlsConnect::new(security.client_config()?);
        Ok(Some(Self { config, tls, is_contested: false }))
    }
}
