//! The benchmarks' load generator and origin server. Both are written to use less CPU than any proxy between them.

mod bare_proxy;
mod create;
mod events;
mod flood;
mod hop;
mod hosts;
mod load;
mod net;
mod origin;
mod relay;
mod slots;
mod tls;

use clap::Parser;

/// Porthole's allocator, so that the baseline proxies differ from Porthole only in their work.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
enum Rig {
    Origin(origin::Origin),
    Relay(relay::Relay),
    BareProxy(bare_proxy::BareProxy),
    Hop(hop::Hop),
    Load(load::Load),
    Slots(slots::Slots),
    Hosts(hosts::Hosts),
    Create(create::Create),
    Flood(flood::Flood),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    match Rig::parse() {
        Rig::Origin(origin) => origin.serve().await,
        Rig::Relay(relay) => relay.serve().await,
        Rig::BareProxy(proxy) => proxy.serve().await,
        Rig::Hop(hop) => hop.serve().await,
        Rig::Load(load) => load.run().await,
        Rig::Slots(slots) => slots.run().await,
        Rig::Hosts(hosts) => hosts.serve().await,
        Rig::Create(create) => create.run().await,
        Rig::Flood(flood) => flood.run().await,
    }
}
