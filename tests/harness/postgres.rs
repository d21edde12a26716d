//! A real PostgreSQL, on the test's own machine.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use super::{Background, Run, eventually, shell, signal};

pub(crate) const POSTGRES_PASSWORD: &str = "open-sesame";
const NOBODY: u32 = 65_534;

pub(crate) struct Postgres {
    server: Option<Background>,
    folder: TempDir,
    port: u16,
}

pub(crate) fn postgres_programs() -> String {
    shell("ls -d /usr/lib/postgresql/*/bin | tail -1").ok().trim().into()
}

impl Postgres {
    /// `identity` is a PEM file with the server's certificate and key.
    pub(crate) fn start(identity: &Path) -> Self {
        let mut postgres = Self { server: None, folder: tempfile::tempdir().unwrap(), port: 5432 };
        let folder = postgres.folder.path().display();
        shell(&format!(
            "install -m 600 {} {folder}/server.pem; chown -R {NOBODY} {folder}",
            identity.display()
        ))
        .ok();
        // As on most real servers, the collation differs from byte order.
        let locale = "--encoding UTF8 --locale C --locale-provider icu --icu-locale en-u-ka-shifted";
        let make = format!(
            "echo {POSTGRES_PASSWORD} >password; initdb --no-sync -U test -A scram-sha-256 --pwfile password {locale} data
             echo 'host all all samenet scram-sha-256' >>data/pg_hba.conf"
        );
        postgres.as_nobody(&make).run().ok();
        postgres.resume();
        postgres
    }

    /// Starts a synchronous standby on the other of the ports 5432 and 5433. Every later commit waits for the standby.
    pub(crate) fn add_standby(&self) -> Self {
        let mut standby =
            Self { server: None, folder: tempfile::tempdir().unwrap(), port: 5432 + 5433 - self.port };
        let (from, to) = (self.folder.path().display(), standby.folder.path().display());
        shell(&format!("cp {from}/server.pem {to}; chown -R {NOBODY} {to}")).ok();
        standby
            .as_nobody(&format!(
                "pg_basebackup -h 127.0.0.1 -p {} -U test -R --no-sync -c fast -D data",
                self.port
            ))
            .run()
            .ok();
        standby.resume();
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'; SELECT pg_reload_conf()");
        eventually("the standby is in step", || {
            self.sql("SELECT sync_state FROM pg_stat_replication") == "sync\n"
        });
        standby
    }

    /// The `[store]` settings for `database`.
    pub(crate) fn settings(database: &str) -> String {
        format!("[store]\nurl = 'postgres://test:{POSTGRES_PASSWORD}@127.0.0.1/{database}'")
    }

    pub(crate) fn sql(&self, statement: &str) -> String {
        self.as_nobody("psql -h 127.0.0.1 -U test -At postgres").feed(statement.as_bytes()).ok()
    }

    /// Stops the server without a checkpoint, so that its next start runs crash recovery.
    pub(crate) fn crash(&mut self) {
        let mut server = self.server.take().unwrap();
        signal(server.pid(), Signal::QUIT);
        server.wait();
    }

    pub(crate) fn resume(&mut self) {
        let serve = "exec postgres -D data -h 0.0.0.0 -k '' -l -c ssl_cert_file=../server.pem -c ssl_key_file=../server.pem 2>log";
        self.server = Some(self.as_nobody(serve).in_background());
        eventually("PostgreSQL is ready", || self.as_nobody("pg_isready -h 127.0.0.1").run().status == 0);
    }

    fn as_nobody(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", &format!("PATH={}:$PATH; {script}", postgres_programs())]);
        command.env("PGPASSWORD", POSTGRES_PASSWORD).env("PGPORT", self.port.to_string());
        command.current_dir(&self.folder).uid(NOBODY).gid(NOBODY);
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if self.server.is_some() {
            self.crash();
        }
    }
}
