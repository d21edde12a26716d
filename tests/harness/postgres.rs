//! A real PostgreSQL, on the loopback of the test's machine.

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
}

pub(crate) fn postgres_programs() -> String {
    shell("ls -d /usr/lib/postgresql/*/bin | tail -1").ok().trim().into()
}

impl Postgres {
    /// `identity` is its certificate and key.
    pub(crate) fn start(identity: &Path) -> Self {
        let mut postgres = Self { server: None, folder: tempfile::tempdir().unwrap() };
        let folder = postgres.folder.path().display();
        shell(&format!(
            "install -m 600 {} {folder}/server.pem; chown -R {NOBODY} {folder}",
            identity.display()
        ))
        .ok();
        // Its order of text is not that of bytes, as on most servers.
        let locale = "--encoding UTF8 --locale C --locale-provider icu --icu-locale en-u-ka-shifted";
        let make = format!(
            "echo {POSTGRES_PASSWORD} >password; initdb --no-sync -U test -A scram-sha-256 --pwfile password {locale} data"
        );
        postgres.as_nobody(&make).run().ok();
        postgres.resume();
        postgres
    }

    /// The table `[store]`, for one of its databases.
    pub(crate) fn settings(database: &str) -> String {
        format!("[store]\nurl = 'postgres://test:{POSTGRES_PASSWORD}@127.0.0.1/{database}'")
    }

    pub(crate) fn sql(&self, statement: &str) -> String {
        let mut psql = self.as_nobody("psql -h 127.0.0.1 -U test -At postgres");
        psql.env("PGPASSWORD", POSTGRES_PASSWORD).feed(statement.as_bytes()).ok()
    }

    /// With no checkpoint, so that it has to recover.
    pub(crate) fn crash(&mut self) {
        let mut server = self.server.take().unwrap();
        signal(server.pid(), Signal::QUIT);
        server.wait();
    }

    pub(crate) fn resume(&mut self) {
        let serve = "exec postgres -D data -h 127.0.0.1 -k '' -l -c ssl_cert_file=../server.pem -c ssl_key_file=../server.pem 2>log";
        self.server = Some(self.as_nobody(serve).in_background());
        eventually("PostgreSQL is ready", || self.as_nobody("pg_isready -h 127.0.0.1").run().status == 0);
    }

    fn as_nobody(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", &format!("PATH={}:$PATH; {script}", postgres_programs())]);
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
