//! What stands on either side of a proxy in the benchmarks. It is written to cost less than any proxy does.

mod create;
mod hop;
mod hosts;
mod link;
mod load;
mod origin;
mod relay;
mod tls;
mod wire;

use clap::Parser;

#[derive(Parser)]
enum Rig {
    Origin(origin::Origin),
    Relay(relay::Relay),
    Hop(hop::Hop),
    Load(load::Load),
    Wire(wire::Wire),
    Hosts(hosts::Hosts),
    Create(create::Create),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    match Rig::parse() {
        Rig::Origin(origin) => origin.serve().await,
        Rig::Relay(relay) => relay.serve().await,
        Rig::Hop(hop) => hop.serve().await,
        Rig::Load(load) => load.run().await,
        Rig::Wire(wire) => wire.run().await,
        Rig::Hosts(hosts) => hosts.serve().await,
        Rig::Create(create) => create.run().await,
    }
}
