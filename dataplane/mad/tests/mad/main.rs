//! Requests and responses on a virtual clock. Tests name their rows of `docs/conformance.md`.

mod exchange;
mod validation;
