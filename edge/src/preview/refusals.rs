//! Says to a visitor why the sandbox's host has refused a connection.

use porthole_config::Port;
use porthole_wire::host::Refusal;

use super::access::Grant;
use crate::proxy::failure::{Code, Failure};

pub(super) fn to_failure(refusal: Refusal, grant: &Grant, port: Port) -> Failure {
    match refusal {
        Refusal::PortClosed { open } => {
            let granted = grant.authorization().ports();
            let open: Vec<_> =
                open.iter().filter(|port| granted.contains(port)).map(Port::to_string).collect();
            let others = match &open[..] {
                [] => String::new(),
                [one] => format!("; {one} is open"),
                several => format!("; {} are open", several.join(", ")),
            };
            Code::PortClosed.because(format!(
                "Nothing listens on {port}{others}. Start the server, then reload. If it has failed, its owner can see why in the sandbox's output."
            ))
        }
        Refusal::Conflict(reason) => {
            Code::WakeFailed.because(format!("The sandbox cannot be woken: {reason}."))
        }
        Refusal::Failed(reason)
        | Refusal::DiskFull(reason)
        | Refusal::HookFailed(reason)
        | Refusal::InDoubt(reason) => {
            tracing::warn!(sandbox = grant.backend().route().label, reason, "a wake failed");
            Code::WakeFailed.because(
                "The sandbox could not be started. Its owner can see why with `porthole sandbox show`.",
            )
        }
        Refusal::NoSandbox => {
            Code::HostUnavailable.because("The sandbox's host does not know it. Try again in a moment.")
        }
        Refusal::OutOfMemory(_) => Code::Overloaded
            .because("The host has no memory free to wake the sandbox. Try again in a moment."),
        Refusal::Asleep => Code::Asleep
            .because("Open or reload a page to wake it. Health checks and reconnecting pages do not."),
        Refusal::WakeDisabled => {
            Code::WakeDisabled.because("The sandbox's owner has switched waking off, and can resume it.")
        }
        Refusal::Quarantined => {
            Code::Quarantined.because("The operator has blocked all of the sandbox's traffic.")
        }
        Refusal::HostUnavailable => Code::HostUnavailable.because("Try again in a moment."),
        Refusal::Overloaded => {
            Code::Overloaded.because("Too many requests are waiting for this sandbox. Try again in a moment.")
        }
        Refusal::Timeout => {
            Code::WakeTimeout.because("The sandbox did not respond in time. Reload to try again.")
        }
    }
}
