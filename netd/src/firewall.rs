//! A slot's nftables table. It hands the gateway what a policy might allow and refuses the rest at
//! once. Nothing rests on it for containment: the slot has no uplink.

use std::process::Stdio;
use std::time::Duration;

use porthole_config::Port;
use porthole_config::link::{GATEWAY_ADDRESS, Link};
use porthole_config::policy::{Opening, Openings, Transport};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::sockets::{DHCP_PORT, RELAY_PORT};
use crate::{Ground, Namespace, Result, Step};

const NFT_TIMEOUT: Duration = Duration::from_secs(30);

/// Replaces every rule in one step. Connections that are open stay so.
pub(crate) async fn load(
    namespace: &Namespace,
    link: &Link,
    openings: &Openings,
    log_group: u16,
) -> Result<()> {
    let Openings { openings, flows_per_second } = openings;
    let rules = |transport, action: &str| -> String {
        let openings = openings.iter().filter(|opening| opening.transport == transport);
        openings.map(|opening| format!("{} {action}\n", matching(opening))).collect()
    };
    let tcp = rules(Transport::Tcp, &format!("dnat to {GATEWAY_ADDRESS}:{RELAY_PORT}"));
    // Address translation would lose where a datagram was going.
    let udp = rules(
        Transport::Udp,
        &format!("tproxy to {GATEWAY_ADDRESS}:{RELAY_PORT} notrack meta mark set 1 accept"),
    );
    let [closed, flood, forged] = Ground::ALL
        .map(|ground| format!("log group {log_group} prefix \"{}\" queue-threshold 1", ground.prefix()));
    let (dns, Link { address, gateway, .. }) = (Port::DNS, link);

    // The limit on new flows guards the conntrack table, which all slots share. TCP that opens nothing is
    // a stray of some connection that has been cut, and not worth an entry in the log.
    let table = format!(
        "table ip porthole
        flush table ip porthole
        table ip porthole {{
            chain arrive {{
                type filter hook prerouting priority raw;
                udp dport {DHCP_PORT} ip daddr {{ {gateway}, 255.255.255.255 }} limit rate 20/second notrack meta mark set 1 accept
                ip saddr != {address} {forged} drop
                ip daddr {{ {GATEWAY_ADDRESS}, {gateway}, 224.0.0.0/3 }} accept
                udp dport {dns} accept
                {udp}
            }}
            chain leave {{
                type filter hook output priority raw;
                udp sport != {dns} notrack
            }}
            chain divert {{
                type nat hook prerouting priority dstnat;
                udp dport {dns} dnat to {GATEWAY_ADDRESS}:{dns}
                tcp dport {{ {dns}, 80, 443 }} dnat to {GATEWAY_ADDRESS}:{RELAY_PORT}
                ip daddr {{ {GATEWAY_ADDRESS}, {gateway} }} accept
                {tcp}
            }}
            chain judge {{
                type filter hook prerouting priority filter; policy drop;
                ct state established,related accept
                meta mark 1 accept
                tcp flags & (syn | ack) != syn reject with tcp reset
                limit rate over {flows_per_second}/second burst {flows_per_second} packets {flood} drop
                ct status dnat accept
                ip daddr {GATEWAY_ADDRESS} udp dport {dns} accept
                {closed}
                ip protocol tcp reject with tcp reset
                reject
            }}
        }}"
    );
    run(namespace, &table).await
}

fn matching(Opening { transport, ports, addresses }: &Opening) -> String {
    let addresses: Vec<_> = addresses
        .iter()
        .map(|(first, last)| if first == last { first.to_string() } else { format!("{first}-{last}") })
        .collect();
    let ports: Vec<_> = ports.ranges().iter().map(ToString::to_string).collect();
    format!("ip daddr {{ {} }} {transport} dport {{ {} }}", addresses.join(", "), ports.join(", "))
}

/// `nft` applies a script whole or not at all.
async fn run(namespace: &Namespace, script: &str) -> Result<()> {
    const STEP: &str = "load the slot's firewall with nft";
    let mut command = Command::new("nft");
    command
        .args(["-f", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut child = namespace.enter(|| command.spawn()).step(STEP)?;
    let finish = async {
        if let Some(mut input) = child.stdin.take() {
            input.write_all(script.as_bytes()).await?;
        }
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(NFT_TIMEOUT, finish).await.step(STEP)?.step(STEP)?;
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).trim()).step(STEP)
    }
}
