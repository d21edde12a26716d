//! How a machine trades a one-time token for its roles' certificates.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use porthole_config::settings::{Cluster, Duty};
use porthole_config::{Name, Secret};
use serde::{Deserialize, Serialize};

use super::papers::{self, Papers, Protocol};
use super::{Membership, Roster, Standing};
use crate::{Role, StateDir, channel};

const PREFIX: &str = "porthole_join_";

/// It carries the cluster's root, so that its secret is told to nobody but a control.
#[derive(Serialize, Deserialize)]
pub struct Token {
    pub controls: Vec<SocketAddr>,
    pub root: String,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub secret: Secret,
}

#[derive(Serialize, Deserialize)]
pub struct Application {
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub secret: Secret,
    pub duties: BTreeSet<Duty>,
    pub control: Option<SocketAddr>,
    pub tunnel: Option<SocketAddr>,
    /// The id of a machine that has joined before, and whose certificates have expired.
    pub former: Option<Name>,
}

#[derive(Serialize, Deserialize)]
pub struct Admission {
    pub name: Name,
    pub papers: Vec<(Role, Papers)>,
    pub roster: Roster,
}

/// Or why not.
pub type Decision = Result<Admission, String>;

impl Token {
    pub fn encode(&self) -> Secret {
        Secret::new(format!("{PREFIX}{}", BASE64.encode(serde_json::to_vec(self).unwrap_or_default())))
    }

    /// Gives each role of the state folder its papers, and returns the machine's name.
    pub async fn redeem(self, settings: &Cluster, state: &StateDir) -> io::Result<Name> {
        let Admission { name, papers, roster } = self.apply(settings, Membership::machine_of(state)?).await?;
        for (role, papers) in papers {
            Membership::write(state, role, &Standing { papers: Some(papers), roster: Some(roster.clone()) })?;
        }
        Ok(name)
    }

    async fn apply(self, settings: &Cluster, former: Option<Name>) -> io::Result<Admission> {
        let Self { controls, root, secret } = self;
        let (duties, control, tunnel) = (settings.roles.clone(), settings.control(), settings.tunnel());
        let mut failures = Vec::new();
        for address in controls {
            let server = (address, papers::name_of(None, Role::Control));
            match papers::connect(&root, None, server, Protocol::Join).await {
                Ok(stream) => {
                    let (sender, mut answers) =
                        channel::over::<_, Decision>(stream, channel::MAX_FROM_LISTENER)?;
                    let _ = sender.send(Application { secret, duties, control, tunnel, former }).await;
                    let silence = || {
                        Err("control hung up; `porthole host list` shows whether the token is spent".into())
                    };
                    return answers
                        .receive()
                        .await
                        .map_or_else(silence, |(decision, _)| decision)
                        .map_err(io::Error::other);
                }
                Err(error) => failures.push(format!("{address}: {error}")),
            }
        }
        Err(io::Error::other(format!("no control in office answers ({})", failures.join("; "))))
    }
}

impl FromStr for Token {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let decode = || serde_json::from_slice(&BASE64.decode(text.trim().strip_prefix(PREFIX)?).ok()?).ok();
        decode().ok_or_else(|| io::Error::other("this is not a whole token of `porthole host invite`"))
    }
}
