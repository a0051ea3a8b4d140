//! What a received segment acknowledges.

use std::ops::Range;

/// A received acknowledgment, in stream positions.
pub(crate) struct Ack {
    /// The acknowledged positions: from the previous SND.UNA to the new one.
    pub acked: Range<i64>,
    pub snd_nxt: i64,
    /// The segment has no data, and repeats the acknowledgment number and a nonzero window.
    pub is_duplicate: bool,
    pub has_ece: bool,
    /// TSecr.
    pub timestamp_echo: Option<u32>,
}

/// The SACK option of an [`Ack`].
#[derive(Default)]
pub(crate) struct Sack {
    /// The data that was received twice (RFC 2883).
    pub dsack: Option<Range<i64>>,
    pub blocks: [Range<i64>; 3],
}
