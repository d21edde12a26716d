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
    by_owner: Mutex<HashMap<SandboxId, Weak<SharedBudgets>>>,
    /// The budgets whose own shares have grown since they were reported.
    unreported: Mutex<HashMap<SandboxId, Arc<SharedBudgets>>>,
    has_unreported: Notify,
}

/// The budgets that a sandbox shares with its forks.
pub(crate) struct SharedBudgets {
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
pub(super) struct TokenReservation {
    shared: Arc<SharedBudgets>,
    budgets: Vec<TokenBudget>,
    tokens: u64,
}

impl TokenLedger {
    pub(super) fn budgets_of(self: &Arc<Self>, owner: &SandboxId) -> Arc<SharedBudgets> {
        let mut by_owner = self.by_owner.lock();
        by_owner.get(owner).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (ledger, owner) = (Arc::clone(self), owner.clone());
            let shared = Arc::new(SharedBudgets {
                ledger,
                owner,
                accounts: Mutex::default(),
                call_ended: Notify::new(),
            });
            by_owner.insert(shared.owner.clone(), Arc::downgrade(&shared));
            shared
        })
    }

    /// Takes note of what other processes have spent.
    pub(super) fn merge(&self, shares: impl IntoIterator<Item = Share>) {
        for share in shares {
            let shared = self.by_owner.lock().get(&share.owner).and_then(Weak::upgrade);
            let Some(shared) = shared else { continue };
            let mut accounts = shared.accounts.lock();
            let account = accounts.entry(share.budget.clone()).or_default();
            if account.own.as_ref().is_none_or(|own| own.id != share.id) {
                let known = account.others.entry(share.id).or_insert(share.clone());
                known.tokens = known.tokens.max(share.tokens);
            }
        }
    }

    /// Reports all of this process's shares, and then each share that grows, until the watch stream closes.
    pub(super) async fn keep_reporting(&self, reports: &Sender<Report>) -> Result<(), Closed> {
        let all = Vec::from_iter(self.by_owner.lock().values().filter_map(Weak::upgrade));
        self.unreported.lock().extend(all.into_iter().map(|shared| (shared.owner.clone(), shared)));
        loop {
            self.report(reports).await?;
            tokio::time::sleep(REPORT_INTERVAL).await;
            self.has_unreported.notified().await;
        }
    }

    pub(super) async fn report(&self, reports: &Sender<Report>) -> Result<(), Closed> {
        let by_owner = std::mem::take(&mut *self.unreported.lock());
        let own = |shared: Arc<SharedBudgets>| {
            Vec::from_iter(shared.accounts.lock().values().filter_map(|account| account.own.clone()))
        };
        let shares = Vec::from_iter(by_owner.into_values().flat_map(own));
        if shares.is_empty() { Ok(()) } else { reports.send(Report::TokensSpent(shares)).await }
    }
}

impl SharedBudgets {
    /// Admits a call while any of each budget remains. If the calls in progress are expected to use up a budget, waits
    /// to see whether they do. The error describes the spent budget, and has the seconds until it resets.
    pub(super) async fn admit(
        self: &Arc<Self>,
        budgets: Vec<TokenBudget>,
        expected: u64,
    ) -> Result<TokenReservation, (String, u64)> {
        loop {
            let mut call_ended = pin!(self.call_ended.notified());
            call_ended.as_mut().enable();
            if self.try_admit(&budgets, expected, Timestamp::now())? {
                return Ok(TokenReservation { shared: Arc::clone(self), budgets, tokens: expected });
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

impl Drop for SharedBudgets {
    fn drop(&mut self) {
        let mut by_owner = self.ledger.by_owner.lock();
        if by_owner.get(&self.owner).is_some_and(|shared| shared.strong_count() == 0) {
            by_owner.remove(&self.owner);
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

impl TokenReservation {
    /// A period starts with the first tokens that are spent in it.
    pub(super) fn spend(&mut self, tokens: u64) {
        let (shared, now) = (&self.shared, Timestamp::now());
        if tokens == 0 || self.budgets.is_empty() {
            return;
        }
        let released = tokens.min(self.tokens);
        self.tokens -= released;
        for TokenBudget { key, per, .. } in &self.budgets {
            let mut accounts = shared.accounts.lock();
            let account = accounts.entry(key.clone()).or_default();
            account.expire(now);
            let expires_at =
                account.end().unwrap_or(per.duration().map_or(Timestamp::MAX, |length| now + length));
            let new = || Share {
                owner: shared.owner.clone(),
                budget: key.clone(),
                id: random_id(),
                expires_at,
                tokens: 0,
            };
            let own = account.own.get_or_insert_with(new);
            own.tokens = own.tokens.saturating_add(tokens);
            account.reserved -= released;
        }
        shared.ledger.unreported.lock().insert(shared.owner.clone(), Arc::clone(shared));
        shared.ledger.has_unreported.notify_one();
    }
}

impl Drop for TokenReservation {
    fn drop(&mut self) {
        for budget in &self.budgets {
            if let Some(account) = self.shared.accounts.lock().get_mut(&budget.key) {
                (account.calls, account.reserved) = (account.calls - 1, account.reserved - self.tokens);
            }
        }
        self.shared.call_ended.notify_waiters();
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

    fn shared() -> Arc<SharedBudgets> {
        Arc::<TokenLedger>::default().budgets_of(&"a".repeat(SandboxId::LENGTH).parse().unwrap())
    }

    #[tokio::test]
    async fn a_call_waits_for_the_calls_that_could_use_up_the_budget() {
        let shared = shared();
        let mut first = shared.admit(budget(100), 150).await.unwrap();
        let mut second = Box::pin(shared.admit(budget(100), 150));
        assert!((&mut second).now_or_never().is_none());
        first.spend(99);
        drop(first);
        second.await.unwrap().spend(1);
        assert_eq!(
            shared.admit(budget(100), 1).await.err().unwrap().0,
            "its budget of 100 tokens in 1h is spent"
        );
        assert_eq!(shared.try_admit(&budget(100), 1, Timestamp::now() + Duration::from_secs(3600)), Ok(true));
    }

    #[test]
    fn calls_that_understate_their_size_are_limited_by_number() {
        let shared = shared();
        let admitted = (0..1000).filter(|_| shared.try_admit(&budget(100), 0, Timestamp::now()) == Ok(true));
        assert_eq!(admitted.count(), MAX_CALLS as usize);
    }

    #[tokio::test]
    async fn a_share_counts_once_however_often_and_late_it_comes() {
        let shared = shared();
        shared.admit(budget(100), 1).await.unwrap().spend(10);
        let own = shared.accounts.lock()["key"].own.clone().unwrap();
        let other = |tokens| Share { id: own.id ^ 1, tokens, ..own.clone() };
        shared.ledger.merge([own.clone(), other(89), other(89), other(5)]);
        assert!(shared.admit(budget(100), 1).await.is_ok() && shared.admit(budget(99), 1).await.is_err());
    }
}
