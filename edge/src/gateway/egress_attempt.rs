//! One connection, UDP flow or HTTP request of a guest, from its verdict to its entry in the egress log.

use std::sync::Arc;

use jiff::Timestamp;
use porthole_config::address::Peer;
use porthole_config::approval::Scope;
use porthole_config::log::{Event, Protocol};
use porthole_config::policy::{Attempt, Cause, Content, Evaluator, Injection, Outcome, Policy, Verdict};
use porthole_config::{Host, HostPattern, Name};
use porthole_wire::plugins::StoredSecret;

use super::sandbox::{Flow, Rules, Sandbox, SignedIn};
use crate::proxy::failure::{Code, Failure};
use crate::proxy::plugins::PluginRegistry;
use crate::proxy::{Registration, ResetHandle, Resettable};

/// Writes the log entry when dropped, so that no early return or cancellation can skip the entry.
pub(super) struct EgressAttempt {
    pub(super) sandbox: Arc<Sandbox>,
    pub(super) rules: Arc<Rules>,
    pub(super) attempt: Attempt,
    pub(super) event: Event,
    pub(super) signed_in: Option<SignedIn>,
    last_evaluation: Option<Evaluation>,
    is_logged: bool,
}

/// A verdict with its inputs, which callers may have changed since.
struct Evaluation {
    rules: Arc<Rules>,
    attempt: Attempt,
    verdict: Verdict,
}

impl EgressAttempt {
    pub(super) fn begin(sandbox: &Arc<Sandbox>, protocol: Protocol, attempt: Attempt) -> Self {
        let event = Event::of(protocol, &attempt);
        Self {
            sandbox: Arc::clone(sandbox),
            rules: sandbox.rules(),
            attempt,
            event,
            signed_in: None,
            last_evaluation: None,
            is_logged: false,
        }
    }

    /// Begins a call that a plugin makes itself. `policy`, which allows the injection's `fetch` hosts,
    /// replaces the sandbox's policy and restriction. The ceiling still applies.
    pub(super) fn for_plugin(
        sandbox: &Arc<Sandbox>,
        protocol: Protocol,
        attempt: Attempt,
        plugin: Name,
        policy: Option<Arc<Policy>>,
    ) -> Self {
        let mut egress = Self::begin(sandbox, protocol, attempt);
        let evaluator = Evaluator { policy, restriction: None, ..egress.rules.evaluator.clone() };
        egress.rules = Arc::new(Rules::new(egress.rules.config.clone(), evaluator));
        // The path is not logged, since a plugin may put a secret in the path.
        (egress.event.plugin, egress.event.path) = (Some(plugin), None);
        egress
    }

    /// Enforces the policy: records the verdict in the event, and returns the guest's error unless the attempt may
    /// pass at once.
    pub(super) fn evaluate(&mut self) -> Result<(), Failure> {
        match self.evaluate_or_ask()?.outcome {
            Outcome::Allowed | Outcome::Audited => Ok(()),
            Outcome::Asked | Outcome::Denied => {
                self.event.verdict = Outcome::Denied;
                Err(self.denial())
            }
        }
    }

    /// Like [`Self::evaluate`], for a caller that can hold the attempt.
    pub(super) fn evaluate_or_ask(&mut self) -> Result<Verdict, Failure> {
        let verdict = self.rules.evaluator.evaluate(&self.attempt);
        self.event.set_verdict(&verdict);
        let (rules, attempt) = (Arc::clone(&self.rules), self.attempt.clone());
        self.last_evaluation = Some(Evaluation { rules, attempt, verdict: verdict.clone() });
        match verdict.outcome {
            Outcome::Allowed | Outcome::Audited | Outcome::Asked => Ok(verdict),
            Outcome::Denied => Err(self.denial()),
        }
    }

    /// Like [`Self::evaluate_or_ask`], under the sandbox's current rules and grants.
    pub(super) fn apply_grants(&mut self) -> Result<Verdict, Failure> {
        self.rules = self.sandbox.rules();
        let verdict = self.evaluate_or_ask()?;
        let (scope, now) = (Scope::of(&self.attempt, &verdict), Timestamp::now());
        let grant = self
            .rules
            .config
            .grants
            .iter()
            .find(|grant| grant.expires_at > now && grant.scope.covers(&scope));
        let Some(grant) = grant.filter(|_| verdict.outcome == Outcome::Asked) else { return Ok(verdict) };
        (self.attempt.approved_by, self.event.approval) =
            (Some(grant.scope.approver()), Some(grant.id.clone()));
        self.evaluate_or_ask()
    }

