//! What one role knows of the cluster. It is kept on disk, and control keeps it current.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use porthole_config::Name;
use porthole_config::settings::{Cluster, MachineRole, Settings};
use porthole_runtime::tcp::{ClientPermit, ConnectionCounts};
use porthole_runtime::{StateDir, write_atomically};
use porthole_wire::cluster::{ClusterMembers, Member, MembershipUpdate, RoleIdentity};
use porthole_wire::{Role, Version};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_rustls::{client, server};

use crate::mtls;
use crate::mtls::Protocol;

const FILE: &str = "membership.json";
/// Connections that have shown no certificate yet, from addresses that are no member's.
const MAX_STRANGERS: usize = 1024;
const MAX_STRANGERS_OF_ONE_CLIENT: u32 = 16;

pub struct Membership {
    pub settings: Cluster,
    pub role: Role,
    path: PathBuf,
    known: watch::Sender<Known>,
    strangers: (ConnectionCounts, Arc<Semaphore>),
}

#[derive(Default)]
struct Known {
    membership_update: MembershipUpdate,
    /// Control has been silent for too long, so the roster may name machines that have been removed.
    is_stale: bool,
}

/// A role on another machine, by its certificate.
#[derive(Debug, Clone)]
pub struct Peer {
    /// Its id.
    pub machine: Name,
    pub role: Role,
}

pub struct Accepted {
    pub stream: server::TlsStream<TcpStream>,
    pub protocol: Protocol,
    pub version: Version,
    /// Whether it is still a member is for [`Membership::name_of`] to say.
    pub peer: Option<Peer>,
    /// For as long as one that has no certificate is listened to.
    pub place: Option<(ClientPermit, OwnedSemaphorePermit)>,
}

impl Membership {
    /// `None` outside a cluster. On the first machine a role starts with nothing, and is told by the control there.
    pub fn open(settings: &Settings, state: &StateDir, role: Role) -> io::Result<Option<Arc<Self>>> {
        let membership_update = Self::read(state, role)?;
        let Some(cluster) = settings.cluster.clone() else {
            return match membership_update.own_name() {
                Some(name) if name != Name::first_machine() => Err(io::Error::other(
                    "this state folder has joined a cluster, so the settings need [cluster]",
                )),
                _ => Ok(None),
            };
        };
        if membership_update.is_dismissed() {
            return Err(io::Error::other(
                "this machine has been removed from its cluster; run `porthole down`, and join again with an empty state folder",
            ));
        } else if membership_update.identity.is_none() && !cluster.roles.contains(&MachineRole::Control) {
            return Err(io::Error::other(
                "this machine has not joined a cluster in this role; run `porthole join` first",
            ));
        }
        let known = watch::Sender::new(Known { membership_update, is_stale: false });
        let strangers = (ConnectionCounts::default(), Arc::new(Semaphore::new(MAX_STRANGERS)));
        Ok(Some(Arc::new(Self {
            settings: cluster,
            role,
            path: state.of(role).join(FILE),
            known,
            strangers,
        })))
    }

    pub fn has_joined(state: &StateDir) -> io::Result<bool> {
        Self::machine_of(state).map(|machine| machine.is_some())
    }

    /// The id that any role of a state folder has been given.
    pub(super) fn machine_of(state: &StateDir) -> io::Result<Option<Name>> {
        let held =
            Role::ALL.into_iter().map(|role| Self::read(state, role)).collect::<io::Result<Vec<_>>>()?;
        Ok(held.into_iter().find_map(|membership_update| Some(membership_update.identity?.machine)))
    }

