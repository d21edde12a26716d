//! HTTP (curl) and WebSocket clients for previews and the API.

use std::net::TcpStream;
use std::process::Command;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::Value;
use tungstenite::client::IntoClientRequest;
use tungstenite::{HandshakeError, WebSocket};

use super::{FIXTURES, Run, TIMEOUT, World, venv_python};

pub(crate) type TlsStream = StreamOwned<ClientConnection, TcpStream>;

#[derive(Clone)]
pub(crate) struct Preview<'a> {
    pub(crate) world: &'a World,
    pub(crate) origin: String,
    pub(crate) token: String,
    pub(crate) link: String,
}

impl Preview<'_> {
    /// Returns the preview of another port of the sandbox, with the same token.
    pub(crate) fn at(&self, port: u16) -> Self {
        Self { origin: format!("https://{port}-{}", self.origin.split_once('-').unwrap().1), ..self.clone() }
    }

    pub(crate) fn authority(&self) -> &str {
        self.origin.trim_start_matches("https://")
    }

    pub(crate) fn anonymous(&self, target: &str) -> Curl {
        self.world.curl(&format!("{}{target}", self.origin))
    }

    pub(crate) fn request(&self, target: &str) -> Curl {
        self.anonymous(target).header(&format!("X-Porthole-Token: {}", self.token))
    }

    pub(crate) fn get(&self, target: &str) -> Reply {
        self.request(target).send()
    }

    /// A command that sends one HTTP/3 request with a body of `length` bytes. Further arguments are `NAME=VALUE` headers.
    pub(crate) fn http3(&self, method: &str, target: &str, length: usize) -> Command {
        let mut client = venv_python();
        client.arg(format!("{FIXTURES}/http3_client.py")).arg(self.world.path("root.pem"));
        client.args([method, &format!("{}{target}", self.origin), &length.to_string()]);
        client
    }

    pub(crate) fn tls_config(&self, protocol: &str) -> (Arc<ClientConfig>, ServerName<'static>) {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(self.world.path("root.pem")).unwrap()).unwrap();
        let mut config = porthole_runtime::tls::client_config(roots);
        config.alpn_protocols = vec![protocol.into()];
        (Arc::new(config), self.authority().split(':').next().unwrap().to_owned().try_into().unwrap())
    }

    /// Opens a TLS connection to the edge, for hand-written HTTP/1.1.
    pub(crate) fn connect(&self) -> TlsStream {
        let (config, name) = self.tls_config("http/1.1");
        let stream = TcpStream::connect("127.0.0.1:8443").unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        StreamOwned::new(ClientConnection::new(config, name).unwrap(), stream)
    }

    /// Opens `app.py`'s WebSocket. Returns the socket and the request as the app received it, or the status of a
    /// refusal.
    pub(crate) fn socket_with(
        &self,
        headers: &[(&'static str, &str)],
    ) -> Result<(WebSocket<TlsStream>, Value), u16> {
        let mut request = format!("wss://{}/socket", self.authority()).into_client_request().unwrap();
        request.headers_mut().extend(
            headers
                .iter()
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
                .collect::<http::HeaderMap>(),
        );
        match tungstenite::client(request, self.connect()) {
            Ok((mut socket, _)) => {
                let seen = serde_json::from_slice(&socket.read().unwrap().into_data()).unwrap();
                Ok((socket, seen))
            }
            Err(HandshakeError::Failure(tungstenite::Error::Http(response))) => {
                Err(response.status().as_u16())
            }
            Err(error) => panic!("{error}"),
        }
    }

    pub(crate) fn socket(&self) -> WebSocket<TlsStream> {
        self.socket_with(&[("x-porthole-token", &self.token)]).unwrap().0
    }
}

pub(crate) fn echoes(socket: &mut WebSocket<TlsStream>) -> bool {
    socket.send("hello".into()).is_ok() && socket.read().is_ok_and(|message| message == "hello".into())
}

pub(crate) struct Curl(pub(crate) Command);

impl World {
    /// A curl command that connects to loopback whatever the URL's host, and trusts only the roots in `root.pem`.
    pub(crate) fn curl(&self, url: &str) -> Curl {
        let mut curl = Command::new("curl");
        curl.args([
            "-q",
            "-sS",
            "-m",
            "100",
            "--globoff",
            "--path-as-is",
            "--noproxy",
            "*",
            "--connect-to",
            "::127.0.0.1:",
            url,
        ]);
        curl.args(["--cacert", "root.pem"]).current_dir(self.path(""));
        Curl(curl)
    }

    /// An API request that carries the admin key.
    pub(crate) fn api(&self, method: &str, path: &str) -> Curl {
        let authorization = format!("Authorization: Bearer {}", self.read("state/control/api-key").trim());
        self.curl(&format!("http://127.0.0.1:7070{path}"))
            .flags(&format!("-X {method}"))
            .header(&authorization)
    }
}

impl Curl {
    pub(crate) fn flags(mut self, flags: &str) -> Self {
        self.0.args(flags.split_whitespace());
        self
    }

    pub(crate) fn header(mut self, header: &str) -> Self {
        self.0.args(["-H", header]);
        self
    }

    pub(crate) fn data(mut self, data: &str) -> Self {
        self.0.args(["--data-binary", data]);
        self
    }

    #[track_caller]
    pub(crate) fn send(mut self) -> Reply {
        let outcome = self.0.args(["-w", "%{stderr}%{http_code} %{http_version} %{header_json}"]).run();
        assert_eq!(outcome.status, 0, "{outcome:#?}");
        let [status, version, headers] = outcome.stderr.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!("{outcome:#?}")
        };
        Reply {
            status: status.parse().unwrap(),
            version: version.into(),
            headers: serde_json::from_str(headers).unwrap(),
            body: outcome.stdout,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) version: String,
    pub(crate) body: String,
    headers: Value,
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> Vec<&str> {
        values(&self.headers[name])
    }

    /// Returns the body. Asserts a 2xx status and no `Porthole-Error` header.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!((self.status / 100, self.header("porthole-error")), (2, vec![]), "{self:#?}");
        self.body
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_refused(&self, status: u16, code: &str) {
        assert_eq!((self.status, self.header("porthole-error")), (status, vec![code]), "{self:#?}");
    }
}

/// The values of a request header, from `app.py`'s JSON description of the request.
pub(crate) fn seen_header<'a>(seen: &'a Value, name: &str) -> Vec<&'a str> {
    values(&seen["headers"][name])
}

fn values(list: &Value) -> Vec<&str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}
