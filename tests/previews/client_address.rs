//! The visitor's address: direct, over IPv6, and behind a proxy or a load balancer.

use crate::harness::*;

fn claiming(request: Curl) -> Curl {
    [
        "X-Forwarded-For: 192.0.2.66, 192.0.2.7, 127.0.0.3",
        "X_Forwarded_For: 192.0.2.66",
        "X-Forwarded-Host: evil.test",
        "Forwarded: for=192.0.2.66",
    ]
    .into_iter()
    .fold(request, Curl::header)
}

#[test]
fn forwarded_headers_are_replaced_unless_the_client_is_a_trusted_proxy() {
    let world = World::with_edge("trusted_proxies = ['127.0.0.2/31']");
    let preview = world.app("app").preview("3000");
    for (from, visitor) in [("127.0.0.1", "127.0.0.1"), ("127.0.0.2", "192.0.2.7")] {
        let seen = claiming(preview.request("/")).flags(&format!("--interface {from}")).send().json();
        assert_eq!(seen_header(&seen, "x-forwarded-for"), [visitor]);
        assert!(
            !seen.to_string().contains("192.0.2.66") && !seen.to_string().contains("evil.test"),
            "{seen}"
        );
    }

    let in_the_clear = |from| {
        let request = world
            .curl("http://127.0.0.1:8080/")
            .header(&format!("Host: {}", preview.authority()))
            .header("X-Forwarded-Proto: https");
        request
            .header(&format!("X-Porthole-Token: {}", preview.token))
            .flags(&format!("--interface {from}"))
            .send()
            .status
    };
    assert_eq!((in_the_clear("127.0.0.2"), in_the_clear("127.0.0.1")), (200, 308));
}

#[test]
fn the_proxy_protocol_is_required_of_a_listed_balancer_and_refused_from_anyone_else() {
    let world = World::with_edge("proxy_protocol_from = ['127.0.0.2']");
    let preview = world.app("app").preview("3000");
    let from =
        |address: &str, flags: &str| preview.request("/").flags(&format!("--interface {address} {flags}"));
    assert_ne!(from("127.0.0.2", "").0.run().status, 0);
    assert_ne!(from("127.0.0.1", "--haproxy-protocol").0.run().status, 0);
    from("127.0.0.2", "--haproxy-protocol").send().ok();

    let script = format!(
        "import socket, ssl
plain = socket.create_connection(('127.0.0.1', 8443), source_address=('127.0.0.2', 0))
plain.sendall(b'PROXY TCP6 2001:db8::7 2001:db8::1 4000 443\\r\\n')
tls = ssl.create_default_context(cafile='root.pem').wrap_socket(plain, server_hostname='{0}'.split(':')[0])
tls.sendall(b'GET / HTTP/1.0\\r\\nHost: {0}\\r\\nX-Porthole-Token: {1}\\r\\n\\r\\n')
print(tls.makefile().readlines()[-1])",
        preview.authority(),
        preview.token
    );
    let seen = std::process::Command::new("/usr/bin/python3")
        .args(["-c", &script])
        .current_dir(world.path(""))
        .run()
        .json();
    assert_eq!(seen_header(&seen, "x-forwarded-for"), ["2001:db8::7"]);
}

#[test]
fn one_listener_serves_ipv6_and_ipv4_and_links_name_the_public_port() {
    let world = World::with_edge("https = '[::]:8443'\npublic_port = 443");
    let preview = world.app("app").preview("3000");
    assert!(preview.origin.ends_with(".preview.test"), "{}", preview.origin);
    for (address, visitor) in [("[::1]", "::1"), ("127.0.0.1", "127.0.0.1")] {
        let curl = format!(
            "curl -fsS --noproxy '*' --cacert {} --connect-to '::{address}:8443' '{}'",
            world.path("root.pem").display(),
            preview.link
        );
        assert_eq!(seen_header(&shell(&curl).json(), "x-forwarded-for"), [visitor]);
    }
}
