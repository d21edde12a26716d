//! A role's view of its cluster: its own identity and the list of members. The role stores both on disk, and control
//! keeps them up to date. Connections between machines are authenticated against them.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use aws_lc_rs::digest::{SHA256, digest};
use porthole_config::settings::{Cluster, MachineRole, Settings};
use porthole_config::{Digest, Name};
use porthole_runtime::tcp::{ClientPermit, ConnectionCounts};
use porthole_runtime::{StateDir, write_atomically};
use porthole_wire::cluster::{ClusterMembers, Member, MembershipUpdate, RoleIdentity};
use porthole_wire::{Role, Version};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_rustls::server;

use crate::mtls::{self, Connected, Protocol};

const FILE: &str = "membership.json";
/// Limits on unauthenticated connections, in all and for each client. Connections from a member's address are exempt.
const MAX_UNAUTHENTICATED: usize = 1024;
const MAX_UNAUTHENTICATED_PER_CLIENT: u32 = 16;

pub struct Membership {
    pub settings: Cluster,
    pub role: Role,
    path: PathBuf,
    view: watch::Sender<View>,
    unauthenticated: (ConnectionCounts, Arc<Semaphore>),
}

#[derive(Default)]
struct View {
    stored: MembershipUpdate,
    /// Set when control has been silent for `max_silence`, since the member list may then include removed machines.
    is_stale: bool,
    /// Of `stored.members`.
    members_digest: OnceLock<Option<Digest>>,
}

/// A role on another machine, as its certificate identifies it.
#[derive(Debug, Clone)]
pub struct Peer {
    /// The machine's id.
    pub machine: Name,
    pub role: Role,
}

/// An incoming connection from another machine, after the TLS handshake.
pub struct Accepted {
    pub stream: server::TlsStream<TcpStream>,
    pub protocol: Protocol,
    pub version: Version,
    /// `None` if the client sent no certificate. Use [`Membership::name_of`] to check that the peer is still a member.
    pub peer: Option<Peer>,
    /// Counts a client without a certificate against the limits on unauthenticated connections. Hold it while serving
    /// that client.
    pub place: Option<(ClientPermit, OwnedSemaphorePermit)>,
}

impl Membership {
    /// Reads the role's stored membership, or returns `None` outside a cluster. On a cluster's first machine a role
    /// starts without an identity, and gets one from the local control.
    pub fn open(settings: &Settings, state: &StateDir, role: Role) -> io::Result<Option<Arc<Self>>> {
        let stored = Self::read(state, role)?;
        let Some(cluster) = settings.cluster.clone() else {
            return match stored.own_name() {
                Some(name) if name != Name::first_machine() => Err(io::Error::other(
                    "this state folder has joined a cluster, so the settings need [cluster]",
                )),
                _ => Ok(None),
            };
        };
        if stored.is_removed() {
            return Err(io::Error::other(
                "this machine has been removed from its cluster; run `porthole down`, and join again with an empty state folder",
            ));
        } else if stored.identity.is_none() && !cluster.roles.contains(&MachineRole::Control) {
            return Err(io::Error::other(
                "this machine has not joined a cluster in this role; run `porthole join` first",
            ));
        }
        let view = watch::Sender::new(View { stored, ..View::default() });
        let unauthenticated = (ConnectionCounts::default(), Arc::new(Semaphore::new(MAX_UNAUTHENTICATED)));
        let path = state.of(role).join(FILE);
        Ok(Some(Arc::new(Self { settings: cluster, role, path, view, unauthenticated })))
    }

    pub fn has_joined(state: &StateDir) -> io::Result<bool> {
        Self::machine_of(state).map(|machine| machine.is_some())
    }

    /// This machine's id, from the stored identity of any of its roles.
    pub(super) fn machine_of(state: &StateDir) -> io::Result<Option<Name>> {
        let all_roles =
            Role::ALL.into_iter().map(|role| Self::read(state, role)).collect::<io::Result<Vec<_>>>()?;
        Ok(all_roles.into_iter().find_map(|stored| Some(stored.identity?.machine)))
    }

