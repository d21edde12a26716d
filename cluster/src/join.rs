//! Joining a cluster: a new machine exchanges a one-time token for its roles' certificates.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use porthole_config::settings::{Cluster, MachineRole};
use porthole_config::{Name, Secret};
use porthole_runtime::{StateDir, channel};
use porthole_wire::Role;
use porthole_wire::cluster::{ClusterMembers, MembershipUpdate, RoleIdentity};
use serde::{Deserialize, Serialize};

use crate::mtls::Protocol;
use crate::{Membership, mtls};

const PREFIX: &str = "porthole_join_";

/// A join token, from `porthole host invite`. It includes the cluster's root certificate, so that the joining machine
/// can authenticate control before it sends the secret.
#[derive(Serialize, Deserialize)]
pub struct Token {
    pub controls: Vec<SocketAddr>,
    pub root: String,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub secret: Secret,
}

/// From the joining machine to control.
#[derive(Serialize, Deserialize)]
pub struct JoinRequest {
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub secret: Secret,
    #[serde(rename = "duties")]
    pub roles: BTreeSet<MachineRole>,
    pub control: Option<SocketAddr>,
    pub tunnel: Option<SocketAddr>,
    /// The machine's previous id, if it is rejoining because its certificates have expired.
    pub former: Option<Name>,
}

/// From control to a machine that it has admitted.
#[derive(Serialize, Deserialize)]
pub struct JoinResponse {
    pub name: Name,
    #[serde(rename = "papers")]
    pub identity: Vec<(Role, RoleIdentity)>,
    #[serde(rename = "roster")]
    pub members: ClusterMembers,
}

/// Control's response to a [`JoinRequest`]. The error is the reason for a refusal.
pub type Decision = Result<JoinResponse, String>;

impl Token {
    pub fn encode(&self) -> Secret {
        Secret::new(format!("{PREFIX}{}", BASE64.encode(serde_json::to_vec(self).unwrap_or_default())))
    }

    /// Joins the cluster, stores each role's identity in the state folder, and returns this machine's name.
    pub async fn redeem(self, settings: &Cluster, state: &StateDir) -> io::Result<Name> {
        let JoinResponse { name, identity, members } =
            self.apply(settings, Membership::machine_of(state)?).await?;
        for (role, identity) in identity {
            let stored = MembershipUpdate { identity: Some(identity), members: Some(members.clone()) };
            Membership::write(state, role, &stored)?;
        }
        Ok(name)
    }

    async fn apply(self, settings: &Cluster, former: Option<Name>) -> io::Result<JoinResponse> {
        let Self { controls, root, secret } = self;
        let (roles, control, tunnel) = (settings.roles.clone(), settings.control(), settings.tunnel());
        let mut failures = Vec::new();
        for address in controls {
            let server = (address, mtls::dns_name(None, Role::Control));
            match mtls::connect(&root, None, server, Protocol::Join).await {
                Ok((stream, version)) => {
                    let (sender, mut decisions) =
                        channel::over::<_, Decision>(stream, version, channel::MAX_FROM_LISTENER)?;
                    let _ = sender.send(JoinRequest { secret, roles, control, tunnel, former }).await;
                    let closed = "control closed the connection; `porthole host list` shows whether the token was used";
                    let (decision, _) = decisions.receive().await.ok_or_else(|| io::Error::other(closed))?;
                    return decision.map_err(io::Error::other);
                }
                Err(error) => failures.push(format!("{address}: {error}")),
            }
        }
        Err(io::Error::other(format!("cannot reach the leading control ({})", failures.join("; "))))
    }
}

impl FromStr for Token {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let decode = || serde_json::from_slice(&BASE64.decode(text.trim().strip_prefix(PREFIX)?).ok()?).ok();
        decode().ok_or_else(|| io::Error::other("this is not a whole token of `porthole host invite`"))
    }
}

#[cfg(any(test, fuzzing))]
pub mod invariants {
    use super::*;

    /// Takes the JSON inside a token. A token that parses must survive encoding and surrounding whitespace, and must
    /// not parse when truncated.
    pub fn check(json: &[u8]) -> Option<Token> {
        let token = format!("{PREFIX}{}", BASE64.encode(json)).parse::<Token>().ok()?;
        let written = token.encode();
        let text = written.expose();
        let again = format!(" {text}\r\n").parse::<Token>().expect("it reads back");
        assert_eq!(again.encode().expose(), text);
        assert!((text.len() - 8..text.len()).all(|length| text[..length].parse::<Token>().is_err()));
        Some(token)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_token_round_trips_and_a_truncated_token_is_refused(
            ports in any::<[u16; 2]>(),
            root in "(?s).{0,20}",
            secret in ".{0,20}",
        ) {
            let controls = [format!("192.0.2.1:{}", ports[0]), format!("[2001:db8::1]:{}", ports[1])];
            let json = serde_json::json!({ "controls": controls, "root": root, "secret": secret });
            let token = invariants::check(json.to_string().as_bytes()).unwrap();
            prop_assert_eq!(serde_json::to_value(token).unwrap(), json);
        }
    }
}
