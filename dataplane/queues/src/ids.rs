//! Identifiers of applications and verbs objects.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident shown as $format:literal;)*) => {$(
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!($format, self.0))
            }
        }
    )*};
}

ids! {
    /// The identifier of an application attached to an RNIC.
    AppId shown as "{}";
    /// The identifier of a protection domain (PD).
    PdId shown as "{}";
    /// A QP number. It has 24 bits, as in verbs.
    QpId shown as "{}";
    /// The identifier of a completion queue (CQ).
    CqId shown as "{}";
    /// The identifier of a shared receive queue (SRQ).
    SrqId shown as "{}";
    /// A steering tag (an lkey or rkey): the 24-bit index of an MR or MW, then an 8-bit key.
    Stag shown as "{:#010x}";
}

impl Stag {
    /// Creates an STag from the low 24 bits of `index` and `key`.
    #[inline]
    pub const fn new(index: u32, key: u8) -> Self {
        Self(index << 8 | key as u32)
    }

    /// The index of the MR or MW.
    #[inline]
    pub const fn index(self) -> u32 {
        self.0 >> 8
    }

    /// The key, which changes each time an MW is bound.
    #[inline]
    pub const fn key(self) -> u8 {
        self.0 as u8
    }
}
