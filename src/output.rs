//! Prints commands' results, as text or as JSON.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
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
        as_text: impl FnOnce(&T) -> D,
    ) -> Result<()> {
        let text = match self.json {
            true if io::stdout().is_terminal() => serde_json::to_string_pretty(value)?,
            true => serde_json::to_string(value)?,
            false => as_text(value).to_string(),
        };
        print_line(text.trim_end()).map(drop)
    }

    /// Prints a list, with one row for each item.
    pub(crate) fn show_table<T: Serialize, const N: usize>(
        self,
        items: &[T],
        headings: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        self.show(&items, |_| table_with_headings(headings, items.iter().map(row)))
    }

    /// Prints each value on its own line as it arrives. Returns false if standard output has been closed.
    pub(crate) async fn follow<T: Serialize>(
        self,
        values: impl Stream<Item = Result<T>>,
        as_text: impl Fn(&T) -> String,
    ) -> Result<bool> {
        let mut values = std::pin::pin!(values);
        while let Some(value) = values.try_next().await? {
            let line = if self.json { serde_json::to_string(&value)? } else { as_text(&value) };
            if !print_line(&line)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Prints the result of a change, and fails if any role has not acknowledged the change.
    pub(crate) fn confirm<T: Serialize, D: Display>(
        self,
        applied: &Applied<T>,
        as_text: impl FnOnce(&T) -> D,
    ) -> Result<()> {
        self.show(applied, |applied| as_text(&applied.result))
            .context("the change was made, but its result cannot be printed")?;
        let roles = joined(&applied.unconfirmed, ", ");
        ensure!(
            applied.unconfirmed.is_empty(),
            "the change is stored, but not confirmed by: {roles}. It takes effect there when that role reconnects"
        );
        Ok(())
    }
}

/// Returns false if standard output has been closed.
fn print_line(line: &str) -> Result<bool> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

/// Shows a spinner on the terminal until `work` finishes.
pub(crate) async fn with_spinner<T>(message: String, work: impl Future<Output = T>) -> T {
    let _spinner = spinner(message);
    work.await
}

/// The spinner is cleared when it is dropped.
pub(crate) fn spinner(message: String) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    align_columns(&Vec::from_iter(rows.into_iter().map(Vec::from)), N)
}

/// Not generic, so that it is compiled once and not for each table.
fn align_columns(rows: &[Vec<String>], columns: usize) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..columns).map(width));
    let line = |row: &Vec<String>| {
        let line: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", line.trim_end())
    };
    rows.iter().map(line).collect()
}

pub(crate) fn table_with_headings<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table([headings.map(String::from)].into_iter().chain(rows))
}

/// Formats one row of a table.
pub(crate) fn cells<const N: usize>(values: [&dyn Display; N]) -> [String; N] {
    values.map(ToString::to_string)
}

pub(crate) fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}

pub(crate) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub(crate) fn pairs(map: &BTreeMap<impl Display, impl Display>) -> String {
    joined(map.iter().map(|(key, value)| format!("{key}={}", value.to_string().escape_debug())), " ")
}

/// Escapes everything but printable ASCII, so that text from a guest cannot send control sequences to the terminal.
pub(crate) fn escaped(text: &str) -> String {
    let escape = |char: char| {
        if char.is_ascii_graphic() || char == ' ' { char.into() } else { char.escape_default().to_string() }
    };
    text.chars().map(escape).collect()
}
