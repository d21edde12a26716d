//! Finds the rules that are about a host without reading the others.

use std::collections::HashMap;

use toml::Spanned;

use crate::document::Lines;
use crate::{HostName, HostPattern};

#[derive(Debug)]
pub(super) struct HostIndex<R> {
    /// Each with its line. The other fields hold positions in this list.
    rules: Vec<(usize, R)>,
    exactly: HashMap<HostName, Vec<usize>>,
    below: HashMap<HostName, Vec<usize>>,
    any: Vec<usize>,
}

impl<R> HostIndex<R> {
    pub(super) fn new(rules: Vec<Spanned<R>>, lines: &Lines, hosts: impl Fn(&R) -> &[HostPattern]) -> Self {
        let mut index =
            Self { rules: Vec::new(), exactly: HashMap::new(), below: HashMap::new(), any: Vec::new() };
        for (position, rule) in rules.into_iter().enumerate() {
            for pattern in hosts(rule.get_ref()) {
                let positions = match pattern {
                    HostPattern::Any => &mut index.any,
                    HostPattern::Below(name) => index.below.entry(name.clone()).or_default(),
                    HostPattern::Exactly(name) => index.exactly.entry(name.clone()).or_default(),
                };
                positions.push(position);
            }
            index.rules.push((lines.at(rule.span().start), rule.into_inner()));
        }
        index
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (usize, &R)> {
        self.rules.iter().map(|(line, rule)| (*line, rule))
    }

    /// In no order, and a rule once for each of its patterns that matches.
    pub(super) fn matching<'a>(&'a self, host: &HostName) -> impl Iterator<Item = (usize, &'a R)> {
        let below = host.parents().filter_map(|parent| self.below.get(parent));
        self.exactly.get(host).into_iter().chain(below).flatten().chain(&self.any).map(|position| {
            let (line, rule) = &self.rules[*position];
            (*line, rule)
        })
    }
}
