//! Takes connections, and counts them by client.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};

const PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Default)]
pub struct ConnectionCounts(Arc<Mutex<HashMap<IpAddr, u32>>>);

/// One of a client's, until it is dropped.
pub struct ClientPermit(ConnectionCounts, IpAddr);

/// Waits out errors, such as a lack of descriptors, since each of them passes.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    let mut has_warned = false;
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(%error, "cannot accept a connection")
            }
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
}

impl ConnectionCounts {
    /// The same for all addresses of one client.
    pub fn client_at(address: IpAddr) -> IpAddr {
        match address.to_canonical() {
            // Whoever has one address has its whole /64.
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        }
    }

    pub fn admit(&self, address: IpAddr, limit: u32) -> Option<ClientPermit> {
        let client = Self::client_at(address);
        let mut counts = self.lock();
        let count = counts.get(&client).copied().unwrap_or(0);
        (count < limit).then(|| counts.insert(client, count + 1)).map(|_| ClientPermit(self.clone(), client))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<IpAddr, u32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for ClientPermit {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = self.0.lock().entry(self.1) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
