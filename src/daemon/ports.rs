//! The roles' listening sockets. The supervisor holds them open, so that connections queue while a role restarts.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use porthole_config::settings::{Listen, Settings};
use porthole_edge::{Listeners, QuicSocket};
use porthole_wire::Role;
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};

use super::inherited_fd::InheritedFd;
use super::state_dir::retry_briefly;

const KEEPALIVE_AFTER: Duration = Duration::from_secs(120);
const BACKLOG: i32 = 4096;

#[derive(Serialize, Deserialize)]
pub(super) struct Ports(Vec<Port>);

#[derive(Serialize, Deserialize)]
struct Port {
    service: Service,
    address: SocketAddr,
    socket: InheritedFd,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Service {
    Api,
    Https,
    Http,
    Ssh,
    /// One of HTTP/3's `SO_REUSEPORT` sockets, by index. Each edge process serves one of these sockets.
    Quic(u8),
    /// Control's listener for the other machines of a cluster.
    #[serde(rename = "Members")]
    Cluster,
    Tunnel,
}

impl Ports {
    /// Binds the sockets that `roles` need. A socket that `previous` has at the same address is reused.
    pub(super) fn bind(settings: &Settings, roles: &[Role], previous: Option<&Self>) -> Result<Self> {
        let previous = previous.unwrap_or(const { &Self(Vec::new()) });
        let (edge, mut ports) = (&settings.edge, Vec::new());
        let mut wanted = vec![
            (Service::Api, settings.api.listen, "[api] listen"),
            (Service::Https, edge.https, "[edge] https"),
            (Service::Http, edge.http, "[edge] http"),
            (Service::Ssh, edge.ssh, "[edge] ssh"),
        ];
        if let Some(cluster) = &settings.cluster {
            let (control, tunnel) = (cluster.control().map(Listen), cluster.tunnel().map(Listen));
            wanted.extend(control.map(|listen| (Service::Cluster, listen, "[cluster] control_port")));
            wanted.extend(tunnel.map(|listen| (Service::Tunnel, listen, "[cluster] tunnel_port")));
        }
        wanted.retain(|(service, ..)| roles.contains(&service.role()));
        for (service, Listen(address), key) in wanted {
            ports.push(previous.reuse_or_bind(service, address, key)?);
        }
        if edge.http3 && roles.contains(&Role::Edge) {
            let https = edge.https;
            let in_use = format!(
                "cannot listen on {https} over UDP; free that port, wait for an old edge to finish draining, or set [edge] http3 = false"
            );
            ports.extend(previous.reuse_or_bind_quic(https.0).context(in_use)?);
        }
        Ok(Self(ports))
    }

    /// Duplicates the sockets that one process of `role` gets.
    pub(super) fn duplicate_for(&self, role: Role, quic_index: u8) -> io::Result<Self> {
        let is_wanted = |port: &&Port| match port.service {
            Service::Quic(number) if number != quic_index => false,
            service => service.role() == role,
        };
        self.0.iter().filter(is_wanted).map(Port::duplicate).collect::<io::Result<_>>().map(Self)
    }

