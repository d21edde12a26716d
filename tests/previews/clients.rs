//! HTTP/3, gRPC, and WebSocket over HTTP/2, each with a client of its own.

use bytes::Bytes;
use http_body_util::Empty;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::*;

fn over_http3(preview: &Preview<'_>, method: &str, target: &str, length: usize, fields: &[&str]) -> Value {
    preview.http3(method, target, length).args(fields).run().json()
}

#[test]
fn http3_requests_are_authorised_wake_the_sandbox_and_stream() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("3000");
    let token = &*format!("x-porthole-token={}", preview.token);
    let seen = |reply: Value| serde_json::from_str::<Value>(reply["body"].as_str().unwrap()).unwrap();
    app.act("pause");

    assert_eq!(over_http3(&preview, "GET", "/", 0, &[])["headers"]["porthole-error"], "token_missing");
    app.assert_is("paused", 0);

    let cookie = format!("cookie=__Host-porthole={}", preview.token);
    let got =
        seen(over_http3(&preview, "GET", "/(a)/%2F//c?x=%20+&&y", 0, &["cookie=a=1", &cookie, "cookie=b=2"]));
    assert_eq!(
        (&got["target"], seen_header(&got, "cookie")),
        (&json!("/(a)/%2F//c?x=%20+&&y"), vec!["a=1; b=2"])
    );
    assert_eq!(seen_header(&got, "transfer-encoding"), [""; 0]);
    app.assert_is("running", 1);

    for (method, fields) in
        [("POST", &[token][..]), ("PUT", &[token]), ("PUT", &[token, "content-length=3000000"])]
    {
        assert_eq!(seen(over_http3(&preview, method, "/", 3_000_000, fields))["length"], 3_000_000);
    }
    let download = over_http3(&preview, "GET", "/blocks?count=64", 0, &[token]);
    assert_eq!((&download["ending"], &download["length"]), (&json!("whole"), &json!(64 * 65_536)));
    assert_eq!(over_http3(&preview, "GET", "/half", 0, &[token])["ending"], "reset");
}

#[test]
fn the_app_sees_a_visitor_cancel_a_request() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("3000");
    let mut client =
        preview.http3("GET", "/never", 0).arg(format!("x-porthole-token={}", preview.token)).in_background();
    eventually("the request has arrived", || app.requests().len() == 1);
    client.type_line("cancel");
    eventually("the app has seen it end", || app.requests() == ["GET /never", "hung up"]);

    for (version, before) in [("--http1.1", 2), ("--http2", 4)] {
        let client = preview.request("/never").flags(version).0.in_background();
        eventually("the request has arrived", || app.requests().len() == before + 1);
        drop(client);
        eventually("the app has seen it end", || app.requests().len() == before + 2);
    }
}

#[test]
fn early_hints_reach_a_page_load_over_http3_filtered_and_bounded() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    let token = &*format!("x-porthole-token={}", preview.token);
    let client = preview.http3("GET", "/hints", 0).args([token, "sec-fetch-mode=navigate"]).in_background();
    let next_line = || serde_json::from_str::<Value>(&client.line_with("")).unwrap();
    for number in 0..3 {
        assert_eq!(
            next_line(),
            json!({":status": "103", "link": format!("</{number}.css>; rel=preload; as=style")})
        );
    }
    preview.get("/release").ok();
    assert_eq!(next_line()["body"], "at last");

    for version in ["--http1.1", "--http2"] {
        preview.get("/release").ok();
        assert_eq!(preview.request("/hints").navigated().flags(version).send().ok(), "at last");
    }
    // The client prints each hint, so its output would not be one JSON value.
    preview.get("/release").ok();
    assert_eq!(over_http3(&preview, "GET", "/hints", 0, &[token])["body"], "at last");
    world.set_secret("signing", &shell("openssl genpkey -algorithm ed25519").ok());
    world.cli("port app 3000 --plugin sign-in --secret key=signing").ok();
    preview.get("/release").ok();
    assert_eq!(
        over_http3(&preview, "GET", "/hints", 0, &[token, "sec-fetch-mode=navigate"])["body"],
        "at last"
    );
}

#[test]
fn http3_can_be_switched_off() {
    let world = World::with_edge("http3 = false");
    assert_eq!(world.curl("https://1-a.preview.test:8443/").send().header("alt-svc"), [""; 0]);
    std::net::UdpSocket::bind("127.0.0.1:8443").unwrap();
}

#[test]
fn grpc_streams_both_ways_and_its_trailers_arrive() {
    let world = World::start();
    let server = std::fs::read_to_string(format!("{FIXTURES}/grpc_echo.py")).unwrap();
    world
        .porthole(&format!("sandbox create rpc --mount {}:/tools:ro -- /tools/venv/bin/python -c", tools()))
        .arg(server)
        .run()
        .ok();
    eventually("the server listens", || world.cli("sandbox output rpc").stdout.contains("listening"));
    let preview = world.sandbox("rpc").preview("50051");
    world.sandbox("rpc").act("pause");

    let heard = venv_python()
        .arg(format!("{FIXTURES}/grpc_echo.py"))
        .arg(world.path("root.pem"))
        .args([preview.authority(), &preview.token])
        .run()
        .json();
    assert_eq!(
        heard,
        json!({"answers": ["ONE", "TWO"], "heard": "2", "refusal": ["NOT_FOUND", "no such thing"]})
    );
}

#[test]
fn a_websocket_over_http2_reaches_an_http1_guest() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let conversation = async {
        let (config, name) = preview.tls_config("h2");
        let stream = tokio::net::TcpStream::connect("127.0.0.1:8443").await.unwrap();
        let stream = tokio_rustls::TlsConnector::from(config).connect(name, stream).await.unwrap();
        let (mut client, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        let mut open = async |target: &str, token: &str| {
            let request = http::Request::connect(format!("{}{target}", preview.origin))
                .header("x-porthole-token", token);
            let request = request
                .header("sec-websocket-version", "13")
                .extension(hyper::ext::Protocol::from_static("websocket"));
            client.send_request(request.body(Empty::<Bytes>::new()).unwrap()).await.unwrap()
        };

        assert_eq!(open("/socket", "wrong").await.status(), 401);
        assert_eq!(
            open("/respond", &preview.token).await.status(),
            502,
            "a guest that declines has opened no tunnel"
        );
        let mut socket =
            TokioIo::new(hyper::upgrade::on(open("/socket", &preview.token).await).await.unwrap());
        assert_eq!(socket.read_u16().await.unwrap(), 0x817e);
        let mut greeting = vec![0; socket.read_u16().await.unwrap().into()];
        socket.read_exact(&mut greeting).await.unwrap();
        assert_eq!(seen_header(&serde_json::from_slice(&greeting).unwrap(), "host"), ["localhost:3000"]);

        socket.write_all(b"\x81\x82\0\0\0\0hi").await.unwrap();
        assert_eq!(&socket.read_u32().await.unwrap().to_be_bytes(), b"\x81\x02hi");
    };
    runtime.block_on(async { tokio::time::timeout(TIMEOUT, conversation).await }).unwrap();
}
