//! The ordering that a send WQE requests with its flags.

use rnic_queues::SendFlags;

/// Whether a WQE with `flags` must not start yet.
///
/// `is_oldest` is true if all earlier WQEs have completed. `has_outstanding_reads` is true if an
/// earlier Read or atomic has not.
#[inline]
pub fn is_fenced(flags: SendFlags, is_oldest: bool, has_outstanding_reads: bool) -> bool {
    (flags.contains(SendFlags::LOCAL_FENCE) && !is_oldest)
        || (flags.contains(SendFlags::FENCE) && has_outstanding_reads)
}
