//! DDP (RFC 5041): the segmentation of messages, and the placement of segments in buffers.

mod header;
mod msn;
mod placed_ranges;
mod segmenter;
mod tagged;
mod untagged;

pub(crate) use header::{DdpSegment, get_header_len};
pub use header::{TaggedHeader, UntaggedHeader};
pub use msn::Msn;
pub(crate) use placed_ranges::PlacedRanges;
pub(crate) use segmenter::{Progress, Segmenter};
pub(crate) use tagged::TaggedPlacer;
pub(crate) use untagged::UntaggedQueue;
