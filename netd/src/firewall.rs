//! A slot's nftables table. It hands the gateway what a policy might allow and refuses the rest at
//! once. Nothing rests on it for containment: the slot has no uplink.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use porthole_config::Port;
use porthole_config::link::{GATEWAY_ADDRESS, GUEST_ADDRESS, STAND_IN_NETWORK, STAND_IN_PREFIX_LENGTH};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::{Namespace, Result, Step};

pub(crate) const DNS_PORT: u16 = 53;
pub(crate) const PROXY_PORT: u16 = 15001;
/// All slots share one conntrack table.
const NEW_FLOWS_PER_SECOND: u32 = 1000;
const NFT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) async fn install(namespace: &Namespace, other_ports: &BTreeSet<Port>) -> Result<()> {
    let table = format!(
        "table ip porthole {{
            set other_ports {{ type inet_service; }}

            chain arrive {{
                type filter hook prerouting priority raw;
                ip saddr != {GUEST_ADDRESS} drop
            }}
            chain divert {{
                type nat hook prerouting priority dstnat;
                udp dport {DNS_PORT} redirect to :{DNS_PORT}
                tcp dport {DNS_PORT} redirect to :{DNS_PORT}
                tcp dport {{ 80, 443 }} redirect to :{PROXY_PORT}
                ip daddr {STAND_IN_NETWORK}/{STAND_IN_PREFIX_LENGTH} tcp dport @other_ports redirect to :{PROXY_PORT}
            }}
            chain judge {{
                type filter hook prerouting priority filter; policy drop;
                ct state established,related accept
                limit rate over {NEW_FLOWS_PER_SECOND}/second burst {NEW_FLOWS_PER_SECOND} packets drop
                ct status dnat accept
                ip daddr {GATEWAY_ADDRESS} meta l4proto {{ tcp, udp }} th dport {DNS_PORT} accept
                ip protocol tcp reject with tcp reset
                reject
            }}
        }}
        {}",
        fill_set(other_ports)
    );
    run(namespace, &table).await
}

pub(crate) async fn set_other_ports(namespace: &Namespace, ports: &BTreeSet<Port>) -> Result<()> {
    run(namespace, &format!("flush set ip porthole other_ports\n{}", fill_set(ports))).await
}

fn fill_set(ports: &BTreeSet<Port>) -> String {
    ports.iter().map(|port| format!("add element ip porthole other_ports {{ {port} }}\n")).collect()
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
