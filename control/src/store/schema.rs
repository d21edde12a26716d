//! The store's schema.

/// The schema's version is the number of migrations that have run. Never change a released migration's statements.
/// Each migration runs in both databases, so use only the types INTEGER, TEXT and BLOB.
pub(crate) const MIGRATIONS: [&str; 11] = [
    include_str!("migrations/001-start.sql"),
    include_str!("migrations/002-cluster.sql"),
    include_str!("migrations/003-images.sql"),
    include_str!("migrations/004-approvals.sql"),
    include_str!("migrations/005-sign-in.sql"),
    include_str!("migrations/006-e2b.sql"),
    include_str!("migrations/007-quotas.sql"),
    include_str!("migrations/008-positions.sql"),
    include_str!("migrations/009-archive.sql"),
    include_str!("migrations/010-tenants.sql"),
    include_str!("migrations/011-statuses.sql"),
];

/// The PostgreSQL table that lists the migrations that have run.
pub(crate) const MIGRATIONS_TABLE: &str = "migrations";
