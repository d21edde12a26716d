//! What all logins share: the verdict, pins, budget and revocation of a connection to the server.

use std::sync::Arc;
use std::time::Duration;

use porthole_config::log::Protocol;
use porthole_config::policy::{Attempt, Cause, Content, Injection};
use porthole_wire::plugins::StoredSecret;

use crate::gateway::connection::GuestConnection;
use crate::gateway::egress_attempt::EgressAttempt;
use crate::gateway::sandbox::{Flow, Rules, SignedIn};
use crate::gateway::upstream::UpstreamStream;
use crate::proxy::failure::Failure;
use crate::proxy::{Registration, Socket};

/// The time that the guest has to begin, and the time that the server has to accept the login.
pub(super) const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection to the server, on which nothing has been sent.
pub(super) struct Upstream {
    pub(super) stream: UpstreamStream,
    /// The password or private key.
    pub(super) secret: Option<Arc<StoredSecret>>,
    pub(super) certificate: Option<Arc<StoredSecret>>,
    /// Keep this for the length of the session.
    pub(super) registration: Registration<Flow>,
}

pub(super) fn begin(connection: &GuestConnection, protocol: Protocol) -> EgressAttempt {
    connection.begin(protocol, Attempt { content: Content::ServerFirst, ..connection.by_address.clone() })
}

impl Upstream {
    /// `injection` is the login of `rules`. Fails if those no longer hold.
    pub(super) async fn connect(
        connection: &GuestConnection,
        guest: &Socket,
        egress: &mut EgressAttempt,
        rules: &Rules,
        injection: &Injection,
    ) -> Result<Self, Failure> {
        let (stream, stored) =
            (connection.connect_if_approved(guest, egress).await?, &connection.shared.plugins);
        let mut read =
            |name: &Option<_>| name.as_ref().map(|name| egress.secret(stored, injection, name)).transpose();
        let (secret, certificate) = (read(&injection.login_secret)?, read(&injection.client_certificate)?);
        let signed_in = SignedIn {
            fingerprints: rules
                .login_injections(&egress.attempt)
                .iter()
                .map(|used| used.fingerprint.clone())
                .collect(),
            secrets: secret.iter().chain(&certificate).cloned().collect(),
        };
        egress.signed_in = Some(signed_in.clone());
        let registration = egress.track(stream.socket.reset_handle(), Some(guest.reset_handle()))?;
        if !signed_in.has_its_secrets(stored) || !egress.rules.has_same_login(&egress.attempt, &signed_in) {
            return Err(egress.refuse(Cause::Unsupported, "its injection or its secret has just changed"));
        }
        Ok(Self { stream, secret, certificate, registration })
    }

    /// Counts one login against the budget, and names the secrets in the log.
    pub(super) fn charge(&self, egress: &mut EgressAttempt, injection: &Injection) -> Result<(), Failure> {
        egress
            .sandbox
            .budgets
            .spend(&[injection])
            .map_err(|(limit, _)| egress.refuse(Cause::Limit, limit))?;
        egress.event.secrets =
            self.secret.iter().chain(&self.certificate).map(|used| used.name.name.clone()).collect();
        Ok(())
    }
}
