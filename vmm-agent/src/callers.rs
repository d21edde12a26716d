//! Serves the other roles on the host's socket, each with no more than it needs.

use std::os::fd::OwnedFd;

use porthole_config::SandboxId;
use porthole_wire::Role;
use porthole_wire::channel::Caller;
use porthole_wire::host::{FromHost, Refusal, Request, ToHost};
use tokio::task::JoinSet;

use crate::dial::{Target, dial};
use crate::fleet::Fleet;
use crate::lifecycle::Ask;

pub(crate) async fn serve(caller: Caller, fleet: Fleet) {
    let role = caller.role;
    let (sender, mut messages) = caller.split();
    let audience = &fleet.site.audience;
    match role {
        Role::Edge => audience.edge_is_back(&sender).await,
        Role::Gateway => {
            audience.gateway_is_back(&sender).await;
            for sandbox in fleet.all() {
                audience.update_gateway(&sandbox.guest).await;
            }
        }
        Role::Control => audience.control_link_is_back(&sender).await,
        Role::Host => return,
    }

    let mut calls = JoinSet::new();
    loop {
        let message = tokio::select! {
            message = messages.receive() => message,
            Some(_) = calls.join_next() => continue,
        };
        match message {
            Some((ToHost::Call { tag, sandbox, request }, _)) if may_ask(role, request) => {
                let (fleet, sender) = (fleet.clone(), sender.clone());
                calls.spawn(async move {
                    let (result, descriptors) = match answer(&fleet, &sandbox, request).await {
                        Ok(descriptors) => (Ok(()), descriptors),
                        Err(refusal) => (Err(refusal), Vec::new()),
                    };
                    let _ = sender.send_with(FromHost::Reply { tag, result }, descriptors).await;
                });
            }
            Some((ToHost::Quiet { tag }, _)) if role == Role::Edge => audience.edge_is_quiet(tag).await,
            Some((message, _)) => {
                return tracing::warn!(%role, ?message, "hanging up on a role that overstepped");
            }
            None => return,
        }
    }
}

fn may_ask(role: Role, request: Request) -> bool {
    matches!((role, request), (Role::Control, _) | (Role::Edge, Request::Dial(_)))
}

async fn answer(fleet: &Fleet, id: &SandboxId, request: Request) -> Result<Vec<OwnedFd>, Refusal> {
    let sandbox = fleet.get(id).ok_or(Refusal::NoSandbox)?;
    let target = match request {
        Request::Reach(goal) => return sandbox.ask(Ask::Reach(goal)).await.map(|()| Vec::new()),
        Request::Dial(port) => Target::Port(port),
        Request::DialHelper => Target::Helper,
    };
    let stream =
        dial(&sandbox, target).await?.into_std().map_err(|error| Refusal::Failed(error.to_string()))?;
    Ok(vec![stream.into()])
}
