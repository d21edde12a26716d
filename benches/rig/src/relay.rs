//! `rig relay`: the baseline proxy, called "floor" in the results. Terminates TLS and copies bytes without parsing.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use tokio::io::copy_bidirectional_with_sizes;

use crate::{net, tls};

/// Terminate TLS, and relay each connection to the origin.
#[derive(clap::Args)]
pub(crate) struct Relay {
    listen: SocketAddr,
    origin: SocketAddr,
    /// A certificate and its key.
    identity: PathBuf,
}

impl Relay {
    pub(crate) async fn serve(self) -> Result<()> {
        let (listener, tls) = (net::listen(self.listen)?, tls::acceptor(&self.identity)?);
        loop {
            let visitor = tls.accept(listener.accept().await?.0);
            tokio::spawn(async move {
                let (mut visitor, mut origin) = (visitor.await?, net::connect(self.origin).await?);
                anyhow::Ok(copy_bidirectional_with_sizes(&mut visitor, &mut origin, 4 << 10, 64 << 10).await?)
            });
        }
    }
}
