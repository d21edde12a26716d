//! Prints results, for people or as JSON.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::{Stream, TryStreamExt};
use indicatif::{ProgressBar, ProgressFinish};
use porthole_api::model::Applied;
use serde::Serialize;

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

impl Output {
    pub(crate) fn show<T: Serialize, D: Display>(
        self,
        value: &T,
        for_people: impl FnOnce(&T) -> D,
    ) -> Result<()> {
        let text = match self.json {
            true if io::stdout().is_terminal() => serde_json::to_string_pretty(value)?,
            true => serde_json::to_string(value)?,
            false => for_people(value).to_string(),
        };
        match writeln!(io::stdout(), "{}", text.trim_end()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Shows values as they come, one a line. Returns whether anyone is still reading.
    pub(super) async fn follow<T: Serialize>(
        self,
        values: impl Stream<Item = Result<T>>,
        for_people: impl Fn(&T) -> String,
    ) -> Result<bool> {
        let mut values = std::pin::pin!(values);
        while let Some(value) = values.try_next().await? {
            let line = if self.json { serde_json::to_string(&value)? } else { for_people(&value) };
            match writeln!(io::stdout(), "{line}") {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(false),
                written => written?,
            }
        }
        Ok(true)
    }

    /// Shows a change, and fails if it is not yet in force everywhere.
    pub(super) fn confirm<T: Serialize, D: Display>(
        self,
        applied: &Applied<T>,
        for_people: impl FnOnce(&T) -> D,
    ) -> Result<()> {
        self.show(applied, |applied| for_people(&applied.result))?;
        let silent: Vec<_> = applied.unconfirmed.iter().map(ToString::to_string).collect();
        ensure!(
            silent.is_empty(),
            "the change is stored, but not confirmed by: {}. It takes effect there when that role is back",
            silent.join(", ")
        );
        Ok(())
    }
}

/// Spins on a terminal for as long as `work` takes.
pub(crate) async fn waiting<T>(message: String, work: impl Future<Output = T>) -> T {
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    work.await
}

pub(super) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width - cell.chars().count() + 2)))
            .collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

pub(crate) fn headed<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table([headings.map(String::from)].into_iter().chain(rows))
}

pub(super) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub(crate) fn pairs(map: &BTreeMap<impl Display, impl Display>) -> String {
    map.iter()
        .map(|(key, value)| format!("{key}={}", value.to_string().escape_debug()))
        .collect::<Vec<_>>()
        .join(" ")
}

/// A guest chooses its paths, and must not be able to steer a terminal with them.
pub(super) fn escaped(text: &str) -> String {
    let escape = |char: char| {
        if char.is_ascii_graphic() || char == ' ' { char.into() } else { char.escape_default().to_string() }
    };
    text.chars().map(escape).collect()
}
