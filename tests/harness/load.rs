//! Background load during a test.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::eventually;

/// Repeats each load on its own thread while `events` runs. `events` receives a function that waits until every load
/// has completed one more full round.
pub(crate) fn under_load(loads: Vec<Box<dyn FnMut() + Send + '_>>, events: impl FnOnce(&dyn Fn())) {
    const MOST_ROUNDS: u32 = 1_000_000;
    struct Ending<'a>(&'a AtomicBool);
    impl Drop for Ending<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let (is_over, rounds) = (AtomicBool::new(false), Vec::from_iter(loads.iter().map(|_| AtomicU32::new(0))));
    std::thread::scope(|scope| {
        for (mut load, rounds) in loads.into_iter().zip(&rounds) {
            let ending = Ending(&is_over);
            scope.spawn(move || {
                while !ending.0.load(SeqCst) && rounds.fetch_add(1, SeqCst) < MOST_ROUNDS {
                    load();
                }
                drop(ending);
            });
        }
        let _ending = Ending(&is_over);
        events(&|| {
            let before = Vec::from_iter(rounds.iter().map(|rounds| rounds.load(SeqCst)));
            eventually("each load has completed a round", || {
                assert!(!is_over.load(SeqCst), "a load has failed");
                rounds.iter().zip(&before).all(|(rounds, before)| rounds.load(SeqCst) > before + 1)
            });
        });
    });
}
