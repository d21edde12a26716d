//! The floor: it ends TLS and copies bytes, and reads none of them.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use tokio::io::copy_bidirectional_with_sizes;

use crate::{link, tls};

/// Pass each connection on.
#[derive(clap::Args)]
pub(crate) struct Relay {
    listen: SocketAddr,
    origin: SocketAddr,
    /// A certificate and its key.
    identity: PathBuf,
}

impl Relay {
    pub(crate) async fn serve(self) -> Result<()> {
        let (listener, tls) = (link::listen(self.listen)?, tls::acceptor(&self.identity)?);
        loop {
            let visitor = tls.accept(listener.accept().await?.0);
            tokio::spawn(async move {
                let (mut visitor, mut origin) = (visitor.await?, link::connect(self.origin).await?);
                anyhow::Ok(copy_bidirectional_with_sizes(&mut visitor, &mut origin, 4 << 10, 64 << 10).await?)
            });
        }
    }
}
