//! The receiving end of Porthole's webhooks.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use serde_json::Value;

use super::{Run, World};

const SIGN: &str = "import base64, hmac, sys
print('v1,' + base64.b64encode(hmac.digest(base64.b64decode(sys.argv[1][6:]), sys.stdin.buffer.read(), 'sha256')).decode())";

pub(crate) struct WebhookCall {
    stream: TcpStream,
    pub(crate) body: Value,
}

impl WebhookCall {
    /// Reads the next call, and asserts that it is signed as Standard Webhooks prescribes.
    #[track_caller]
    pub(crate) fn accept(world: &World, listener: &TcpListener) -> Self {
        let mut call = BufReader::new(listener.accept().unwrap().0);
        let head: Vec<_> =
            (&mut call).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let header =
            |name: &str| head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap();
        let mut body = String::new();
        (&mut call).take(header("content-length").parse().unwrap()).read_to_string(&mut body).unwrap();

        let signed = format!("{}.{}.{body}", header("webhook-id"), header("webhook-timestamp"));
        let secret = world.cli("hook-secret").ok();
        let expected =
            Command::new("/usr/bin/python3").args(["-c", SIGN, secret.trim()]).feed(signed.as_bytes()).ok();
        assert_eq!(header("webhook-signature"), expected.trim());
        Self { stream: call.into_inner(), body: serde_json::from_str(&body).unwrap() }
    }

    /// Returns the call's body.
    pub(crate) fn respond(mut self, status: &str, body: &str) -> Value {
        write!(
            self.stream,
            "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        self.body
    }
}
