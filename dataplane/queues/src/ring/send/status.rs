//! The parts of a QP's state that its shard publishes in the SQ's header. They outlast a connection,
//! and the application reads them without a control call.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::{ERROR_STATE, PEER_QP, SqConsumer, SqHandle, SqProducer};
use crate::QpId;

/// The value of [`ERROR_STATE`] outside the send queue error (SQE) state.
const RUNNING: u64 = 0;
/// Its value in SQE. Only the shard stores it, and only the application replaces it.
const HALTED: u64 = 1;
/// Its flag after SQE. The low 32 bits are then the index of the first WQE that is not flushed.
const RESUMING: u64 = 1 << 32;

/// The values of [`PEER_QP`] other than a QP number.
const PEER_PENDING: u64 = 0;
const PEER_UNAVAILABLE: u64 = 1 << 32;

/// What is known about the remote QP of an rdma_cm connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerQp {
    /// The peer's first FPDU has not been received.
    Pending,
    /// The peer does not send its QP number.
    Unavailable,
    /// The peer is rnic, and has this QP number.
    Known(QpId),
}

impl SqHandle {
    /// Publishes what is known about the remote QP.
    pub fn store_peer_qp(&self, peer: PeerQp) {
        let value = match peer {
            PeerQp::Pending => PEER_PENDING,
            PeerQp::Unavailable | PeerQp::Known(QpId(0)) => PEER_UNAVAILABLE,
            PeerQp::Known(qp) => qp.0.into(),
        };
        self.ring.get_control_word(PEER_QP).store(value, Release);
    }

    /// Returns the value of [`Self::store_peer_qp`].
    pub fn load_peer_qp(&self) -> PeerQp {
        match self.ring.get_control_word(PEER_QP).load(Acquire) {
            PEER_PENDING => PeerQp::Pending,
            PEER_UNAVAILABLE => PeerQp::Unavailable,
            qp => PeerQp::Known(QpId(qp as u32)),
        }
    }

    /// Whether the QP is in the SQE state, unless it is in the error state.
    pub fn is_halted(&self) -> bool {
        self.ring.get_control_word(ERROR_STATE).load(Acquire) == HALTED
    }

    pub(super) fn reset_status(&self) {
        self.store_peer_qp(PeerQp::Pending);
        (self.ring.get_control_word(ERROR_STATE)).store(RUNNING, Release);
    }
}

impl SqConsumer {
    /// Enters the SQE state. Call it before pushing the CQE of the failed WQE.
    pub fn halt(&self) {
        (self.handle.ring.get_control_word(ERROR_STATE)).store(HALTED, Release);
    }

    /// Whether the oldest WQE must be flushed, because it was posted before the end of the SQE state.
    /// Call it only after that WQE has been seen to be posted.
    #[inline]
    pub fn should_flush_oldest(&self) -> bool {
        let state = self.handle.ring.get_control_word(ERROR_STATE);
        match state.load(Acquire) {
            RUNNING => false,
            value if value == RESUMING | u64::from(self.oldest) => {
                state.store(RUNNING, Release);
                false
            }
            _ => true,
        }
    }
}

impl SqProducer {
    /// Ends the SQE state, if the QP is in it. The WQEs that have been posted so far are still flushed.
    pub fn resume(&mut self) {
        let state = self.producer.ring.get_control_word(ERROR_STATE);
        if state.load(Acquire) == HALTED {
            state.store(RESUMING | u64::from(self.producer.next), Release);
        }
    }
}
