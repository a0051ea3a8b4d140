//! Opens a port, and reports its state to any thread.

use std::sync::Arc;

use crate::access::QueueState;
use crate::counters::Counters;
use crate::eal;
use crate::error::Error;
use crate::event::PortEvent;
use crate::gather::GatherPools;
use crate::handle::PortHandle;
use crate::params::{PortKind, PortParams};
use crate::receive::RxQueue;
use crate::transmit::TxQueue;

/// An open DPDK port.
#[derive(Clone)]
pub struct Port(Arc<PortHandle>);

impl Port {
    /// Initializes DPDK if this is the first port, and opens the device with 1 to `max_queues`
    /// queues. The link may come up later.
    pub fn open(params: &PortParams, max_queues: usize) -> Result<(Self, rnic_link::Port), Error> {
        eal::ensure_initialized(params)?;
        let handle = Arc::new(PortHandle::open(params, max_queues)?);
        let create_queue = |index| {
            let rx = RxQueue::new(handle.clone(), index);
            rnic_link::Device::new(rx, TxQueue::new(handle.clone(), index))
        };
        let queues = rnic_link::Port {
            mac: handle.info.mac,
            capabilities: rnic_link::PortCapabilities {
                rss: handle.info.rss.clone(),
                tcp_checksum_offload: handle.info.has_tcp_checksum_offload,
                max_tso_packet_len: handle.info.max_tso_size,
                // A memif peer shares this process's packet memory.
                has_trusted_peer: matches!(params.kind, PortKind::Memif(_)),
            },
            queues: (0..handle.access.queue_states.len() as u16)
                .map(create_queue)
                .collect(),
            kernel: None,
        };
        Ok((Self(handle), queues))
    }

    /// Whether the link is up. One relaxed load, so it can be called in every poll iteration.
    #[inline]
    pub fn link_up(&self) -> bool {
        self.0.access.link().is_up()
    }

    /// Whether the link has been up at any time.
    pub fn has_been_up(&self) -> bool {
        self.0.access.link().up_count() > 0
    }

    /// Sets the function that the port's thread calls with each later event. It must not block, or
    /// use the port. Only the first call has an effect.
    pub fn set_event_handler(&self, handler: impl Fn(PortEvent) + Send + Sync + 'static) {
        let _ = self.0.access.event_handler.set(Box::new(handler));
    }

    /// The NUMA node of a PCI device.
    pub fn numa_node(&self) -> Option<usize> {
        self.0.info.numa_node
    }

    /// Counts the mbufs that neither the driver nor a queue holds. An RX queue holds its last burst
    /// until its next `receive`.
    pub fn count_free_buffers(&self) -> usize {
        let queue_states = self.0.access.queue_states.iter();
        let count_free = |state: &QueueState| {
            let gather_count = (state.gather_pools.as_ref()).map_or(0, GatherPools::get_free_count);
            state.rx_pool.get_free_count() + state.tx_pool.get_free_count() + gather_count
        };
        queue_states.map(count_free).sum()
    }

    /// Returns the totals over all queues. Takes the control lock, so it is not for the data path.
    pub fn counters(&self) -> Counters {
        let control = eal::lock_control();
        let mut total = self.0.info.device.get_counters(&control);
        total.link_ups = self.0.access.link().up_count().into();
        for state in &self.0.access.queue_states {
            state.counters.rx_missed.add(state.driver.take_drop_count());
            state.counters.add_to(&mut total);
        }
        total
    }
}
