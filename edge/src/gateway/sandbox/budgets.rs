//! Counts a sandbox's requests against its injections' budgets. The counts are saved in a file, so that a
//! restart does not reset them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::num::NonZeroU32;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::SystemTime;

use parking_lot::Mutex;
use porthole_config::Period;
use porthole_config::policy::Injection;
use serde::{Deserialize, Serialize};

pub(crate) struct Budgets {
    path: PathBuf,
    /// Keyed by [`Injection::budget_key`].
    periods: Mutex<HashMap<String, Usage>>,
}

/// The requests in the current period, which starts with its first request.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Usage {
    since: SystemTime,
    requests: u32,
}

impl Budgets {
    pub(crate) fn load(path: PathBuf) -> Self {
        // The file is overwritten without truncation, so ignore whatever follows the first JSON value.
        let text = fs::read(&path).unwrap_or_default();
        let periods = serde_json::Deserializer::from_slice(&text).into_iter().next().and_then(Result::ok);
        Self { path, periods: Mutex::new(periods.unwrap_or_default()) }
    }

    /// Charges one request to every injection's budget, or to none. The error has a description of the
    /// exhausted budget, and the seconds until it resets.
    pub(crate) fn spend(&self, injections: &[&Injection]) -> Result<(), (String, u64)> {
        let budgets: Vec<_> = injections
            .iter()
            .filter_map(|injection| {
                injection
                    .budget
                    .and_then(|budget| Some((&injection.budget_key, budget.requests?, budget.per)))
            })
            .collect();
        if budgets.is_empty() {
            return Ok(());
        }
        let (mut periods, now) = (self.periods.lock(), SystemTime::now());
        let charge = |(key, requests, per): (&String, NonZeroU32, Period)| {
            let age = |usage: &Usage| now.duration_since(usage.since).unwrap_or_default();
            let left = |usage: &Usage| per.duration().map(|length| length.saturating_sub(age(usage)));
            let current =
                periods.get(key).copied().filter(|usage| left(usage).is_none_or(|left| !left.is_zero()));
            let usage = current.unwrap_or(Usage { since: now, requests: 0 });
            if usage.requests >= requests.get() {
                let period = if per == Period::Never { "the sandbox's life".into() } else { per.to_string() };
                let seconds = left(&usage).map_or(u32::MAX.into(), |left| left.as_secs() + 1);
                return Err((format!("the injection's budget is {requests} requests in {period}"), seconds));
            }
            Ok((key.clone(), Usage { requests: usage.requests + 1, ..usage }))
        };
        let usage: Vec<_> = budgets.into_iter().map(charge).collect::<Result<_, _>>()?;
        periods.extend(usage);

        let file = File::options().write(true).create(true).truncate(false).open(&self.path);
        if let Err(error) = file.and_then(|file| file.write_all_at(&serde_json::to_vec(&*periods)?, 0)) {
            tracing::debug!(%error, "cannot save a budget; a restart of the gateway will reset it");
        }
        Ok(())
    }
}
