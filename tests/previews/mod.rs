//! Previews, through outside clients.

mod protocols;
