//! How many requests a sandbox has had injected. It is kept in a file, so that a restart refills nothing.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use porthole_config::Period;
use porthole_config::policy::{Budget, Injection};
use serde::{Deserialize, Serialize};

pub(super) struct Budgets {
    path: PathBuf,
    /// By the injection's subject.
    periods: Mutex<HashMap<String, Spent>>,
}

/// A period starts with its first request.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Spent {
    since: SystemTime,
    requests: u32,
}

impl Budgets {
    pub(super) fn load(path: PathBuf) -> Self {
        // A shorter text is written over a longer one, whose end then stays.
        let text = fs::read(&path).unwrap_or_default();
        let periods = serde_json::Deserializer::from_slice(&text).into_iter().next().and_then(Result::ok);
        Self { path, periods: Mutex::new(periods.unwrap_or_default()) }
    }

    /// Takes one request from each, or from none. The error has the limit, and the seconds until it lifts.
    pub(super) fn spend(&self, injections: &[&Injection]) -> Result<(), (String, u64)> {
        let budgets: Vec<_> =
            injections.iter().filter_map(|injection| Some((&injection.subject, injection.budget?))).collect();
        if budgets.is_empty() {
            return Ok(());
        }
        let (mut periods, now) =
            (self.periods.lock().unwrap_or_else(PoisonError::into_inner), SystemTime::now());
        let after = |(subject, Budget { requests, per }): (&String, Budget)| {
            let left = |spent: &Spent| {
                per.duration()
                    .map(|length| length.saturating_sub(now.duration_since(spent.since).unwrap_or_default()))
            };
            let current =
                periods.get(subject).copied().filter(|spent| left(spent).is_none_or(|left| !left.is_zero()));
            let spent = current.unwrap_or(Spent { since: now, requests: 0 });
            if spent.requests >= requests.get() {
                let span = if per == Period::Never { "the sandbox's life".into() } else { per.to_string() };
                let seconds = left(&spent).map_or(u32::MAX.into(), |left| left.as_secs() + 1);
                return Err((format!("the injection's budget is {requests} requests in {span}"), seconds));
            }
            Ok((subject.clone(), Spent { requests: spent.requests + 1, ..spent }))
        };
        let spent: Vec<_> = budgets.into_iter().map(after).collect::<Result<_, _>>()?;
        periods.extend(spent);

        let file = File::options().write(true).create(true).truncate(false).open(&self.path);
        if let Err(error) = file.and_then(|file| file.write_all_at(&serde_json::to_vec(&*periods)?, 0)) {
            tracing::debug!(%error, "cannot keep a budget; it holds until the gateway ends");
        }
        Ok(())
    }
}
