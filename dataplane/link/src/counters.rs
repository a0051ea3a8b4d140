//! Per-shard frame and drop counters.

/// The reason that a frame was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropCause {
    /// A header is truncated or inconsistent.
    Malformed,
    /// A checksum is invalid.
    Checksum,
    /// The destination MAC address is not the port's.
    OtherHost,
    /// The VLAN ID is not the port's.
    OtherVlan,
    /// The destination IP address is not the port's.
    OtherAddress,
    /// The source address is invalid for a peer: for example loopback, multicast or local.
    ImpossibleSource,
    /// The packet is an IP fragment.
    Fragment,
    /// The protocol is not supported.
    Unsupported,
    /// No handoff buffer was free, or the destination shard's queue was full.
    HandOverFull,
    /// The transmit queue was full.
    TransmitFull,
    /// The kernel tap's queue was full.
    KernelFull,
    /// Fault injection dropped the frame.
    Fault,
}

impl DropCause {
    const LABELS: [(Self, &str); 12] = [
        (Self::Malformed, "malformed"),
        (Self::Checksum, "checksum"),
        (Self::OtherHost, "other_host"),
        (Self::OtherVlan, "other_vlan"),
        (Self::OtherAddress, "other_address"),
        (Self::ImpossibleSource, "impossible_source"),
        (Self::Fragment, "fragment"),
        (Self::Unsupported, "unsupported"),
        (Self::HandOverFull, "hand_over_full"),
        (Self::TransmitFull, "transmit_full"),
        (Self::KernelFull, "kernel_full"),
        (Self::Fault, "fault"),
    ];

    /// Whether the frame is well-formed but not for the RNIC, so that the kernel tap should get it.
    pub(crate) fn is_forwardable_to_kernel(self) -> bool {
        matches!(
            self,
            Self::OtherVlan | Self::OtherAddress | Self::Fragment | Self::Unsupported
        )
    }
}

/// Cumulative frame counters of one shard.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Frames received from the port.
    pub received: u64,
    /// Bytes received from the port.
    pub received_bytes: u64,
    /// Frames transmitted to the port.
    pub sent: u64,
    /// Bytes transmitted to the port.
    pub sent_bytes: u64,
    /// Frames sent over loopback.
    pub local: u64,
    /// Frames handed off to the shard that owns their flow.
    pub handed_over: u64,
    /// Frames forwarded to the kernel tap.
    pub to_kernel: u64,
    /// Frames received from the kernel tap.
    pub from_kernel: u64,
    drops: [u64; DropCause::LABELS.len()],
}

impl Counters {
    /// The number of frames dropped for `cause`.
    pub fn dropped(&self, cause: DropCause) -> u64 {
        self.drops[cause as usize]
    }

    /// Iterates over the label and count of each drop cause.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let entry = |(cause, label)| (label, self.dropped(cause));
        DropCause::LABELS.into_iter().map(entry)
    }

    pub(crate) fn count_drop(&mut self, cause: DropCause) {
        self.drops[cause as usize] += 1;
    }
}
