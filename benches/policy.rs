//! How the times to compile and to evaluate grow with a policy's size: `cargo bench -p porthole-config`.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use porthole_config::document::Document;
use porthole_config::policy::{Attempt, Evaluator, Outcome, Policy};

const SIZES: [usize; 2] = [10, 10_000];
const ROUNDS: usize = 9;
const VERDICTS: u32 = 100_000;

/// A kind of rule, with `N` for its number and `A` for that as two bytes of an address; and what the fifth allows.
const SHAPES: [(&str, &str, &str); 4] = [
    ("names", "hosts = ['hN.example.com', '*.hN.example.com']", "https://a.h5.example.com/"),
    ("ranges", "cidrs = ['11.A.0/24']\nports = [22]", "tcp://11.0.5.1:22"),
    ("ports of one host", "hosts = ['example.com']\nports = [N]", "tcp://example.com:5"),
    (
        "paths of one host",
        "hosts = ['example.com']\nmethods = ['GET']\npaths = ['/repos/rN/**']",
        "https://example.com/repos/r5/a/b",
    ),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!(
        "{:20}{:>24}{:>18}{:>22}{:>8}",
        "rules of", "load of 10,000 (ms)", "verdict, 10 (ns)", "verdict, 10,000 (ns)", "ratio"
    );
    for (name, rule, url) in SHAPES {
        let attempt = Attempt::from_url(url, "GET")?;
        let (mut loads, mut verdicts) = ([vec![], vec![]], [vec![], vec![]]);
        for (column, size) in SIZES.into_iter().enumerate().cycle().take(ROUNDS * SIZES.len()) {
            let numbered = |n: usize| {
                rule.replace('N', &n.to_string()).replace('A', &format!("{}.{}", n / 256, n % 256))
            };
            let rules: String = (1..=size).map(|n| format!("[[allow]]\n{}\n", numbered(n))).collect();
            let document = Document { file: "bench.toml".into(), text: format!("name = 'bench'\n{rules}") };

            let started = Instant::now();
            let policy = Policy::compile(&document, |_| None)?;
            black_box(policy.warnings());
            let evaluator = Evaluator { policy: Some(Arc::new(policy)), ..Evaluator::default() };
            black_box(evaluator.openings());
            loads[column].push(started.elapsed().as_secs_f64() * 1e3);

            let started = Instant::now();
            assert!(
                (0..VERDICTS).all(|_| evaluator.evaluate(black_box(&attempt)).outcome == Outcome::Allowed)
            );
            verdicts[column].push(started.elapsed().as_secs_f64() * 1e9 / f64::from(VERDICTS));
        }
        let ([_, load], [small, large]) = (loads.map(median), verdicts.map(median));
        println!("{name:20}{load:24.0}{small:18.0}{large:22.0}{:8.2}", large / small);
    }
    Ok(())
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
