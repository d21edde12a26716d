//! The listening sockets. The supervisor holds them, so that callers wait while a role is replaced.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use porthole_config::settings::{Listen, Settings};
use porthole_edge::{Lane, Listeners};
use porthole_wire::Role;
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};

use super::descriptor::Descriptor;
use super::state::patiently;

const KEEPALIVE_AFTER: Duration = Duration::from_secs(120);
const BACKLOG: i32 = 4096;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Ports(Vec<Port>);

#[derive(Serialize, Deserialize)]
struct Port {
    service: Service,
    address: SocketAddr,
    socket: Descriptor,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Service {
    Api,
    Https,
    Http,
    Ssh,
    /// One lane of it.
    Quic(u8),
    /// These two are for the other machines of a cluster.
    Members,
    Tunnel,
}

impl Ports {
    /// Those of `roles`. What `former` has at the same address is shared with it.
    pub(super) fn bind(settings: &Settings, roles: &[Role], former: &Self) -> Result<Self> {
        let (edge, mut ports) = (&settings.edge, Vec::new());
        let wanted = [
            (Service::Api, settings.api.listen, "[api] listen"),
            (Service::Https, edge.https, "[edge] https"),
            (Service::Http, edge.http, "[edge] http"),
            (Service::Ssh, edge.ssh, "[edge] ssh"),
        ];
        let for_cluster = settings.cluster.iter().flat_map(|cluster| {
            let control = cluster
                .control()
                .map(|address| (Service::Members, Listen(address), "[cluster] control_port"));
            control.into_iter().chain(
                cluster.tunnel().map(|address| (Service::Tunnel, Listen(address), "[cluster] tunnel_port")),
            )
        });
        for (service, Listen(address), key) in
            wanted.into_iter().chain(for_cluster).filter(|(service, ..)| roles.contains(&service.role()))
        {
            let socket = match former.0.iter().find(|port| (port.service, port.address) == (service, address))
            {
                Some(port) => port.socket.duplicate()?,
                None => listen(address).with_context(|| {
                    match former.0.iter().any(|own| own.address.port() == address.port()) {
                        true => format!(
                            "Porthole itself has the port of {address}; this change of {key} takes a restart"
                        ),
                        false => {
                            format!("cannot listen on {address}; free that port, or set {key} to another")
                        }
                    }
                })?,
            };
            ports.push(Port { service, address, socket });
        }
        if edge.http3 && roles.contains(&Role::Edge) {
            ports.extend(former.lanes_at(edge.https.0).with_context(|| {
format!("cannot listen on {} over UDP; free that port, wait until an edge that a reload left there has ended, or set [edge] http3 = false",
                    edge.https
                )
            })?);
        }
        Ok(Self(ports))
    }

    pub(super) fn share_of(&self, role: Role, lane: u8) -> io::Result<Self> {
        let is_its = |port: &&Port| match port.service {
            Service::Quic(number) if number != lane => false,
            service => service.role() == role,
        };
        self.0.iter().filter(is_its).map(Port::duplicate).collect::<io::Result<_>>().map(Self)
    }

    /// Hangs up on those who are waiting for a role that will not come soon.
    pub(super) fn turn_away(&self, role: Role) {
        for port in self.0.iter().filter(|port| port.service.role() == role) {
            (0..BACKLOG).map_while(|_| rustix::net::accept(&port.socket).ok()).for_each(drop);
        }
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        self.0.iter().map(|port| &port.socket)
    }

    /// The API's, and in a cluster that for the other machines.
    pub(super) fn of_control(mut self) -> Result<(TcpListener, Option<TcpListener>)> {
        Ok((self.take(Service::Api)?, self.take(Service::Members).ok()))
    }

    pub(super) fn of_tunnel(mut self) -> Result<TcpListener> {
        self.take(Service::Tunnel)
    }

    pub(super) fn of_edge(mut self) -> Result<Listeners> {
        let (https, http, ssh) =
            (self.take(Service::Https)?, self.take(Service::Http)?, self.take(Service::Ssh)?);
        let quic = self.0.into_iter().find_map(|port| match port.service {
            Service::Quic(number) => Some(Lane { number, socket: port.socket.0.into() }),
            _ => None,
        });
        Ok(Listeners { https, http, ssh, quic })
    }

    fn take(&mut self, service: Service) -> Result<TcpListener> {
        let position =
            self.0.iter().position(|port| port.service == service).context("a listener is missing")?;
        Ok(self.0.remove(position).socket.0.into())
    }

    fn lanes_at(&self, address: SocketAddr) -> io::Result<Vec<Port>> {
        let kept =
            self.0.iter().filter(|port| matches!(port.service, Service::Quic(_)) && port.address == address);
        if kept.clone().next().is_some() {
            return kept.map(Port::duplicate).collect();
        }
        let sockets = patiently(ErrorKind::AddrInUse, || Lane::bind_all(address))?;
        let lane = |(socket, number): (std::net::UdpSocket, u8)| Port {
            service: Service::Quic(number),
            address,
            socket: Descriptor(socket.into()),
        };
        Ok(sockets.into_iter().zip(0..).map(lane).collect())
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
            Self::Api | Self::Members => Role::Control,
            Self::Tunnel => Role::Tunnel,
            Self::Https | Self::Http | Self::Ssh | Self::Quic(_) => Role::Edge,
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<Descriptor> {
    let listener = patiently(ErrorKind::AddrInUse, || TcpListener::bind(address))?;
    listener.set_nonblocking(true)?;
    rustix::net::listen(&listener, BACKLOG)?;
    // Each connection inherits these. Callers who vanish must not hold theirs for ever.
    sockopt::set_tcp_nodelay(&listener, true)?;
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, KEEPALIVE_AFTER)?;
    Ok(Descriptor(listener.into()))
}
