//! The types of QP.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The transport service of a QP, as in `ibv_qp_type`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum QpType {
    /// Reliable connection.
    #[default]
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram.
    Ud,
    /// The initiator of an extended reliable connection.
    XrcSend,
    /// The target of an extended reliable connection. Its PD is its XRC domain, and its own queues
    /// are not used.
    XrcRecv,
}

impl fmt::Display for QpType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::XrcSend => "XRC send",
            Self::XrcRecv => "XRC receive",
        })
    }
}
