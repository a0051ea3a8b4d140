//! Tests of the crate's public API.

mod invalid_config;
mod valid_config;

/// A minimal `[port]` section, to which further keys can be appended.
const MINIMAL_PORT: &str = "[port]\nkind = \"memif\"\ndevice = \"link.sock\"\nrole = \"server\"\naddress = \"192.0.2.1/24\"\n";
