//! Previews, through outside clients.

mod access;
mod browser;
mod certificates;
mod client_address;
mod clients;
mod host_learning;
mod issuers;
mod pages;
mod protocols;
mod public_paths;
mod recent_requests;
mod rewriting;
mod roots;

use crate::harness::{Curl, Preview};

const IDE: &str = "https://ide.example";
const EMBEDDING: &str = "embed_origins = ['https://ide.example']";

impl Curl {
    /// Adds the `Sec-Fetch-*` headers that a browser would send.
    fn fetched(self, site: &str, mode: &str, destination: &str) -> Self {
        self.header(&format!("Sec-Fetch-Site: {site}"))
            .header(&format!("Sec-Fetch-Mode: {mode}"))
            .header(&format!("Sec-Fetch-Dest: {destination}"))
    }

    fn navigated(self) -> Self {
        self.fetched("none", "navigate", "document")
    }
}

impl Preview<'_> {
    fn by_cookie(&self, target: &str) -> Curl {
        self.anonymous(target).header(&format!("Cookie: __Host-porthole={}", self.token))
    }
}
