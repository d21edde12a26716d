//! One attempt of a guest's, from its verdict to its entry in the log.

use std::sync::Arc;

use porthole_config::Name;
use porthole_config::address::Peer;
use porthole_config::log::{Event, Protocol};
use porthole_config::policy::{Attempt, Cause, Evaluator, Outcome, Policy};

use super::sandbox::{Flow, Rules, Sandbox};
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{Registration, ResetHandle, Resettable};

/// Dropping it writes the entry, so that no way out of a function can skip that.
pub(super) struct Trip {
    pub(super) sandbox: Arc<Sandbox>,
    pub(super) rules: Arc<Rules>,
    pub(super) attempt: Attempt,
    pub(super) event: Event,
    is_written: bool,
}

impl Trip {
    pub(super) fn begin(sandbox: &Arc<Sandbox>, protocol: Protocol, attempt: Attempt) -> Self {
        let event = Event::of(protocol, &attempt);
        Self { sandbox: Arc::clone(sandbox), rules: sandbox.rules(), attempt, event, is_written: false }
    }

    /// A plugin's own call. In place of the sandbox's policy stands the list of hosts that it may call.
    pub(super) fn of_plugin(
        sandbox: &Arc<Sandbox>,
        protocol: Protocol,
        attempt: Attempt,
        plugin: Name,
        policy: Option<Arc<Policy>>,
    ) -> Self {
        let mut trip = Self::begin(sandbox, protocol, attempt);
        trip.rules = Arc::new(Rules::new(
            trip.rules.egress.clone(),
            Evaluator { policy, ..trip.rules.evaluator.clone() },
        ));
        // Its path is not entered, since a plugin may put a secret there.
        (trip.event.plugin, trip.event.path) = (Some(plugin), None);
        trip
    }

    pub(super) fn judge(&mut self) -> Result<(), Failure> {
        let verdict = self.rules.evaluator.evaluate(&self.attempt);
        self.event.set_verdict(&verdict);
        if verdict.passes() { Ok(()) } else { Err(self.denial()) }
    }

    /// Judges again, now that it is known where the attempt leads.
    pub(super) fn judge_at(&mut self, peer: Option<Peer>) -> Result<(), Failure> {
        self.attempt.peer = peer;
        self.event.address = peer.map(|peer| peer.address).filter(|_| self.attempt.host.name().is_some());
        self.keep_up().and_then(|()| self.judge())
    }

    /// Judges again if the rules have changed. A denial gets an entry of its own.
    pub(super) fn keep_up(&mut self) -> Result<(), Failure> {
        if self.event.plugin.is_some() {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.rules, self.sandbox.rules());
        if Arc::ptr_eq(&before, &self.rules) {
            return Ok(());
        }
        self.judge().inspect_err(|_| self.is_written = false)?;
        if self.rules.misses_injection(self.event.protocol, &self.attempt) {
            return Err(self.refuse(Cause::NotHttp, "an injection has just been added".into()));
        }
        Ok(())
    }

    /// Until the result is dropped, a change that forbids this attempt cuts these connections.
    pub(super) fn track(
        &mut self,
        upstream: impl Into<Resettable>,
        guest: Option<ResetHandle>,
    ) -> Result<Registration<Flow>, Failure> {
        let flow = Flow { protocol: self.event.protocol, attempt: self.attempt.clone(), guest };
        let entry = self.sandbox.flows.register(upstream, flow);
        self.keep_up().map(|()| entry)
    }

    pub(super) fn refuse(&mut self, cause: Cause, reason: String) -> Failure {
        self.event.set_denied(cause, reason);
        self.denial()
    }

    /// For what was allowed, and did not work.
    pub(super) fn fail(&mut self, code: Code, reason: String) -> Failure {
        let failure = code.because(format!("{} failed: {reason}.", self.event.describe()));
        if self.event.verdict == Outcome::Allowed {
            self.event.reason = Some(reason);
        }
        failure
    }

    /// Writes the entry now, for something that may go on for long.
    pub(super) fn write(&mut self) {
        if !std::mem::replace(&mut self.is_written, true) {
            self.sandbox.write(self.event.clone(), 1);
        }
    }

    /// For a connection whose requests, or whose TLS, will have entries of their own.
    pub(super) fn supersede(mut self) {
        self.is_written = true;
    }

    fn denial(&self) -> Failure {
        let (what, reason) = (self.event.describe(), self.event.reason.as_deref().unwrap_or_default());
        match (self.event.cause, &self.rules.egress.policy) {
            (Some(Cause::Quarantine), _) => {
                Code::Quarantined.because(format!("This sandbox is in quarantine, so {what} is denied."))
            }
            (Some(Cause::Limit), _) => {
                Code::RateLimited.because(format!("This sandbox is doing too much: {reason}."))
            }
            (Some(Cause::Ceiling), _) => {
                Code::EgressDenied.because(format!("The operator denies {what}: {reason}."))
            }
            (_, Some(policy)) => {
                Code::EgressDenied.because(format!("The policy `{policy}` denies {what}: {reason}."))
            }
            (_, None) => {
                Code::EgressDenied.because(format!("This sandbox has no policy, so {what} is denied."))
            }
        }
    }
}

impl Drop for Trip {
    fn drop(&mut self) {
        self.write();
    }
}
