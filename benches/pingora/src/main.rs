//! A minimal reverse proxy on Pingora, for the benchmarks. Usage: `pingora-peer LISTEN ORIGIN IDENTITY`

use std::error::Error;
use std::net::SocketAddr;

use pingora_core::listeners::tls::TlsSettings;
use pingora_core::server::Server;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_proxy::{ProxyHttp, Session, http_proxy_service};

struct Origin(SocketAddr);

#[async_trait::async_trait]
impl ProxyHttp for Origin {
    type CTX = ();

    fn new_ctx(&self) {}

    async fn upstream_peer(&self, _: &mut Session, (): &mut ()) -> pingora_core::Result<Box<HttpPeer>> {
        Ok(Box::new(HttpPeer::new(self.0, false, String::new())))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, listen, origin, identity] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: pingora-peer LISTEN ORIGIN IDENTITY".into());
    };
    let mut server = Server::new(None)?;
    server.bootstrap();
    let mut tls = TlsSettings::intermediate(identity, identity)?;
    tls.enable_h2();
    let mut proxy = http_proxy_service(&server.configuration, Origin(origin.parse()?));
    proxy.add_tls_with_settings(listen, None, tls);
    server.add_service(proxy);
    server.run_forever()
}
