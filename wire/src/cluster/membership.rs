//! What one role knows of the cluster. It is kept on disk, and control keeps it current.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use porthole_config::Name;
use porthole_config::settings::{Cluster, Duty, Settings};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_rustls::{client, server};

use super::papers::{self, Papers, Protocol};
use super::{Member, Roster, Standing};
use crate::{Clients, Place, Role, StateDir, Version, write_atomically};

const FILE: &str = "membership.json";
/// Connections that have shown no certificate yet, from addresses that are no member's.
const MAX_STRANGERS: usize = 1024;
const MAX_STRANGERS_OF_ONE_CLIENT: u32 = 16;

pub struct Membership {
    pub settings: Cluster,
    pub role: Role,
    path: PathBuf,
    known: watch::Sender<Known>,
    strangers: (Clients, Arc<Semaphore>),
}

#[derive(Default)]
struct Known {
    standing: Standing,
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
    pub place: Option<(Place, OwnedSemaphorePermit)>,
}

impl Membership {
    /// `None` outside a cluster. On the first machine a role starts with nothing, and is told by the control there.
    pub fn open(settings: &Settings, state: &StateDir, role: Role) -> io::Result<Option<Arc<Self>>> {
        let standing = Self::read(state, role)?;
        let Some(cluster) = settings.cluster.clone() else {
            return match standing.own_name() {
                Some(name) if name != Name::first_machine() => Err(io::Error::other(
                    "this state folder has joined a cluster, so the settings need [cluster]",
                )),
                _ => Ok(None),
            };
        };
        if standing.is_dismissed() {
            return Err(io::Error::other(
                "this machine has been removed from its cluster; run `porthole down`, and join again with an empty state folder",
            ));
        } else if standing.papers.is_none() && !cluster.roles.contains(&Duty::Control) {
            return Err(io::Error::other(
                "this machine has not joined a cluster in this role; run `porthole join` first",
            ));
        }
        let known = watch::Sender::new(Known { standing, is_stale: false });
        let strangers = (Clients::default(), Arc::new(Semaphore::new(MAX_STRANGERS)));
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
        Ok(held.into_iter().find_map(|standing| Some(standing.papers?.machine)))
    }

    fn read(state: &StateDir, role: Role) -> io::Result<Standing> {
        let path = state.of(role).join(FILE);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Standing::default()),
            // serde's message could quote the key.
            text => serde_json::from_slice(&text?)
                .map_err(|_| io::Error::other(format!("{} is damaged", path.display()))),
        }
    }

    pub(super) fn write(state: &StateDir, role: Role, standing: &Standing) -> io::Result<()> {
        write_atomically(&state.of(role).join(FILE), &serde_json::to_vec(standing)?)
    }

    /// It is in force even if it cannot be kept.
    pub fn adopt(&self, Standing { papers, roster }: Standing) -> io::Result<()> {
        self.known.send_modify(|Known { standing, is_stale }| {
            *standing = Standing {
                papers: papers.or(standing.papers.take()),
                roster: roster.or(standing.roster.take()),
            };
            *is_stale = false;
        });
        let json = serde_json::to_vec(&self.known.borrow().standing)?;
        write_atomically(&self.path, &json)
    }

    /// Until control is next heard from.
    pub(crate) fn distrust(&self) {
        self.known.send_modify(|known| known.is_stale = true);
    }

    pub fn papers(&self) -> Option<Papers> {
        self.known.borrow().standing.papers.clone()
    }

    pub fn roster(&self) -> Roster {
        self.known.borrow().standing.roster.clone().unwrap_or_default()
    }

    /// This machine's.
    pub fn name(&self) -> Name {
        self.known.borrow().standing.own_name().unwrap_or_else(Name::first_machine)
    }

    pub fn is_dismissed(&self) -> bool {
        self.known.borrow().standing.is_dismissed()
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
        let place = if self.roster().iter().any(is_there) {
            None
        } else {
            Some(place().ok_or(ErrorKind::ResourceBusy)?)
        };
        let stream = self.require_papers()?.accept(stream).await?;
        let tls = stream.get_ref().1;
        let (protocol, version) = Protocol::negotiated(tls.alpn_protocol())?;
        let peer = tls.peer_certificates().and_then(|chain| papers::holder_of(chain.first()?));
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
        let server = (address.ok_or(ErrorKind::AddrNotAvailable)?, papers::name_of(Some(&member.id), role));
        let own = self.require_papers()?;
        papers::connect(&own.root, Some(&own), server, protocol).await
    }

    /// Only the one that is in office takes a connection.
    pub async fn connect_to_control(
        &self,
        protocol: Protocol,
    ) -> io::Result<(client::TlsStream<TcpStream>, Version)> {
        let roster = self.roster();
        let attempts = roster.iter().filter(|member| member.control.is_some());
        let attempts = Vec::from_iter(attempts.map(|member| Box::pin(self.connect(member, protocol))));
        if attempts.is_empty() {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        futures_util::future::select_ok(attempts).await.map(|(connected, _)| connected)
    }

    fn require_papers(&self) -> io::Result<Papers> {
        self.papers().ok_or_else(|| io::Error::other("this role has no certificate yet"))
    }
}

impl Known {
    fn name_of(&self, Peer { machine, role }: &Peer) -> Option<Name> {
        let member = self.standing.member(machine).filter(|member| member.duties.contains(&role.duty()));
        member.filter(|_| !self.is_stale).map(|member| member.name.clone())
    }
}

impl Standing {
    fn member(&self, id: &Name) -> Option<&Member> {
        self.roster.as_ref()?.iter().find(|member| member.id == *id)
    }

    fn own_name(&self) -> Option<Name> {
        self.member(&self.papers.as_ref()?.machine).map(|member| member.name.clone())
    }

    fn is_dismissed(&self) -> bool {
        self.papers.is_some() && self.own_name().is_none()
    }
}
