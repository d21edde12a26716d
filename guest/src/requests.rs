//! Reads the host's requests, and dispatches each to its handler.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use porthole_helper_protocol::{Frame, MAX_TO_GUEST, Reply, Request, VERSIONS};

use crate::children::Children;
use crate::frames::{reply, send};
use crate::freezer::FREEZER;
use crate::kind::Kind;
use crate::{exec, mounts, relay, restore, start, trust_store};

/// A freeze ends by itself after this many seconds, in case the host that requested it has died.
const MAX_FROZEN_SECONDS: u32 = 60;

/// Serves one request. Returns whether another request may follow on the same connection.
pub(crate) fn serve(mut host: &TcpStream, kind: Kind, children: &Children) -> io::Result<bool> {
    host.set_nodelay(true)?;
    let request = match Frame::read(&mut host, MAX_TO_GUEST) {
        Ok(Frame::Request(request)) => request,
        Ok(Frame::Hello(_)) => return send(host, &Frame::Hello(VERSIONS)).map(|()| true),
        Err(error) if error.kind() != ErrorKind::InvalidData => return Err(error),
        _ => {
            let reason = format!("the guest's helper does not understand the request: it speaks {VERSIONS}");
            return reply(host, Reply::Failed(reason)).map(|()| false);
        }
    };
    let done = match request {
        Request::Relay { port } => return relay::serve(host, port).map(|()| false),
        Request::Exec { job, env } => return exec::serve(host, *job, env, kind, children).map(|()| false),
        Request::Mount { path, is_file, read_only, user } => {
            return mounts::serve(host, &path, is_file, read_only, user.as_deref()).map(|()| false);
        }
        Request::ListPorts => return reply(host, relay::listening()).map(|()| true),
        Request::Freeze { sync } => return freeze(host, sync, kind, children),
        Request::SetUp(trust) => start::set_up(kind, trust),
        Request::Start { hostname, unix_millis, entropy, program } => {
            // A boot snapshot may have been taken before the guest saw the end of its flush.
            FREEZER.thaw();
            start::set_identity(kind, &hostname, unix_millis, entropy)
                .and_then(|()| start::prepare_user(kind, &program, children.home()))
                .and_then(|()| start::launch(&program, children))
        }
        Request::Trust(trust) => trust_store::install(&trust),
        Request::SetClock { unix_millis } => {
            let set = start::set_clock(unix_millis);
            FREEZER.thaw();
            set
        }
        Request::Renew { hostname, unix_millis, entropy, is_copy } => restore::reseed(entropy)
            .and_then(|()| if is_copy { restore::replace_boot_id() } else { Ok(()) })
            .and_then(|()| start::set_clock(unix_millis))
            .and_then(|()| start::set_hostname(&hostname))
            .and_then(|()| restore::reset_connections(host))
            .map(|()| FREEZER.thaw()),
        Request::Shutdown => {
            FREEZER.thaw();
            children.terminate_all();
            // A `process` sandbox would flush all of the host's disks.
            if matches!(kind, Kind::Vm | Kind::External) {
                rustix::fs::sync();
            }
            Ok(())
        }
    };
    reply(host, done.map_or_else(|error| Reply::Failed(error.to_string()), |()| Reply::Done)).map(|()| false)
}

/// Freezes the guest's programs until the host closes the connection, or a request on any connection thaws them.
/// Returns whether another request may follow on this connection.
fn freeze(host: &TcpStream, sync: bool, kind: Kind, children: &Children) -> io::Result<bool> {
    let frozen = FREEZER.freeze();
    if sync {
        // Flush the root disk first, since flushing another file system may block on a frozen program.
        let _ = File::open("/").map(rustix::fs::syncfs);
        rustix::fs::sync();
    }
    let frozen = match frozen {
        Ok(frozen) => frozen,
        Err(error) => return reply(host, Reply::Failed(error.to_string())).map(|()| false),
    };
    reply(host, Reply::Done)?;
    // Count the seconds instead of using a deadline, since the clock may jump when the VM is restored.
    let second = Duration::from_secs(1);
    host.set_read_timeout(Some(second))?;
    let mut is_reset = false;
    for _ in (0..MAX_FROZEN_SECONDS).take_while(|_| frozen.is_active()) {
        if is_reset {
            thread::sleep(second);
            continue;
        }
        match host.peek(&mut [0]) {
            Ok(0) => break,
            Ok(_) => return serve(host, kind, children),
            Err(error) => is_reset = !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }
    Ok(false)
}
