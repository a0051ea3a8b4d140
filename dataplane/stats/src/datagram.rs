//! The causes for which UD datagrams are dropped.

/// The reason that a datagram was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DatagramDrop {
    /// Its ICRC, opcode or P_Key is invalid, or its ring is corrupt.
    Malformed,
    /// A program has used a source or a controlled Q_Key that is not its own.
    Forged,
    /// No QP in RTR or RTS has its destination QP number, or is attached to its multicast group.
    NoQp,
    /// Its Q_Key is not the QP's.
    Qkey,
    /// No receive WQE was posted.
    NoReceive,
    /// It is longer than the receive WQE, or than the port's MTU.
    TooLong,
    /// There is no route to its destination, or the next hop does not respond.
    NoRoute,
    /// The ring to its destination, or the port's transmit queue, stayed full.
    QueueFull,
}

impl DatagramDrop {
    /// The label of each cause, by discriminant.
    pub const LABELS: [&str; 8] = [
        "ud_malformed",
        "ud_forged",
        "ud_no_qp",
        "ud_qkey",
        "ud_no_receive",
        "ud_too_long",
        "ud_no_route",
        "ud_queue_full",
    ];
}
