//! The gateway's view of what each sandbox and its forks have spent of their token budgets. Control stores the counts,
//! and passes them between gateways.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use porthole_config::{Period, SandboxId};
use porthole_runtime::channel::{Closed, Sender};
use porthole_wire::token_budgets::Share;
use porthole_wire::watch::Report;
use tokio::sync::Notify;

/// The most calls in progress under one budget. With the size of the largest call, this bounds the overshoot.
const MAX_CALLS: u32 = 64;
const REPORT_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct TokenLedger {
    families: Mutex<HashMap<SandboxId, Weak<Family>>>,
    /// The families whose own shares have grown since they were reported.
    unreported: Mutex<HashMap<SandboxId, Arc<Family>>>,
    has_unreported: Notify,
}

/// The budgets that a sandbox shares with its forks.
pub(crate) struct Family {
    ledger: Arc<TokenLedger>,
    owner: SandboxId,
    accounts: Mutex<HashMap<String, Account>>,
    call_ended: Notify,
}

#[derive(Default)]
struct Account {
    /// What this process has spent in the current period.
    own: Option<Share>,
    others: HashMap<i64, Share>,
    calls: u32,
    /// What the calls in progress are still expected to spend.
    reserved: u64,
}

#[derive(Clone)]
pub(super) struct TokenBudget {
    pub(super) key: String,
    pub(super) tokens: NonZeroU64,
    pub(super) per: Period,
}

/// A call that has been admitted under some budgets.
pub(super) struct Reservation {
    family: Arc<Family>,
    budgets: Vec<TokenBudget>,
    tokens: u64,
}

impl TokenLedger {
    pub(super) fn family(self: &Arc<Self>, owner: &SandboxId) -> Arc<Family> {
        let mut families = self.families.lock();
        families.get(owner).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (ledger, owner) = (Arc::clone(self), owner.clone());
            let family =
                Arc::new(Family { ledger, owner, accounts: Mutex::default(), call_ended: Notify::new() });
            families.insert(family.owner.clone(), Arc::downgrade(&family));
            family
        })
    }

    /// Takes note of what other processes have spent.
    pub(super) fn merge(&self, shares: impl IntoIterator<Item = Share>) {
        for share in shares {
            let family = self.families.lock().get(&share.owner).and_then(Weak::upgrade);
            let Some(family) = family else { continue };
            let mut accounts = family.accounts.lock();
            let account = accounts.entry(share.budget.clone()).or_default();
            if account.own.as_ref().is_none_or(|own| own.id != share.id) {
                let known = account.others.entry(share.id).or_insert(share.clone());
                known.tokens = known.tokens.max(share.tokens);
            }
        }
    }

    /// Reports all of this process's shares, and then each share that grows, until the watch stream closes.
    pub(super) async fn keep_reporting(&self, reports: &Sender<Report>) -> Result<(), Closed> {
        let all = Vec::from_iter(self.families.lock().values().filter_map(Weak::upgrade));
        self.unreported.lock().extend(all.into_iter().map(|family| (family.owner.clone(), family)));
        loop {
            self.report(reports).await?;
            tokio::time::sleep(REPORT_INTERVAL).await;
            self.has_unreported.notified().await;
        }
    }

    pub(super) async fn report(&self, reports: &Sender<Report>) -> Result<(), Closed> {
        let families = std::mem::take(&mut *self.unreported.lock());
        let own = |family: Arc<Family>| {
            Vec::from_iter(family.accounts.lock().values().filter_map(|account| account.own.clone()))
        };
        let shares = Vec::from_iter(families.into_values().flat_map(own));
        if shares.is_empty() { Ok(()) } else { reports.send(Report::TokensSpent(shares)).await }
    }
}

impl Family {
    /// Admits a call while any of each budget remains. If the calls in progress are expected to use up a budget, waits
    /// to see whether they do. The error describes the spent budget, and has the seconds until it resets.
    pub(super) async fn admit(
        self: &Arc<Self>,
        budgets: Vec<TokenBudget>,
        expected: u64,
    ) -> Result<Reservation, (String, u64)> {
        loop {
            let mut call_ended = pin!(self.call_ended.notified());
            call_ended.as_mut().enable();
            if self.try_admit(&budgets, expected, Timestamp::now())? {
                return Ok(Reservation { family: Arc::clone(self), budgets, tokens: expected });
            }
            call_ended.await;
        }
    }

