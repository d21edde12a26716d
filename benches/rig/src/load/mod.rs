//! Keeps a proxy busy, checks each answer, and prints what that took.

mod http1;
mod http2;
mod http3;
mod tally;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http::Request;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::task::LocalSet;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use self::tally::Tally;
use crate::{link, tls};

/// For HTTP/2 and HTTP/3.
const STREAMS_PER_CONNECTION: usize = 8;

/// Measure one kind of work. Any wrong answer is a failure.
#[derive(clap::Args)]
pub(crate) struct Load {
    work: Work,
    address: SocketAddr,
    host: String,
    /// The roots to trust.
    roots: PathBuf,
    /// `NAME:VALUE`, for each request.
    #[arg(long)]
    header: Vec<String>,
    /// How many requests are under way at once.
    #[arg(long, default_value_t = 64)]
    width: usize,
    #[arg(long, default_value_t = 1000)]
    millis: u64,
    /// How long to wait between an answer and the request that follows it.
    #[arg(long)]
    rest_millis: Option<u64>,
    /// The processes whose CPU time counts.
    #[arg(long, value_delimiter = ',')]
    watch: Vec<i32>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Work {
    Http1,
    Http2,
    Http3,
    /// One request on each new connection, with no resumption.
    Connections,
    Download,
    Echo,
    /// Opens WebSockets, says so, and holds them until its input ends.
    Idle,
}

impl Load {
    pub(crate) async fn run(self) -> Result<()> {
        let protocol = match self.work {
            Work::Http2 => "h2",
            Work::Http3 => "h3",
            _ => "http/1.1",
        };
        let target: &'static _ = Box::leak(Box::new(Target {
            tls: tls::client(&self.roots, protocol)?,
            address: self.address,
            host: self.host,
            headers: self.header,
        }));
        let rest = self.rest_millis.map(Duration::from_millis);
        let mut tally = Tally::new(Duration::from_millis(self.millis), rest, self.watch);
        let work = async {
            match self.work {
                Work::Http1 => http1::ask(target, self.width, &mut tally).await?,
                Work::Http2 => http2::ask(target, self.width, &mut tally).await?,
                Work::Http3 => http3::ask(target, self.width, &mut tally).await?,
                Work::Connections => http1::reconnect(target, self.width, &mut tally),
                Work::Echo => http1::echo(target, self.width, &mut tally).await?,
                Work::Download => return tally.once(http1::download(target)).await,
                Work::Idle => return http1::idle(target, self.width).await,
            }
            tally.finish().await
        };
        LocalSet::new().run_until(work).await
    }
}

struct Target {
    tls: Arc<ClientConfig>,
    address: SocketAddr,
    host: String,
    headers: Vec<String>,
}

impl Target {
    async fn connect(&self) -> Result<TlsStream<TcpStream>> {
        let connector = TlsConnector::from(Arc::clone(&self.tls));
        Ok(connector.connect(self.host.clone().try_into()?, link::connect(self.address).await?).await?)
    }

    fn request(&self) -> Result<Request<()>> {
        let fields = self.headers.iter().filter_map(|header| header.split_once(':'));
        let request = Request::get(format!("https://{}/", self.host));
        Ok(fields.fold(request, |request, (name, value)| request.header(name, value)).body(())?)
    }
}
