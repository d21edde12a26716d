//! Admits or refuses a machine that asks to join the cluster.

use std::sync::Arc;

use porthole_cluster::Membership;
use porthole_cluster::join::{JoinRequest, JoinResponse};
use porthole_wire::Role;

use super::identities;
use crate::error::{Error, Result};
use crate::store::{Invitation, MachineRow};
use crate::write_queue::{WriteQueue, members_of};

/// A refusal rolls the transaction back, so the join token stays valid.
pub(crate) async fn admit(
    queue: &Arc<WriteQueue>,
    membership: Arc<Membership>,
    application: JoinRequest,
) -> Result<JoinResponse> {
    let JoinRequest { secret, roles, control, tunnel, former } = application;
    let admitted = queue.commit(move |tx, changes| {
        let unknown =
            || Error::Forbidden("the token has been used, has expired, or has been replaced".into());
        let Invitation { name, roles: invited, labels, .. } =
            tx.take_invitation(&secret)?.ok_or_else(unknown)?;
        if roles != invited {
            let invited = Vec::from_iter(invited.iter().map(ToString::to_string));
            return Err(Error::Invalid(format!(
                "the token is for other roles: set [cluster] roles = {invited:?}"
            )));
        }
        let conflict = |reason: String| Err(Error::Conflict(reason));
        let has_same_address = |other: &&MachineRow| {
            let taken = [other.member.control, other.member.tunnel];
            other.member.name != name
                && [control, tunnel].iter().any(|own| own.is_some() && taken.contains(own))
        };
        if let Some(other) = tx.machines()?.iter().find(has_same_address) {
            return conflict(format!("`{}` has that [cluster] address and port", other.member.name));
        }
        let mut row = match (tx.find_machine(&name)?, former) {
            (None, None) => MachineRow::new(name.clone(), roles.clone(), labels),
            (Some(row), Some(former)) if row.member.id == former && row.member.roles.is_subset(&roles) => row,
            (Some(_), None) => {
                return conflict(format!(
                    "another machine is `{name}`; `porthole host remove` frees the name"
                ));
            }
            _ => {
                return conflict(
                    "this state folder has been another member's; join with an empty one".into(),
                );
            }
        };
        (row.member.roles, row.member.control, row.member.tunnel) = (roles, control, tunnel);
        tx.put_machine(&row)?;
        changes.update_machines(tx)?;
        let roles = Role::ALL.into_iter().filter(|role| row.member.roles.contains(&role.machine_role()));
        let identity =
            roles.map(|role| Ok((role, identities::issue(tx, &membership, &row.member.id, role)?)));
        let identity = identity.collect::<Result<_>>()?;
        Ok(JoinResponse { name, identity, members: members_of(&tx.machines()?) })
    });
    let admission = admitted.await?;
    tracing::info!(name = %admission.name, "a machine has joined");
    Ok(admission)
}
