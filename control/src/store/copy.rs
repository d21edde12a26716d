//! Copies every row of the store from one database to another.

use super::error::Result;
use super::schema::MIGRATIONS;
use super::sql::{Database, Durability};

/// Copies in one transaction into a database that has just been migrated. Returns the number of rows.
pub(super) fn copy_all_rows(from: &Database, to: &Database) -> Result<u64> {
    from.run("BEGIN")?;
    to.begin(Durability::Immediate)?;
    to.run("DELETE FROM tenants")?;
    let mut rows = 0;
    // The migrations create each table after the tables that it refers to, so their order satisfies the foreign keys.
    let tables = |verb, end| {
        let lines = MIGRATIONS.iter().flat_map(|schema| schema.lines());
        lines.filter_map(move |line| line.strip_prefix(verb)?.strip_suffix(end))
    };
    for table in tables("CREATE TABLE ", " (")
        .filter(|created| tables("DROP TABLE ", ";").all(|dropped| dropped != *created))
    {
        from.each(&format!("SELECT * FROM {table}"), &[], &mut |row| {
            let values = row.values()?;
            let insert = format!("INSERT INTO {table} VALUES ({})", vec!["?"; values.len()].join(", "));
            to.send(&insert, values).map(|()| rows += 1)
        })?;
    }
    from.run("ROLLBACK")?;
    to.commit().map(|()| rows)
}
