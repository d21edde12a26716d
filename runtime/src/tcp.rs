//! Accepts TCP connections, and limits how many each client may have open.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};

const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

/// The number of open connections of each client.
#[derive(Clone, Default)]
pub struct ConnectionCounts(Arc<Mutex<HashMap<IpAddr, u32>>>);

/// Counts as one of a client's connections until it is dropped.
pub struct ClientPermit(ConnectionCounts, IpAddr);

/// Accepts a connection, retrying on errors: they are all transient, such as running out of descriptors.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    let mut has_warned = false;
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(%error, "cannot accept a connection")
            }
            Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
        }
    }
}

impl ConnectionCounts {
    /// The key that identifies a client: its IPv4 address, or its IPv6 /64 prefix.
    pub fn client_key(address: IpAddr) -> IpAddr {
        match address.to_canonical() {
            // A client with one IPv6 address can usually use the whole /64.
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        }
    }

    /// Counts a new connection, or returns `None` if its client already has `limit` connections.
    pub fn admit(&self, address: IpAddr, limit: u32) -> Option<ClientPermit> {
        let client = Self::client_key(address);
        let mut counts = self.0.lock();
        let count = counts.get(&client).copied().unwrap_or(0);
        (count < limit).then(|| counts.insert(client, count + 1)).map(|_| ClientPermit(self.clone(), client))
    }
}

impl Drop for ClientPermit {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = self.0.0.lock().entry(self.1) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
