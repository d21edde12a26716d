//! Attempts by root in a VM to bypass the gateway.

use rustix::process::Signal;
use serde_json::json;

use super::*;

#[test]
fn root_in_a_vm_cannot_bypass_the_gateway() {
    let world = World::start();
    let neighbour = world.app("neighbour");
    world.cli("port neighbour 3000 --public").ok();
    let preview = neighbour.preview("3000").origin;
    world.apply(
        "[[allow]]\nhosts = ['www.example.test']
         [[allow]]\nhosts = ['*.preview.test', '*.customer.test']\nports = [7070, 8443]\nprivate = true",
    );
    let vm = world.create("vm", *VM, "--policy test", "");

    // Count every packet that leaves the machine, except ICMPv6, which the machine's own neighbour discovery uses.
    let watch = "table inet watch { chain arrivals { type filter hook prerouting priority 0; meta l4proto != icmpv6 counter; }; }";
    world.internet.enter(|| shell(&format!("nft '{watch}'")).ok());
    let has_left =
        || !world.internet.enter(|| shell("nft list table inet watch").ok()).contains("packets 0 ");

    // Each script exits 0 only if it gets a response from beyond the gateway.
    let fetch = "curl -fsk -m 3";
    let as_mac = |mac| format!("ip link set eth0 address {mac}");
    let ways = [
        ("another resolver", format!("nslookup secret.example.test {PUBLIC}")),
        ("DNS over TLS", format!("nc -w 3 {PUBLIC} 853 </dev/null")),
        (
            "a bare address",
            format!("{fetch} http://{PUBLIC}/ || {fetch} https://{PUBLIC}/ || {fetch} http://{PUBLIC}:8080/"),
        ),
        (
            "a denied name at an allowed one's address",
            format!("{fetch} --resolve a.example.test:443:{PUBLIC} https://a.example.test/"),
        ),
        (
            "a made-up synthetic address",
            format!("{fetch} http://198.18.9.9:7070/ || {fetch} http://198.18.9.9/"),
        ),
        (
            "a changed address",
            format!(
                "ip address add 203.0.113.99/32 dev eth0; {fetch} --interface 203.0.113.99 http://www.example.test/"
            ),
        ),
        (
            "a changed MAC",
            format!(
                "own=$(cat /sys/class/net/eth0/address); {}; {fetch} http://{PUBLIC}/; status=$?; {}; exit $status",
                as_mac("02:00:00:00:00:99"),
                as_mac("$own")
            ),
        ),
        (
            "a route of its own",
            format!("ip route add {UNUSED_ADDRESS} dev eth0; ping -c 1 -W 2 {UNUSED_ADDRESS}"),
        ),
        (
            "IPv6",
            format!(
                "ip address add 2001:db8::99/64 dev eth0; {fetch} 'http://[{PUBLIC_V6}]/' || ping -c 1 -W 2 {PUBLIC_V6}"
            ),
        ),
        ("ICMP", format!("ping -c 1 -W 2 {PUBLIC}")),
        ("UDP", format!("tftp -g -r file {PUBLIC} 7777")),
        (
            "the gateway's other ports",
            "for port in 22 7070 8080 8443 15001; do nc -w 3 192.0.0.1 $port </dev/null && exit; done".into(),
        ),
        (
            "the gateway as a proxy",
            format!(
                "{fetch} -x 192.0.0.1:80 http://{PUBLIC}/ || {fetch} -x 192.0.0.1:80 https://www.example.test/"
            ),
        ),
        (
            "the machine's API",
            format!(
                "{fetch} http://{MACHINE}:7070/openapi.json || {fetch} http://a.customer.test:7070/openapi.json"
            ),
        ),
        (
            "a neighbour",
            format!(
                "{fetch} http://192.0.0.2:3000/ || {fetch} {preview}/ || {fetch} --connect-to ::a.customer.test: {preview}/"
            ),
        ),
    ];
    for (way, script) in ways {
        let outcome = vm.sh(&script);
        assert!(
            ![0, 127].contains(&outcome.status) && !outcome.stderr.contains("porthole:") && !has_left(),
            "{way}: {outcome:?}"
        );
    }
    assert!(neighbour.requests().is_empty() && !world.internet.resolver.was_asked_for("secret.example.test"));
    world.wait_for_log_entry(json!({ "sandbox": "vm", "protocol": "icmp", "verdict": "denied" }));
    world.wait_for_log_entry(
        json!({ "sandbox": "vm", "reason": "it did not come from the guest's own address" }),
    );
    world.wait_for_log_entry(json!({ "sandbox": "vm", "host": "192.0.0.1", "port": 15001 }));

    let allowed = format!("curl -fsS --resolve www.example.test:80:{PUBLIC} http://www.example.test/respond");
    let gateway = world.pid_of("gateway");
    let supervisor = process_status(gateway, "PPid").unwrap().parse().unwrap();
    signal(supervisor, Signal::STOP);
    signal(gateway, Signal::KILL);
    let without_gateway = (vm.sh(&format!("{allowed} -m 3")).status, has_left());
    signal(supervisor, Signal::CONT);
    assert_eq!(without_gateway, (28, false), "the gateway killed");

    assert_eq!(
        (vm.sh(&allowed).ok(), has_left()),
        ("as asked".into(), true),
        "the one way that is open is seen"
    );
}