    /// The injections that run on this request. `rules` are the attempt's own.
    pub(super) fn running_injections<'a>(&self, rules: &'a Rules) -> Vec<&'a Injection> {
        let (details, has_tls) = (self.attempt.details.as_deref(), self.event.protocol == Protocol::Https);
        let mut injections = rules.evaluator.injections(&self.attempt);
        injections.retain(|injection| {
            matches!(&self.attempt.content, Content::Request(line) if injection.applies(line, details, has_tls) == Some(true))
        });
        injections
    }

    /// Looks up a secret that the gateway itself uses for `injection`, and checks its pins.
    pub(super) fn secret(
        &mut self,
        stored: &PluginRegistry,
        injection: &Injection,
        name: &Name,
    ) -> Result<Arc<StoredSecret>, Failure> {
        let name = self.rules.config.name.sibling(self.rules.config.bound_secret(name));
        let Some((secret, host)) = stored.secret(&name).zip(self.attempt.host.name()) else {
            return Err(self.fail(Code::PluginFailed, format!("the secret `{}` is not set", name.name)));
        };
        match injection.pin_violation(&HostPattern::Exactly(host.clone()), &secret.pins) {
            Some(violation) => {
                Err(self.refuse(Cause::Pin, format!("the secret `{}` {violation}", name.name)))
            }
            None => Ok(secret),
        }
    }

    /// Enforces the policy for the address that is about to be used.
    pub(super) fn evaluate_at(&mut self, peer: Option<Peer>) -> Result<(), Failure> {
        let is_allowed = self.last_evaluation.take().is_some_and(|last| {
            last.verdict.outcome == Outcome::Allowed
                && matches!(last.attempt, Attempt { host: Host::Name(_), peer: None, .. })
                && Arc::ptr_eq(&last.rules, &self.rules)
                && last.attempt == self.attempt
                && peer.is_some_and(|peer| self.rules.evaluator.holds_at(&last.verdict, peer))
        });
        self.attempt.peer = peer;
        self.event.address = peer.map(|peer| peer.address).filter(|_| self.attempt.host.name().is_some());
        self.recheck().and_then(|()| if is_allowed { Ok(()) } else { self.evaluate() })
    }

    /// Evaluates the attempt again if the sandbox's rules have changed. A denial is logged even if the
    /// attempt already has an entry.
    pub(super) fn recheck(&mut self) -> Result<(), Failure> {
        if self.event.plugin.is_some() {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.rules, self.sandbox.rules());
        if Arc::ptr_eq(&before, &self.rules) {
            return Ok(());
        }
        let has_grant = |rules: &Rules| {
            rules.config.grants.iter().any(|grant| Some(&grant.id) == self.event.approval.as_ref())
        };
        if has_grant(&before) && !has_grant(&self.rules) {
            self.attempt.approved_by = None;
        }
        self.evaluate().inspect_err(|_| self.is_logged = false)?;
        if self.rules.misses_injection(self.event.protocol, &self.attempt) {
            return Err(self.refuse(Cause::NotHttp, "an injection has just been added"));
        } else if self.signed_in.as_ref().is_some_and(|used| !self.rules.has_same_login(&self.attempt, used))
        {
            return Err(self.refuse(Cause::Unsupported, "its injection has just changed"));
        }
        Ok(())
    }

    /// Registers the connections, so that a policy change that denies this attempt resets them. Dropping the
    /// result ends the registration.
    pub(super) fn track(
        &mut self,
        upstream: impl Into<Resettable>,
        guest: Option<ResetHandle>,
    ) -> Result<Registration<Flow>, Failure> {
        let flow = Flow {
            protocol: self.event.protocol,
            attempt: self.attempt.clone(),
            approval: self.event.approval.clone(),
            guest,
            signed_in: self.signed_in.clone(),
        };
        let entry = self.sandbox.flows.register(upstream, flow);
        self.recheck().map(|()| entry)
    }

    /// Denies the attempt for a reason other than the policy's rules, and returns the guest's error.
    pub(super) fn refuse(&mut self, cause: Cause, reason: impl Into<String>) -> Failure {
        self.event.set_denied(cause, reason.into());
        self.denial()
    }

    /// Records that an allowed attempt has failed, and returns the guest's error.
    pub(super) fn fail(&mut self, code: Code, reason: impl Into<String>) -> Failure {
        let reason = reason.into();
        let failure = code.because(format!("{} failed: {reason}.", self.event.describe()));
        match self.event.verdict {
            Outcome::Allowed => self.event.reason = Some(reason),
            // The event already has the policy's reason, which matters more.
            Outcome::Audited | Outcome::Asked | Outcome::Denied => {}
        }
        failure
    }

    /// Writes the log entry without waiting for the drop, for a flow that may last long.
    pub(super) fn log_now(&mut self) {
        if !std::mem::replace(&mut self.is_logged, true) {
            self.sandbox.record(self.event.clone(), 1);
        }
    }

    /// Discards the log entry of a connection whose TLS session or requests get their own entries.
    pub(super) fn supersede(mut self) {
        self.is_logged = true;
    }

    fn denial(&self) -> Failure {
        let (what, reason) = (self.event.describe(), self.event.reason.as_deref().unwrap_or_default());
        let code = match self.event.cause {
            Some(Cause::Quarantine) => Code::Quarantined,
            Some(Cause::Limit) => Code::RateLimited,
            _ => Code::EgressDenied,
        };
        code.because(match (self.event.cause, &self.rules.config.policy) {
            (Some(Cause::Quarantine), _) => format!("This sandbox is in quarantine, so {what} is denied."),
            (Some(Cause::Limit), _) => format!("This sandbox has reached a limit: {reason}."),
            (Some(Cause::Restriction), _) => format!("This sandbox's network options deny {what}."),
            (Some(Cause::Ceiling), _) => format!("The operator denies {what}: {reason}."),
            (Some(Cause::Rejected | Cause::Unanswered), _) => {
                format!("{what} needs a person's approval, and {reason}.")
            }
            (_, Some(policy)) => format!("The policy `{policy}` denies {what}: {reason}."),
            (_, None) => format!("This sandbox has no policy, so {what} is denied."),
        })
    }
}

impl Drop for EgressAttempt {
    fn drop(&mut self) {
        if !self.is_logged {
            self.sandbox.record(std::mem::take(&mut self.event), 1);
        }
    }
}