    fn read(state: &StateDir, role: Role) -> io::Result<MembershipUpdate> {
        let path = state.of(role).join(FILE);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(MembershipUpdate::default()),
            // serde's error is discarded, because it could quote the private key.
            text => serde_json::from_slice(&text?)
                .map_err(|_| io::Error::other(format!("{} is damaged", path.display()))),
        }
    }

    pub(super) fn write(state: &StateDir, role: Role, stored: &MembershipUpdate) -> io::Result<()> {
        write_atomically(&state.of(role).join(FILE), &serde_json::to_vec(stored)?)
    }

    /// Applies an update from control and stores it. The update takes effect even if storing it fails.
    pub fn adopt(&self, MembershipUpdate { identity, members }: MembershipUpdate) -> io::Result<()> {
        self.view.send_modify(|View { stored, is_stale, members_digest }| {
            if members.is_some() {
                members_digest.take();
            }
            stored.identity = identity.or(stored.identity.take());
            stored.members = members.or(stored.members.take());
            *is_stale = false;
        });
        let json = serde_json::to_vec(&self.view.borrow().stored)?;
        write_atomically(&self.path, &json)
    }

    /// Stops accepting any peer as a member, until the next update from control.
    pub(crate) fn mark_stale(&self) {
        self.view.send_modify(|view| view.is_stale = true);
    }

    pub fn identity(&self) -> Option<RoleIdentity> {
        self.view.borrow().stored.identity.clone()
    }

    pub fn members(&self) -> ClusterMembers {
        self.view.borrow().stored.members.clone().unwrap_or_default()
    }

    pub fn members_digest(&self) -> Option<Digest> {
        let View { stored, members_digest, .. } = &*self.view.borrow();
        let json = || serde_json::to_vec(stored.members.as_ref()?).ok();
        members_digest.get_or_init(|| Some(Digest::from_sha256(digest(&SHA256, &json()?).as_ref()))).clone()
    }

    /// This machine's name.
    pub fn name(&self) -> Name {
        self.view.borrow().stored.own_name().unwrap_or_else(Name::first_machine)
    }

    /// Whether this machine has been removed from the cluster.
    pub fn is_removed(&self) -> bool {
        self.view.borrow().stored.is_removed()
    }

    /// The name of a peer's machine. `None` if the machine is not a member, no longer runs the peer's role, or the
    /// member list is stale.
    pub fn name_of(&self, peer: &Peer) -> Option<Name> {
        self.view.borrow().name_of(peer)
    }

    /// Waits until `peer` is no longer accepted as a member, which is when [`Membership::name_of`] returns `None`.
    pub async fn wait_until_removed(&self, peer: &Peer) {
        let _ = self.view.subscribe().wait_for(|view| view.name_of(peer).is_none()).await;
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<Accepted> {
        self.accept_as(stream, false).await
    }

    /// Accepts only [`Protocol::Log`].
    pub async fn accept_as_standby(&self, stream: TcpStream) -> io::Result<Accepted> {
        self.accept_as(stream, true).await
    }

    async fn accept_as(&self, stream: TcpStream, is_standby: bool) -> io::Result<Accepted> {
        let (address, (clients, all)) = (stream.peer_addr()?.ip(), &self.unauthenticated);
        let has_address =
            |member: &Member| member.tunnel.or(member.control).is_some_and(|own| own.ip() == address);
        let mut place = None;
        if !self.members().iter().any(has_address) {
            let for_client = clients.admit(address, MAX_UNAUTHENTICATED_PER_CLIENT);
            let overall = Arc::clone(all).try_acquire_owned().ok();
            place = Some(for_client.zip(overall).ok_or(ErrorKind::ResourceBusy)?);
        }
        let stream = mtls::accept(&self.require_identity()?, stream, is_standby).await?;
        let tls = stream.get_ref().1;
        let (protocol, version) = Protocol::negotiated(tls.alpn_protocol())?;
        let peer = tls.peer_certificates().and_then(|chain| mtls::identity_of(chain.first()?));
        let peer = peer.map(|(machine, role)| Peer { machine, role });
        let place = place.filter(|_| peer.is_none());
        Ok(Accepted { protocol, version, peer, stream, place })
    }

    pub async fn connect(&self, member: &Member, protocol: Protocol) -> io::Result<Connected> {
        let (role, address) = match protocol {
            Protocol::Tunnel => (Role::Tunnel, member.tunnel),
            _ => (Role::Control, member.control),
        };
        let server = (address.ok_or(ErrorKind::AddrNotAvailable)?, mtls::dns_name(Some(&member.id), role));
        let own = self.require_identity()?;
        mtls::connect(&own.root, Some(&own), server, protocol).await
    }

    /// Connects to the leader by trying all controls at once: only the leader accepts `protocol`.
    pub async fn connect_to_control(&self, protocol: Protocol) -> io::Result<Connected> {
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

impl View {
    fn name_of(&self, Peer { machine, role }: &Peer) -> Option<Name> {
        let member = self.stored.member(machine).filter(|member| member.roles.contains(&role.machine_role()));
        member.filter(|_| !self.is_stale).map(|member| member.name.clone())
    }
}