    /// Accepts and closes the connections queued for `role`, so that clients do not hang while the role is down.
    pub(super) fn close_queued(&self, role: Role) {
        for port in self.0.iter().filter(|port| port.service.role() == role) {
            (0..BACKLOG).map_while(|_| rustix::net::accept(&port.socket).ok()).for_each(drop);
        }
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = &InheritedFd> {
        self.0.iter().map(|port| &port.socket)
    }

    /// Returns the API's listener and, in a cluster, the listener for other machines.
    pub(super) fn into_control(mut self) -> Result<(TcpListener, Option<TcpListener>)> {
        Ok((self.take(Service::Api)?, self.take(Service::Cluster).ok()))
    }

    pub(super) fn into_tunnel(mut self) -> Result<TcpListener> {
        self.take(Service::Tunnel)
    }

    pub(super) fn into_edge(mut self) -> Result<Listeners> {
        let (https, http, ssh) =
            (self.take(Service::Https)?, self.take(Service::Http)?, self.take(Service::Ssh)?);
        let quic = self.0.into_iter().find_map(|port| match port.service {
            Service::Quic(number) => Some(QuicSocket { number, socket: port.socket.0.into() }),
            _ => None,
        });
        Ok(Listeners { https, http, ssh, quic })
    }

    fn take(&mut self, service: Service) -> Result<TcpListener> {
        let position =
            self.0.iter().position(|port| port.service == service).context("a listener is missing")?;
        Ok(self.0.remove(position).socket.0.into())
    }

    /// `key` names the setting that gives `address`.
    fn reuse_or_bind(&self, service: Service, address: SocketAddr, key: &str) -> Result<Port> {
        if let Some(port) = self.0.iter().find(|port| (port.service, port.address) == (service, address)) {
            return Ok(port.duplicate()?);
        }
        let failure = || match self.0.iter().any(|own| own.address.port() == address.port()) {
            true => format!(
                "Porthole itself already uses the port of {address}; this change of {key} takes a restart"
            ),
            false => format!("cannot listen on {address}; free that port, or set {key} to another"),
        };
        Ok(Port { service, address, socket: listen(address).with_context(failure)? })
    }

    fn reuse_or_bind_quic(&self, address: SocketAddr) -> io::Result<Vec<Port>> {
        let kept =
            self.0.iter().filter(|port| matches!(port.service, Service::Quic(_)) && port.address == address);
        if kept.clone().next().is_some() {
            return kept.map(Port::duplicate).collect();
        }
        let sockets = retry_briefly(ErrorKind::AddrInUse, || QuicSocket::bind_all(address))?;
        let to_port = |(socket, number): (UdpSocket, u8)| Port {
            service: Service::Quic(number),
            address,
            socket: InheritedFd(socket.into()),
        };
        Ok(sockets.into_iter().zip(0..).map(to_port).collect())
    }
}

impl Port {
    fn duplicate(&self) -> io::Result<Self> {
        Ok(Self { socket: self.socket.duplicate()?, ..*self })
    }
}

impl Service {
    fn role(self) -> Role {
        match self {
            Self::Api | Self::Cluster => Role::Control,
            Self::Tunnel => Role::Tunnel,
            Self::Https | Self::Http | Self::Ssh | Self::Quic(_) => Role::Edge,
        }
    }
}

/// Default settings with ports that are free, for a temporary installation that may run beside a real one.
pub(crate) fn settings_with_free_ports() -> Result<Settings> {
    with_free_ports(true)
}

/// The default settings, but with ports that the kernel has chosen.
pub(crate) fn settings_with_any_ports() -> Result<Settings> {
    with_free_ports(false)
}

fn with_free_ports(prefers_defaults: bool) -> Result<Settings> {
    let mut settings = Settings::default();
    // Each socket stays bound until all ports are chosen, so that no port is chosen twice.
    let mut reserved = Vec::new();
    let Settings { edge, api, .. } = &mut settings;
    for listen in [&mut edge.https, &mut edge.http, &mut edge.ssh, &mut api.listen] {
        let bind = |address: SocketAddr| {
            TcpListener::bind(address).and_then(|tcp| Ok((UdpSocket::bind(tcp.local_addr()?)?, tcp)))
        };
        // The UDP port with the number of a free TCP port may be taken, so there are several tries.
        let any = [SocketAddr::from((Ipv4Addr::LOCALHOST, 0)); 8];
        let sockets = prefers_defaults
            .then_some(listen.0)
            .into_iter()
            .chain(any)
            .find_map(|address| bind(address).ok());
        let sockets = sockets.context("cannot find a free port")?;
        *listen = Listen(sockets.1.local_addr()?);
        reserved.push(sockets);
    }
    Ok(settings)
}

fn listen(address: SocketAddr) -> io::Result<InheritedFd> {
    let listener = retry_briefly(ErrorKind::AddrInUse, || TcpListener::bind(address))?;
    listener.set_nonblocking(true)?;
    rustix::net::listen(&listener, BACKLOG)?;
    // Accepted connections inherit these options. Keepalive closes connections whose client has vanished.
    sockopt::set_tcp_nodelay(&listener, true)?;
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, KEEPALIVE_AFTER)?;
    Ok(InheritedFd(listener.into()))
}