    fn read(state: &StateDir, role: Role) -> io::Result<MembershipUpdate> {
        let path = state.of(role).join(FILE);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(MembershipUpdate::default()),
            // serde's message could quote the key.
            text => serde_json::from_slice(&text?)
                .map_err(|_| io::Error::other(format!("{} is damaged", path.display()))),
        }
    }

    pub(super) fn write(
        state: &StateDir,
        role: Role,
        membership_update: &MembershipUpdate,
    ) -> io::Result<()> {
        write_atomically(&state.of(role).join(FILE), &serde_json::to_vec(membership_update)?)
    }

    /// It is in force even if it cannot be kept.
    pub fn adopt(&self, MembershipUpdate { identity, members }: MembershipUpdate) -> io::Result<()> {
        self.known.send_modify(|Known { membership_update, is_stale }| {
            *membership_update = MembershipUpdate {
                identity: identity.or(membership_update.identity.take()),
                members: members.or(membership_update.members.take()),
            };
            *is_stale = false;
        });
        let json = serde_json::to_vec(&self.known.borrow().membership_update)?;
        write_atomically(&self.path, &json)
    }

    /// Until control is next heard from.
    pub(crate) fn distrust(&self) {
        self.known.send_modify(|known| known.is_stale = true);
    }

    pub fn identity(&self) -> Option<RoleIdentity> {
        self.known.borrow().membership_update.identity.clone()
    }

    pub fn members(&self) -> ClusterMembers {
        self.known.borrow().membership_update.members.clone().unwrap_or_default()
    }

    /// This machine's.
    pub fn name(&self) -> Name {
        self.known.borrow().membership_update.own_name().unwrap_or_else(Name::first_machine)
    }

    pub fn is_dismissed(&self) -> bool {
        self.known.borrow().membership_update.is_dismissed()
    }

    /// The name of a peer's machine, for as long as that has the peer's role.
    pub fn name_of(&self, peer: &Peer) -> Option<Name> {
        self.known.borrow().name_of(peer)
    }

    /// Ready when [`Membership::name_of`] has no answer any more.
    pub async fn parting_with(&self, peer: &Peer) {
        let _ = self.known.subscribe().wait_for(|known| known.name_of(peer).is_none()).await;
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<Accepted> {
        let (address, (clients, all)) = (stream.peer_addr()?.ip(), &self.strangers);
        let is_there =
            |member: &Member| member.tunnel.or(member.control).is_some_and(|own| own.ip() == address);
        let place = || {
            clients.admit(address, MAX_STRANGERS_OF_ONE_CLIENT).zip(Arc::clone(all).try_acquire_owned().ok())
        };
        let place = if self.members().iter().any(is_there) {
            None
        } else {
            Some(place().ok_or(ErrorKind::ResourceBusy)?)
        };
        let stream = mtls::accept(&self.require_identity()?, stream).await?;
        let tls = stream.get_ref().1;
        let (protocol, version) = Protocol::negotiated(tls.alpn_protocol())?;
        let peer = tls.peer_certificates().and_then(|chain| mtls::holder_of(chain.first()?));
        let peer = peer.map(|(machine, role)| Peer { machine, role });
        let place = place.filter(|_| peer.is_none());
        Ok(Accepted { protocol, version, peer, stream, place })
    }

    pub async fn connect(
        &self,
        member: &Member,
        protocol: Protocol,
    ) -> io::Result<(client::TlsStream<TcpStream>, Version)> {
        let (role, address) = match protocol {
            Protocol::Tunnel => (Role::Tunnel, member.tunnel),
            _ => (Role::Control, member.control),
        };
        let server = (address.ok_or(ErrorKind::AddrNotAvailable)?, mtls::name_of(Some(&member.id), role));
        let own = self.require_identity()?;
        mtls::connect(&own.root, Some(&own), server, protocol).await
    }

    /// Only the one that is in office takes a connection.
    pub async fn connect_to_control(
        &self,
        protocol: Protocol,
    ) -> io::Result<(client::TlsStream<TcpStream>, Version)> {
        let members = self.members();
        let attempts = members.iter().filter(|member| member.control.is_some());
        let attempts = Vec::from_iter(attempts.map(|member| Box::pin(self.connect(member, protocol))));
        if attempts.is_empty() {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        futures_util::future::select_ok(attempts).await.map(|(connected, _)| connected)
    }

    fn require_identity(&self) -> io::Result<RoleIdentity> {
        self.identity().ok_or_else(|| io::Error::other("this role has no certificate yet"))
    }
}

impl Known {
    fn name_of(&self, Peer { machine, role }: &Peer) -> Option<Name> {
        let member = self
            .membership_update
            .member(machine)
            .filter(|member| member.duties.contains(&role.machine_role()));
        member.filter(|_| !self.is_stale).map(|member| member.name.clone())
    }
}
