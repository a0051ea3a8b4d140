//! Limits the concurrent handshakes with each remote RNIC, and queues the rest in FIFO order.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use rnic_queues::QpId;

/// Far below the remote RNIC's `MAX_PENDING`, so that it evicts none of them.
const MAX_HANDSHAKES: usize = 128;

#[derive(Default)]
struct Remote {
    /// QPs that wait for a QP at this address. The entry is removed with the last one.
    waiting_count: usize,
    handshake_count: usize,
    /// By sequence number.
    queued: BTreeMap<u64, QpId>,
    last_response: Duration,
}

#[derive(Default)]
pub(super) struct ConnectQueue {
    remotes: BTreeMap<IpAddr, Remote>,
    /// The addresses with both a queued QP and a free handshake slot.
    runnable: BTreeSet<IpAddr>,
    last_sequence: u64,
}

impl ConnectQueue {
    fn update_remote<T>(&mut self, address: IpAddr, update: impl FnOnce(&mut Remote) -> T) -> T {
        let remote = self.remotes.entry(address).or_default();
        let result = update(remote);
        if remote.handshake_count < MAX_HANDSHAKES && !remote.queued.is_empty() {
            self.runnable.insert(address);
        } else {
            self.runnable.remove(&address);
        }
        if remote.waiting_count == 0 {
            self.remotes.remove(&address);
        }
        result
    }

    pub fn add_waiter(&mut self, address: IpAddr) {
        self.update_remote(address, |remote| remote.waiting_count += 1);
    }

    pub fn remove_waiter(&mut self, address: IpAddr) {
        self.update_remote(address, |remote| remote.waiting_count -= 1);
    }

    /// Returns the sequence number for [`Self::cancel`].
    pub fn push(&mut self, address: IpAddr, qp: QpId) -> u64 {
        self.last_sequence += 1;
        let sequence = self.last_sequence;
        self.update_remote(address, |remote| remote.queued.insert(sequence, qp));
        sequence
    }

    pub fn cancel(&mut self, address: IpAddr, sequence: u64) {
        self.update_remote(address, |remote| remote.queued.remove(&sequence));
    }

    pub fn is_runnable(&self) -> bool {
        !self.runnable.is_empty()
    }

    /// Takes a QP that may connect now. It holds a slot until [`Self::finish_handshake`].
    pub fn pop(&mut self) -> Option<QpId> {
        self.update_remote(*self.runnable.first()?, |remote| {
            let (_, qp) = remote.queued.pop_first()?;
            remote.handshake_count += 1;
            Some(qp)
        })
    }

    pub fn finish_handshake(&mut self, address: IpAddr) {
        self.update_remote(address, |remote| remote.handshake_count -= 1);
    }

    /// Records that the RNIC at `address` accepted or refused a handshake.
    pub fn record_response(&mut self, address: IpAddr, now: Duration) {
        self.update_remote(address, |remote| remote.last_response = now);
    }

    pub fn get_last_response(&self, address: IpAddr) -> Duration {
        (self.remotes.get(&address)).map_or(Duration::ZERO, |remote| remote.last_response)
    }
}
