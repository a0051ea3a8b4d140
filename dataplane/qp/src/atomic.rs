//! The arithmetic of masked atomics (RFC 7306 §5.1).

/// An atomic operation on a 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOperation {
    /// Masked fetch-and-add.
    FetchAdd {
        /// The addend.
        add: u64,
        /// Each set bit is the most significant bit of a field, whose carry is discarded.
        mask: u64,
    },
    /// Masked compare-and-swap.
    CmpSwap {
        /// The expected value.
        compare: u64,
        /// The bits that are compared.
        compare_mask: u64,
        /// The new value.
        swap: u64,
        /// The bits that are replaced.
        swap_mask: u64,
    },
}

impl AtomicOperation {
    /// Returns the new value of a word that holds `old`.
    #[inline]
    pub(crate) fn apply(self, old: u64) -> u64 {
        match self {
            Self::FetchAdd { add, mask } => {
                (old & !mask).wrapping_add(add & !mask) ^ ((old ^ add) & mask)
            }
            Self::CmpSwap {
                compare,
                compare_mask,
                swap,
                swap_mask,
            } if (old ^ compare) & compare_mask == 0 => (old & !swap_mask) | (swap & swap_mask),
            Self::CmpSwap { .. } => old,
        }
    }
}