    fn try_admit(
        &self,
        budgets: &[TokenBudget],
        expected: u64,
        now: Timestamp,
    ) -> Result<bool, (String, u64)> {
        let (mut accounts, mut has_room) = (self.accounts.lock(), true);
        for TokenBudget { key, tokens, per } in budgets {
            let account = accounts.entry(key.clone()).or_default();
            account.expire(now);
            let spent = account.shares().map(|share| share.tokens).fold(0, u64::saturating_add);
            if spent >= tokens.get() {
                let period =
                    if *per == Period::Never { "the sandbox's life".into() } else { per.to_string() };
                let seconds =
                    account.end().map_or(0, |end| now.duration_until(end).as_secs().unsigned_abs()) + 1;
                return Err((
                    format!("its budget of {tokens} tokens in {period} is spent"),
                    seconds.min(u32::MAX.into()),
                ));
            }
            has_room &= account.calls < MAX_CALLS && spent.saturating_add(account.reserved) < tokens.get();
        }
        if has_room {
            for budget in budgets {
                let account = accounts.entry(budget.key.clone()).or_default();
                (account.calls, account.reserved) = (account.calls + 1, account.reserved + expected);
            }
        }
        Ok(has_room)
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        let mut families = self.ledger.families.lock();
        if families.get(&self.owner).is_some_and(|family| family.strong_count() == 0) {
            families.remove(&self.owner);
        }
    }
}

impl Account {
    fn shares(&self) -> impl Iterator<Item = &Share> {
        self.own.iter().chain(self.others.values())
    }

    fn end(&self) -> Option<Timestamp> {
        self.shares().map(|share| share.expires_at).min()
    }

    fn expire(&mut self, now: Timestamp) {
        self.own.take_if(|share| share.expires_at <= now);
        self.others.retain(|_, share| share.expires_at > now);
    }
}

impl Reservation {
    /// A period starts with the first tokens that are spent in it.
    pub(super) fn spend(&mut self, tokens: u64) {
        let (family, now) = (&self.family, Timestamp::now());
        if tokens == 0 || self.budgets.is_empty() {
            return;
        }
        let released = tokens.min(self.tokens);
        self.tokens -= released;
        for TokenBudget { key, per, .. } in &self.budgets {
            let mut accounts = family.accounts.lock();
            let account = accounts.entry(key.clone()).or_default();
            account.expire(now);
            let expires_at =
                account.end().unwrap_or(per.duration().map_or(Timestamp::MAX, |length| now + length));
            let new = || Share {
                owner: family.owner.clone(),
                budget: key.clone(),
                id: random_id(),
                expires_at,
                tokens: 0,
            };
            let own = account.own.get_or_insert_with(new);
            own.tokens = own.tokens.saturating_add(tokens);
            account.reserved -= released;
        }
        family.ledger.unreported.lock().insert(family.owner.clone(), Arc::clone(family));
        family.ledger.has_unreported.notify_one();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for budget in &self.budgets {
            if let Some(account) = self.family.accounts.lock().get_mut(&budget.key) {
                (account.calls, account.reserved) = (account.calls - 1, account.reserved - self.tokens);
            }
        }
        self.family.call_ended.notify_waiters();
    }
}

fn random_id() -> i64 {
    let mut bytes = [0; 8];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has randomness");
    i64::from_ne_bytes(bytes)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn budget(tokens: u64) -> Vec<TokenBudget> {
        vec![TokenBudget {
            key: "key".into(),
            tokens: tokens.try_into().unwrap(),
            per: Period::Seconds(3600),
        }]
    }

    fn family() -> Arc<Family> {
        Arc::<TokenLedger>::default().family(&"a".repeat(SandboxId::LENGTH).parse().unwrap())
    }

    #[tokio::test]
    async fn a_call_waits_for_the_calls_that_could_use_up_the_budget() {
        let family = family();
        let mut first = family.admit(budget(100), 150).await.unwrap();
        let mut second = Box::pin(family.admit(budget(100), 150));
        assert!((&mut second).now_or_never().is_none());
        first.spend(99);
        drop(first);
        second.await.unwrap().spend(1);
        assert_eq!(
            family.admit(budget(100), 1).await.err().unwrap().0,
            "its budget of 100 tokens in 1h is spent"
        );
        assert_eq!(family.try_admit(&budget(100), 1, Timestamp::now() + Duration::from_secs(3600)), Ok(true));
    }

    #[test]
    fn calls_that_understate_their_size_are_limited_by_number() {
        let family = family();
        let admitted = (0..1000).filter(|_| family.try_admit(&budget(100), 0, Timestamp::now()) == Ok(true));
        assert_eq!(admitted.count(), MAX_CALLS as usize);
    }

    #[tokio::test]
    async fn a_share_counts_once_however_often_and_late_it_comes() {
        let family = family();
        family.admit(budget(100), 1).await.unwrap().spend(10);
        let own = family.accounts.lock()["key"].own.clone().unwrap();
        let other = |tokens| Share { id: own.id ^ 1, tokens, ..own.clone() };
        family.ledger.merge([own.clone(), other(89), other(89), other(5)]);
        assert!(family.admit(budget(100), 1).await.is_ok() && family.admit(budget(99), 1).await.is_err());
    }
}
