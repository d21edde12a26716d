//! The settings for connecting to PostgreSQL.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use porthole_config::address::is_this_machine;
use porthole_config::settings;
use porthole_runtime::tls;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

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
        // The client always verifies certificates, and knows that mode only as `require`.
        let url = url.0.expose().replace("sslmode=verify-full", "sslmode=require");
        let mut config: Config = url.parse().context("[store] url is wrong")?;
        let is_local = |host: &Host| match host {
            Host::Tcp(host) => is_this_machine(host),
            Host::Unix(_) => true,
        };
        let is_local =
            config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
        // With `prefer`, an attacker on the path could turn TLS off.
        if config.get_ssl_mode() == SslMode::Prefer {
            config.ssl_mode(if is_local { SslMode::Disable } else { SslMode::Require });
        }
        config.application_name("porthole").target_session_attrs(TargetSessionAttrs::ReadWrite);
        config.connect_timeout(NETWORK_TIMEOUT).tcp_user_timeout(NETWORK_TIMEOUT);
        config.keepalives_idle(NETWORK_TIMEOUT).keepalives_interval(NETWORK_TIMEOUT);
        let tls = MakeRustlsConnect::new(tls::client_config(tls::roots_with(&settings.roots)?));
        Ok(Some(Self { config, tls, is_contested: false }))
    }
}
