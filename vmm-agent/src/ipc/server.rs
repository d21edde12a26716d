//! Serves the host's Unix socket: checks that the calling role may make each request, and dispatches it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use jiff::Timestamp;
use porthole_config::SandboxId;
use porthole_config::lifecycle::State;
use porthole_runtime::channel::Caller;
use porthole_runtime::drain;
use porthole_wire::Role;
use porthole_wire::host::{Answer, FromHost, Refusal, Request, ToHost};
use tokio::task::JoinSet;

use super::dial;
use crate::lifecycle::{Command, Event};
use crate::migration::destination;
use crate::registry::Registry;
use crate::{drivers, images};

pub(crate) async fn serve(caller: Caller, registry: Registry) {
    let (is_remote, mut role, notifier) = (caller.role == Role::Tunnel, caller.role, &registry.host.notifier);
    let (sender, mut messages) = caller.split();
    if is_remote {
        let Some((ToHost::OnBehalfOf(remote @ (Role::Control | Role::Edge | Role::Host)), _)) =
            messages.receive().await
        else {
            return;
        };
        role = remote;
    }
    let peer = notifier.add_peer(role, is_remote, sender.clone()).await;
    for handle in if role == Role::Gateway { registry.all() } else { Vec::new() } {
        peer.send_sockets(&handle.sandbox.guest.id, &handle.sandbox.slot).await;
    }

    let mut calls = JoinSet::new();
    loop {
        let message = tokio::select! {
            message = messages.receive() => message,
            Some(_) = calls.join_next() => continue,
        };
        match message {
            Some((ToHost::Call { tag, sandbox: id, request }, _)) if is_allowed(role, &request) => {
                let (registry, sender, work) = (registry.clone(), sender.clone(), drain::work());
                if notifier.is_draining() {
                    continue;
                }
                if !matches!(
                    request,
                    Request::Inspect
                        | Request::SetState(_)
                        | Request::UploadSnapshot(_)
                        | Request::FetchSnapshot(_)
                ) {
                    notifier.subscribe(&peer, &id).await;
                }
                calls.spawn(async move {
                    let (result, descriptor) = match dispatch(&registry, role, &id, request).await {
                        Ok((answer, descriptor)) => (Ok(answer), descriptor),
                        Err(refusal) => (Err(refusal), None),
                    };
                    let _ =
                        sender.send_with(FromHost::Reply { tag, result }, Vec::from_iter(descriptor)).await;
                    drop(work);
                });
            }
            Some((ToHost::Images { tag }, _)) if role == Role::Control => {
                if !notifier.is_draining() {
                    let host = Arc::clone(&registry.host.resources);
                    let cache = Arc::clone(&host.images);
                    let accepted = images::server::accept(
                        cache,
                        registry.host.archive().cloned(),
                        drivers::has_vmm,
                        move || host.boot_snapshots.retain_images(|image| host.images.disk_of(image).is_ok()),
                    );
                    let (result, connection) = match accepted {
                        Ok(connection) => (Ok(Answer::Done), vec![connection]),
                        Err(error) => (Err(error.into()), Vec::new()),
                    };
                    let _ = sender.send_with(FromHost::Reply { tag, result }, connection).await;
                }
            }
            Some((ToHost::Call { .. } | ToHost::Images { .. } | ToHost::OnBehalfOf(_), _)) => {
                break tracing::warn!(%role, "closing the connection of a role that made a forbidden request");
            }
            Some((ToHost::Activity(activity), _)) => {
                for (id, kinds) in activity {
                    let Some(handle) = registry.get(&id) else { continue };
                    notifier.subscribe(&peer, &id).await;
                    handle.record_activity(kinds);
                }
            }
            Some((ToHost::Quiesced { tag }, _)) => peer.acknowledge(tag).await,
            None => break,
        }
    }
    drop(messages);
    notifier.remove_peer(&peer).await;
}

fn is_allowed(role: Role, request: &Request) -> bool {
    match role {
        Role::Control => true,
        Role::Edge => {
            matches!(request, Request::Dial(_) | Request::Probe(_) | Request::Run(_) | Request::Wake)
        }
        Role::Gateway => matches!(request, Request::Wake | Request::Lease { .. }),
        Role::Host => matches!(request, Request::ReceiveMigration(_)),
        Role::Tunnel => false,
    }
}

async fn dispatch(
    registry: &Registry,
    role: Role,
    id: &SandboxId,
    request: Request,
) -> Result<(Answer, Option<OwnedFd>), Refusal> {
    let (host, done) = (&registry.host, |()| (Answer::Done, None));
    match &request {
        Request::UploadSnapshot(key) => {
            return Ok(host
                .snapshot_transfers
                .upload(&host.resources, host.archive()?, id, key)
                .await
                .map(done)?);
        }
        Request::FetchSnapshot(key) => {
            return Ok(host
                .snapshot_transfers
                .fetch(&host.resources, host.archive()?, id, key)
                .await
                .map(done)?);
        }
        _ => {}
    }
    let handle = registry.find(id).await?;
    let stream = match request {
        Request::UploadSnapshot(_) | Request::FetchSnapshot(_) => unreachable!("these name no sandbox"),
        Request::Dial(port) => dial::dial(&handle, port).await?,
        Request::Probe(port) => dial::probe(&handle, port).await?,
        Request::Run(job) => dial::run(&handle, *job, role).await?,
        Request::Wake => return dial::bounded(&handle, handle.command(Command::WakeForData)).await.map(done),
        Request::SetState(goal) => return handle.command(Command::Reach(goal)).await.map(done),
        Request::RecordState(goal) => return handle.command(Command::Follow(goal)).await.map(done),
        Request::DescribeSlot { with_bundle } => {
            return Ok((Answer::Slot(Box::new(handle.sandbox.describe_slot(with_bundle).await)), None));
        }
        Request::Snapshot(id) => return handle.command(Command::Snapshot(id)).await.map(done),
        Request::Lease { name, expires_at } => {
            let by_guest = role == Role::Gateway;
            if expires_at.is_some() && !by_guest {
                dial::bounded(&handle, handle.command(Command::Wake)).await?;
            }
            let lease = |reply_to| Event::Lease { name, by_guest, expires_at, reply_to };
            return handle.request(lease).await.map(done);
        }
        Request::ConfirmReceived(migration_id) => {
            return destination::confirm_received(&handle.sandbox, &migration_id).await.map(done);
        }
        Request::ReceiveMigration(migration_id) => {
            let socket = destination::accept(&handle.sandbox, migration_id).await?;
            return Ok((Answer::Done, Some(socket.into())));
        }
        Request::Inspect => {
            let view = handle.view.borrow();
            let idle_status = view.idleness.status(view.status.state, Timestamp::now());
            return Ok((Answer::IdleStatus(idle_status), None));
        }
        Request::ListRefusedChanges => {
            return Ok((
                Answer::RefusedChanges(drivers::mounts::refused_changes(&handle.sandbox.guest)),
                None,
            ));
        }
        Request::ListPorts => {
            let ports = handle.sandbox.listening_ports(handle.state() == State::Running).await;
            return Ok((Answer::Listening(ports), None));
        }
    };
    Ok((Answer::Done, Some(stream.into_std().map_err(|error| Refusal::Failed(error.to_string()))?.into())))
}
