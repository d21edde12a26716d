//! Decides when to order one name's certificate, and when to ask the authority for renewal information (ARI). No I/O.

use std::ops::Range;

use jiff::{SignedDuration, Timestamp};

/// The wait after each failure in a row, as Let's Encrypt's integration guide suggests.
const BACKOFF: [SignedDuration; 4] = [minutes(1), minutes(10), minutes(100), minutes(24 * 60)];
/// RFC 9773 suggests these bounds on the authority's polling interval, and the default.
const MIN_POLL: SignedDuration = minutes(1);
const MAX_POLL: SignedDuration = minutes(24 * 60);
const DEFAULT_POLL: SignedDuration = minutes(6 * 60);
/// Stops a loop of orders if the authority wants every new certificate renewed at once.
const MIN_AGE: SignedDuration = minutes(60);

pub(super) type Window = Range<Timestamp>;

#[derive(Default)]
pub(super) struct Schedule {
    failures: usize,
    retry_at: Option<Timestamp>,
    issued_at: Option<Timestamp>,
    /// The authority's window, and the time chosen in it.
    suggestion: Option<(Window, Timestamp)>,
    poll_at: Option<Timestamp>,
    failed_polls: usize,
}

impl Schedule {
    /// The schedule of a certificate that has just been issued.
    pub(super) fn issued(now: Timestamp) -> Self {
        Self { issued_at: Some(now), ..Self::default() }
    }

    /// `validity` is that of the current certificate, if there is one.
    pub(super) fn order_at(&self, validity: Option<&Window>) -> Timestamp {
        let renew_at = validity.map(|validity| {
            let usual = point_in(validity, 2.0 / 3.0);
            let Some((_, suggested)) = self.suggestion else { return usual };
            let earliest = self.issued_at.map_or(Timestamp::MIN, |issued_at| usual.min(issued_at + MIN_AGE));
            // Whatever the authority suggests, leave time for retries.
            suggested.max(earliest).min(point_in(validity, 0.9))
        });
        renew_at.max(self.retry_at).unwrap_or(Timestamp::UNIX_EPOCH)
    }

    /// `None` once the certificate has expired, when RFC 9773 forbids asking.
    pub(super) fn poll_at(&self, validity: &Window, now: Timestamp) -> Option<Timestamp> {
        Some(self.poll_at.unwrap_or(Timestamp::UNIX_EPOCH)).filter(|poll_at| now.max(*poll_at) < validity.end)
    }

    /// Returns the time of the next attempt.
    pub(super) fn record_failure(
        &mut self,
        validity: Option<&Window>,
        retry_after: Option<Timestamp>,
        now: Timestamp,
    ) -> Timestamp {
        let mut backoff = BACKOFF[self.failures.min(BACKOFF.len() - 1)];
        // A short-lived certificate would expire during a day's wait.
        if let Some(validity) = validity.filter(|validity| now < validity.end) {
            backoff = backoff.min(validity.end.duration_since(now) / 2).max(BACKOFF[0]);
        }
        self.failures += 1;
        *self.retry_at.insert((now + backoff).max(retry_after.unwrap_or(now)))
    }

    pub(super) fn record_failed_poll(&mut self, retry_after: Option<Timestamp>, now: Timestamp) {
        let backoff = BACKOFF[self.failed_polls.min(BACKOFF.len() - 1)].min(DEFAULT_POLL);
        self.failed_polls += 1;
        self.poll_at = Some(retry_after.unwrap_or(now).clamp(now + backoff, now + MAX_POLL));
    }

    /// `window` is `None` if the authority has no ARI. `random`, from 0 to 1, picks the time in a new window.
    pub(super) fn record_poll(
        &mut self,
        window: Option<Window>,
        retry_after: Option<Timestamp>,
        random: f64,
        now: Timestamp,
    ) {
        let interval = retry_after.map_or(DEFAULT_POLL, |time| time.duration_since(now));
        self.poll_at = Some(now + interval.clamp(MIN_POLL, MAX_POLL));
        self.failed_polls = 0;
        // Picking again at each poll would favour the start of the window.
        if let Some(window) = window
            && self.suggestion.as_ref().is_none_or(|(known, _)| *known != window)
        {
            self.suggestion = Some((window.clone(), point_in(&window, random)));
        }
    }
}

fn point_in(window: &Window, fraction: f64) -> Timestamp {
    let seconds = window.end.duration_since(window.start).as_secs() as f64 * fraction;
    window.start + SignedDuration::from_secs(seconds as i64)
}

const fn minutes(count: i64) -> SignedDuration {
    SignedDuration::from_mins(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 24 * 60;

    fn at(minute: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + minutes(minute)
    }

    #[test]
    fn failures_back_off_to_a_day_but_not_past_the_certificates_expiry() {
        let mut schedule = Schedule::default();
        for wait in [1, 10, 100, DAY, DAY] {
            schedule.record_failure(None, None, at(0));
            assert_eq!(schedule.order_at(None), at(wait));
        }
        let validity = at(0)..at(600);
        for (now, retry_after, next) in [
            (400, None, 500),
            (599, None, 600),
            (600, None, 600 + DAY),
            (400, Some(700), 700),
            (400, Some(401), 500),
        ] {
            schedule.record_failure(Some(&validity), retry_after.map(at), at(now));
            assert_eq!(schedule.order_at(Some(&validity)), at(next));
        }
    }

    #[test]
    fn renewal_follows_the_suggested_window_within_bounds() {
        let (validity, mut schedule) = (at(0)..at(900), Schedule::issued(at(0)));
        assert_eq!(schedule.order_at(Some(&validity)), at(600));
        for (window, random, due) in [
            (Some(700..800), 0.5, 750),
            (Some(700..800), 0.0, 750),
            (None, 0.0, 750),
            (Some(100..200), 0.25, 125),
            (Some(-20..-10), 0.5, 60),
            (Some(1000..2000), 0.5, 810),
        ] {
            schedule.record_poll(window.map(|window| at(window.start)..at(window.end)), None, random, at(0));
            assert_eq!(schedule.order_at(Some(&validity)), at(due));
        }
    }

    #[test]
    fn polls_follow_retry_after_within_bounds_and_end_at_expiry() {
        let (validity, mut schedule) = (at(0)..at(2 * DAY), Schedule::default());
        for (retry_after, next) in [(None, 360), (Some(30), 30), (Some(0), 1), (Some(7 * DAY), DAY)] {
            schedule.record_poll(None, retry_after.map(at), 0.0, at(0));
            assert_eq!(schedule.poll_at(&validity, at(0)), Some(at(next)));
        }
        for (retry_after, next) in [(None, 1), (Some(20), 20), (Some(20), 100), (None, 360)] {
            schedule.record_failed_poll(retry_after.map(at), at(0));
            assert_eq!(schedule.poll_at(&validity, at(0)), Some(at(next)));
        }
        assert_eq!(schedule.poll_at(&validity, at(2 * DAY)), None);
    }
}
