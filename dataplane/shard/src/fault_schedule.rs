//! Decides when each send WQE of a QP starts, and whether it is dropped or fails.
//!
//! Faults apply before a WQE starts, so they work on every LLP and touch no other QP. A decision
//! depends only on the seed and on the WQE's position in its queue, so a run repeats.

use std::collections::VecDeque;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rnic_qp::{QueuePair, WqeError};
use rnic_queues::{Opcode, QpFaults, QpType};

use crate::time::{NEVER, Nanos, to_nanos};

/// The delay that each lost transmission adds on a reliable QP.
const RETRANSMISSION_TIMEOUT: Nanos = 10_000_000;
/// The first transmission, and InfiniBand's maximum `retry_cnt`.
const MAX_TRANSMISSIONS: u64 = 8;

/// What the transport must do. It applies once all earlier WQEs have completed.
#[derive(Clone, Copy)]
pub enum Fault {
    /// Complete the oldest WQE, and send nothing.
    Drop,
    /// Fail the oldest WQE.
    Fail(WqeError),
    Disconnect,
}

pub struct FaultSchedule {
    faults: QpFaults,
    random: SmallRng,
    /// The number of WQEs that have been scheduled.
    request_count: u64,
    /// The index of the first WQE that may not start.
    held_index: u32,
    /// The start time and the fault of each posted WQE from `held_index` on.
    held_wqes: VecDeque<(Nanos, Option<Fault>)>,
    /// The delay and the fault of the WQEs after those, which were found at `scan_time`. That time may
    /// precede their post, so their delays start at the next reading of the clock.
    new_wqes: Vec<(Nanos, Option<Fault>)>,
    scan_time: Nanos,
}

impl FaultSchedule {
    pub fn new(mut faults: QpFaults, qp: &QueuePair) -> Self {
        if qp.spec().qp_type == QpType::Ud {
            faults.disconnect_after = None;
        }
        // Unlike its number, a QP's doorbell slot is the same in each run.
        let seed = faults.seed ^ u64::from(qp.spec().doorbell).rotate_right(24);
        Self {
            faults,
            random: SmallRng::seed_from_u64(seed),
            request_count: 0,
            held_index: qp.send_queue().oldest(),
            held_wqes: VecDeque::new(),
            new_wqes: Vec::new(),
            scan_time: 0,
        }
    }

    /// The index of the first WQE that may not start.
    pub fn held_index(&self) -> u32 {
        self.held_index
    }

    /// Returns the next start time after `now`.
    pub fn get_deadline(&self, now: Nanos) -> Nanos {
        if !self.new_wqes.is_empty() {
            return self.scan_time + 1;
        }
        let start_time = self.held_wqes.front().map(|&(time, _)| time);
        start_time.filter(|&time| time > now).unwrap_or(NEVER)
    }

    /// Schedules the new WQEs, and releases those that are due. Call it again after a fault.
    pub fn advance(&mut self, now: Nanos, qp: &QueuePair) -> Option<Fault> {
        let queue = qp.send_queue();
        let is_complete = |schedule: &Self| {
            (schedule.faults.disconnect_after).is_some_and(|limit| schedule.request_count >= limit)
        };
        if std::mem::replace(&mut self.scan_time, now) < now {
            let new_wqes = self.new_wqes.drain(..);
            (self.held_wqes).extend(new_wqes.map(|(delay, fault)| (now + delay, fault)));
        }
        while !is_complete(self)
            && let count = self.held_wqes.len() + self.new_wqes.len()
            && let index = self.held_index.wrapping_add(count as u32)
            && queue.is_posted(index)
        {
            let opcode = (queue.get(index).ok().flatten()).map(|wqe| wqe.work.op.opcode());
            match self.sample_wqe(qp.spec().qp_type, opcode) {
                (0, fault) if self.new_wqes.is_empty() => self.held_wqes.push_back((now, fault)),
                wqe => self.new_wqes.push(wqe),
            }
        }
        while let Some((_, fault)) = self.held_wqes.pop_front_if(|(time, fault)| {
            *time <= now && (fault.is_none() || queue.oldest() == self.held_index)
        }) {
            self.held_index = self.held_index.wrapping_add(1);
            if fault.is_some() {
                return fault;
            }
        }
        let is_empty = self.held_wqes.is_empty() && self.new_wqes.is_empty();
        (is_complete(self) && is_empty && queue.oldest() == self.held_index)
            .then_some(Fault::Disconnect)
    }

    /// Returns the delay and the fault of the next WQE. `opcode` is `None` if it is malformed.
    fn sample_wqe(&mut self, qp_type: QpType, opcode: Option<Opcode>) -> (Nanos, Option<Fault>) {
        let delay = to_nanos(self.faults.delay);
        self.request_count += 1;
        if (self.faults.error_after).is_some_and(|limit| self.request_count > limit) {
            return (delay, Some(Fault::Fail(WqeError::InjectedError)));
        }
        if matches!(opcode, None | Some(Opcode::Bind | Opcode::LocalInvalidate)) {
            return (0, None);
        }
        let mut is_lost = || self.random.random::<f64>() < self.faults.loss;
        if matches!(qp_type, QpType::Ud | QpType::Uc) {
            return (delay, is_lost().then_some(Fault::Drop));
        }
        let loss_count = (0..MAX_TRANSMISSIONS).take_while(|_| is_lost()).count() as u64;
        (
            delay + loss_count * RETRANSMISSION_TIMEOUT,
            (loss_count == MAX_TRANSMISSIONS).then_some(Fault::Fail(WqeError::InjectedLoss)),
        )
    }
}
