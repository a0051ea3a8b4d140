//! The active connections of one workload.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::Result;
use rnic_api::raw::{Capacity, Cq};

use super::connector::{ConnectionConfig, Connector, poll_cq};
use super::flow::Flow;
use super::meter::Meter;
use super::slots::Slots;
use super::source::OperationSource;
use super::transfer::{Transfer, run_transfers};
use crate::options::Op;
use crate::report::ResourceUsage;
use crate::workload::Workload;

/// The maximum number of batches posted between two CQ polls.
const MAX_BATCHES_PER_POLL: usize = 256;

pub struct Traffic {
    workload: Workload,
    flows: Vec<Flow>,
    /// The indices of the flows with completions since the last call of `advance`.
    completed: Vec<usize>,
    /// The round-robin queue of flows that can post. Each appears at most once.
    ready: VecDeque<usize>,
    cq: Cq,
    slots: Slots,
    resource_usage: ResourceUsage,
}

impl Traffic {
    pub fn connect(connector: &mut Connector, workload: Workload) -> Result<Self> {
        let (count, depth) = (workload.connections as usize, workload.depth);
        let slots = Slots::new(connector, &workload)?;
        let capacity = Capacity {
            // Each operation may be followed by a Read that confirms it.
            sends: 2 * depth,
            receives: if workload.echo { depth } else { 0 },
            inline: if workload.inline {
                workload.size as u32
            } else {
                0
            },
            ..Capacity::default()
        };
        let cq = connector.create_cq(count * (capacity.sends + capacity.receives) as usize)?;
        let request = workload.build_request();
        let start = Instant::now();
        let connections = connector.connect(
            count,
            &ConnectionConfig {
                cq: &cq,
                capacity,
                request,
            },
        )?;
        let resource_usage = ResourceUsage {
            setup_time: start.elapsed(),
            registration_time: slots.registration_time,
            ..ResourceUsage::default()
        };
        let flow = |(index, connection)| Flow::new(connection, index, &slots, &workload);
        let flows: Vec<_> = connections.into_iter().enumerate().map(flow).collect();

        if matches!(workload.op, Op::Read | Op::Mix) {
            let transfers = flows.iter().map(|flow| Transfer {
                qp: &flow.connection.qp,
                remote: flow.get_remote_address(0, &workload),
                write: slots.source_sge(flow.first_slot, workload.slot_count),
                read: None,
            });
            run_transfers("filling the target's buffers", transfers, &cq, connector)?;
        }
        Ok(Self {
            workload,
            flows,
            completed: Vec::with_capacity(256),
            ready: (0..count).collect(),
            cq,
            slots,
            resource_usage,
        })
    }
}

impl OperationSource for Traffic {
    #[inline]
    fn poll(&mut self) -> Result<bool> {
        let mut result = Ok(());
        let has_completions = poll_cq(&self.cq, |completion| {
            let index = Flow::get_flow_index(&completion);
            if let Err(error) = self.flows[index].handle_completion(&completion, &self.workload) {
                result = Err(error);
            }
            if self.completed.last() != Some(&index) {
                self.completed.push(index);
            }
        })?;
        result.map(|()| has_completions)
    }

    #[inline]
    fn advance(&mut self, meter: &mut Meter, _: &mut Connector) -> Result<()> {
        let workload = &self.workload;
        for index in self.completed.drain(..) {
            let flow = &mut self.flows[index];
            let was_full = flow.available_depth(workload) == 0;
            flow.confirm(workload, &self.slots, meter)?;
            if was_full && flow.available_depth(workload) > 0 {
                self.ready.push_back(index);
            }
        }
        // With many connections, an unbounded loop would delay polling the first ones' completions.
        for _ in 0..MAX_BATCHES_PER_POLL {
            if meter.due_count() == 0 {
                break;
            }
            let Some(index) = self.ready.pop_front() else {
                break;
            };
            let flow = &mut self.flows[index];
            let count = flow
                .available_depth(workload)
                .min(workload.batch_size.into())
                .min(meter.due_count());
            flow.post(count, workload, &mut self.slots, meter)?;
            if flow.available_depth(workload) > 0 {
                self.ready.push_back(index);
            }
        }
        Ok(())
    }

    fn resource_usage(&self) -> ResourceUsage {
        self.resource_usage
    }
}
