//! Serves the other roles on the host's socket, each with no more than it needs.

use std::os::fd::OwnedFd;

use jiff::Timestamp;
use porthole_config::SandboxId;
use porthole_config::lifecycle::State;
use porthole_runtime::channel::Caller;
use porthole_runtime::drain;
use porthole_wire::Role;
use porthole_wire::host::{Answer, FromHost, Refusal, Request, ToHost};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use crate::dial;
use crate::fleet::Fleet;
use crate::lifecycle::{Ask, Event};

pub(crate) async fn serve(caller: Caller, fleet: Fleet) {
    let (is_remote, mut role, audience) = (caller.role == Role::Tunnel, caller.role, &fleet.site.audience);
    let (sender, mut messages) = caller.split();
    if is_remote {
        let Some((ToHost::OnBehalfOf(theirs @ (Role::Control | Role::Edge | Role::Host)), _)) =
            messages.receive().await
        else {
            return;
        };
        role = theirs;
    }
    let link = audience.join(role, is_remote, sender.clone()).await;
    for sandbox in if role == Role::Gateway { fleet.all() } else { Vec::new() } {
        link.pass_sockets(&sandbox.guest).await;
    }

    let mut calls = JoinSet::new();
    loop {
        let message = tokio::select! {
            message = messages.receive() => message,
            Some(_) = calls.join_next() => continue,
        };
        match message {
            Some((ToHost::Call { tag, sandbox, request }, _)) if may_ask(role, &request) => {
                let (fleet, sender, work) = (fleet.clone(), sender.clone(), drain::work());
                if audience.is_dismissed() {
                    continue;
                }
                if !matches!(request, Request::Inspect | Request::Reach(_)) {
                    audience.note_interest(&link, &sandbox).await;
                }
                calls.spawn(async move {
                    let (result, descriptor) = match answer(&fleet, role, &sandbox, request).await {
                        Ok((answer, descriptor)) => (Ok(answer), descriptor),
                        Err(refusal) => (Err(refusal), None),
                    };
                    let _ =
                        sender.send_with(FromHost::Reply { tag, result }, Vec::from_iter(descriptor)).await;
                    drop(work);
                });
            }
            Some((ToHost::Call { .. } | ToHost::OnBehalfOf(_), _)) => {
                break tracing::warn!(%role, "hanging up on a role that overstepped");
            }
            Some((ToHost::Used(news), _)) => {
                for (sandbox, uses) in news.into_iter().filter_map(|(id, uses)| Some((fleet.get(&id)?, uses)))
                {
                    audience.note_interest(&link, &sandbox.guest.id).await;
                    sandbox.note(uses);
                }
            }
            Some((ToHost::Quiet { tag }, _)) => link.is_quiet(tag).await,
            None => break,
        }
    }
    drop(messages);
    audience.leave(&link).await;
}

fn may_ask(role: Role, request: &Request) -> bool {
    match role {
        Role::Control => true,
        Role::Edge => {
            matches!(request, Request::Dial(_) | Request::Probe(_) | Request::Run(_) | Request::Wake)
        }
        Role::Gateway => matches!(request, Request::Wake | Request::Lease { .. }),
        Role::Host => matches!(request, Request::Deliver(_)),
        Role::Tunnel => false,
    }
}

async fn answer(
    fleet: &Fleet,
    role: Role,
    id: &SandboxId,
    request: Request,
) -> Result<(Answer, Option<OwnedFd>), Refusal> {
    let sandbox = fleet.find(id).await?;
    let done = |()| (Answer::Done, None);
    let stream = match request {
        Request::Dial(port) => dial::dial(&sandbox, port).await?,
        Request::Probe(port) => dial::probe(&sandbox, port).await?,
        // The operator may still look into a sandbox that runs in quarantine.
        Request::Run(job) => dial::run(&sandbox, job, role == Role::Control).await?,
        Request::Wake => return dial::hold(&sandbox, sandbox.ask(Ask::Rouse)).await.map(done),
        Request::Reach(goal) => return sandbox.ask(Ask::Reach(goal)).await.map(done),
        Request::Follow(goal) => return sandbox.ask(Ask::Follow(goal)).await.map(done),
        Request::DescribeSlot { with_bundle } => {
            return Ok((Answer::Slot(Box::new(sandbox.guest.describe_slot(with_bundle).await)), None));
        }
        Request::Snapshot(id) => return sandbox.ask(Ask::Snapshot(id)).await.map(done),
        Request::Lease { name, expires_at } => {
            let by_guest = role == Role::Gateway;
            if expires_at.is_some() && !by_guest {
                dial::hold(&sandbox, sandbox.ask(Ask::Wake)).await?;
            }
            return sandbox.put(|asker| Event::Leased { name, by_guest, expires_at, asker }).await.map(done);
        }
        Request::ConfirmReceived(migration_id) => return sandbox.guest.vouch(&migration_id).await.map(done),
        Request::Deliver(migration_id) => {
            if !sandbox.guest.is_expected_by(&migration_id).await {
                return Err(Refusal::Conflict("the sandbox is not expected here".into()));
            }
            let pair = UnixStream::pair().and_then(|(ours, theirs)| Ok((ours, theirs.into_std()?)));
            let (ours, theirs) = pair.map_err(|error| Refusal::Failed(error.to_string()))?;
            fleet.site.dock.send_modify(|dock| _ = dock.insert(migration_id, ours));
            return Ok((Answer::Done, Some(theirs.into())));
        }
        Request::Inspect => {
            let outlook = sandbox.outlook.borrow();
            return Ok((
                Answer::Wakefulness(outlook.idleness.wakefulness(outlook.status.state, Timestamp::now())),
                None,
            ));
        }
        Request::ListPorts => {
            let ports = sandbox.guest.listening_ports(sandbox.state() == State::Running).await;
            return Ok((Answer::Listening(ports), None));
        }
    };
    Ok((Answer::Done, Some(stream.into_std().map_err(|error| Refusal::Failed(error.to_string()))?.into())))
}
