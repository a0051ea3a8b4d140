//! Restricts an MR's pages before the program unmaps, replaces or protects them.
//!
//! [`hooks`] intercepts the calls that change a mapping, [`libc_calls`] routes glibc's internal
//! calls (`free`, `realloc`, thread stacks, `dlclose`) to the same hooks, and [`index`] finds the MRs
//! that a call affects. The shards' side is `rnic_queues`' mapping guard.

#[cfg(target_arch = "x86_64")]
mod hooks;
mod index;
#[cfg(target_arch = "x86_64")]
mod libc_calls;
mod sanitizer;

use std::sync::Once;

pub use index::{IndexedRegion, MR_INDEX, RegionHandle, take_unmap};
pub use sanitizer::report_accesses_to_freed_memory;

/// Installs the hooks that symbol interposition does not provide. Call it before each registration.
pub fn install_hooks() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        sanitizer::install_free_hook();
        #[cfg(target_arch = "x86_64")]
        if let Err(error) = libc_calls::redirect_internal_calls() {
            crate::call::log_once(format_args!(
                "cannot patch libc ({error}); deregister each MR before you free its memory"
            ));
        }
    });
}
