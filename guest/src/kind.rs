//! The kinds of guest, which differ in what the helper must set up and may change.

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// The helper owns the kernel.
    Vm,
    /// A `process` sandbox with an image. The helper is root of a user namespace, and owns the root file system.
    Container,
    /// A `process` sandbox without an image. The helper has no privileges.
    Unprivileged,
    /// The helper is one service of a guest that the user's platform runs.
    External,
}
