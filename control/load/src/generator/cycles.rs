//! `--op connect`: each operation connects, exchanges one echoed Send, and disconnects.

use anyhow::{Result, ensure};
use rnic_api::raw::{Capacity, Completion, Cq, Payload, SendFlags, SendOp, SendWork};

use super::connector::{Connection, ConnectionConfig, Connector, poll_cq};
use super::meter::Meter;
use super::slots::Slots;
use super::source::OperationSource;
use crate::pattern;
use crate::report::ResourceUsage;
use crate::workload::Workload;

pub struct ConnectionCycles {
    workload: Workload,
    /// For each concurrent connection: the open connection and its start time.
    connections: Vec<Option<(Connection, u64)>>,
    free_indices: Vec<usize>,
    echoes: Vec<Completion>,
    started_count: u64,
    cq: Cq,
    slots: Slots,
}

impl ConnectionCycles {
    pub fn new(connector: &Connector, workload: Workload) -> Result<Self> {
        let count = workload.connections as usize;
        Ok(Self {
            workload,
            connections: (0..count).map(|_| None).collect(),
            free_indices: (0..count).collect(),
            echoes: Vec::new(),
            started_count: 0,
            cq: connector.create_cq(2 * count)?,
            slots: Slots::new(connector, &workload)?,
        })
    }

    fn start_cycle(&mut self, index: usize, connector: &mut Connector) -> Result<Connection> {
        let offset = self.slots.get_first_offset(index);
        if self.workload.verify {
            // SAFETY: the previous QP at `index` has been destroyed, so no work request references
            // the slot.
            unsafe { self.slots.prepare(offset, Some(self.started_count)) };
        }
        self.started_count += 1;
        let connection = connector.start_connection(&ConnectionConfig {
            cq: &self.cq,
            capacity: Capacity {
                sends: 1,
                receives: 1,
                inline: if self.workload.inline {
                    self.workload.size as u32
                } else {
                    0
                },
                ..Capacity::default()
            },
            request: self.workload.build_request(),
        })?;
        let wr_id = index as u64;
        let send = SendWork {
            wr_id,
            op: SendOp::Send,
            flags: SendFlags::empty(),
        };
        let source = [self.slots.source_sge(offset, 1)];
        let payload = match self.workload.inline {
            true => Payload::Inline(self.slots.source_bytes(offset)),
            false => Payload::Sges(&source),
        };
        // SAFETY: the slot is not accessed until the receive WQE for the echo has completed.
        unsafe {
            connection
                .qp
                .post_receive(wr_id, &[self.slots.sink_sge(offset)])?;
            connection.qp.post_send(&send, payload)?;
        }
        Ok(connection)
    }
}

impl OperationSource for ConnectionCycles {
    fn poll(&mut self) -> Result<bool> {
        poll_cq(&self.cq, |completion| self.echoes.push(completion))
    }

    fn advance(&mut self, meter: &mut Meter, connector: &mut Connector) -> Result<()> {
        for echo in self.echoes.drain(..) {
            let index = echo.wr_id as usize;
            let (actual, expected) = (echo.byte_len as usize, self.workload.size);
            ensure!(
                actual == expected,
                "echo has {actual} bytes, expected {expected}"
            );
            if self.workload.verify {
                let offset = self.slots.get_first_offset(index);
                // SAFETY: the connection's only receive WQE has completed.
                let echoed = unsafe { self.slots.sink_bytes(offset) };
                pattern::compare(echoed, self.slots.source_bytes(offset))?;
            }
            if let Some((_closing, start)) = self.connections[index].take() {
                meter.confirm(start, 1);
            }
            self.free_indices.push(index);
        }
        while meter.due_count() > 0
            && let Some(index) = self.free_indices.pop()
        {
            self.connections[index] = Some((self.start_cycle(index, connector)?, meter.start()));
        }
        Ok(())
    }

    fn resource_usage(&self) -> ResourceUsage {
        ResourceUsage {
            registration_time: self.slots.registration_time,
            ..ResourceUsage::default()
        }
    }
}
