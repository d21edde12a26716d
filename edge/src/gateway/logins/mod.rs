//! Signs in for the guest, in protocols other than HTTP. The guest's own credentials are never sent.

mod postgres;
mod ssh;
mod upstream;

use std::io;

use porthole_config::policy::Login;

use super::connection::GuestConnection;
use crate::proxy::Socket;

pub(super) async fn serve(connection: GuestConnection, guest: Socket) -> io::Result<()> {
    let rules = connection.sandbox.rules();
    let Some(injection) = rules.evaluator.login(&connection.by_address) else { return Ok(()) };
    match &injection.login {
        Some(Login::Postgres(login)) => postgres::serve(&connection, guest, &rules, injection, login).await,
        Some(Login::Ssh(login)) => ssh::serve(&connection, guest, &rules, injection, login).await,
        None => Ok(()),
    }
}
