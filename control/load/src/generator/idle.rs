//! `--idle-connections`: connections that stay open and carry no measured traffic.

use anyhow::Result;
use rnic_api::raw::{Capacity, Cq};

use super::connector::{Connection, ConnectionConfig, Connector};
use super::transfer::{Transfer, run_transfers};
use crate::buffer::UnregisteredBuffer;
use crate::handshake::{BufferRequest, DEFAULT_SCRATCH_BYTES};
use crate::options::Options;

pub struct IdleConnections {
    connections: Vec<Connection>,
    cq: Cq,
}

impl IdleConnections {
    pub fn connect(connector: &mut Connector, options: &Options) -> Result<Self> {
        let cq = connector.create_cq(4 * super::transfer::MAX_CONCURRENT_TRANSFERS)?;
        let config = ConnectionConfig {
            cq: &cq,
            capacity: Capacity {
                sends: 2 * u32::from(options.exercise_idle),
                receives: 0,
                inline: 0,
                ..Capacity::default()
            },
            request: BufferRequest {
                uses_shared_scratch: options.exercise_idle,
                ..BufferRequest::default()
            },
        };
        let connections = connector.connect(options.idle_connections as usize, &config)?;
        Ok(Self { connections, cq })
    }

    /// Writes and reads 1 MiB on each connection. All connections share one buffer at each end.
    pub fn exercise(&mut self, connector: &mut Connector) -> Result<()> {
        let (buffer, _) = UnregisteredBuffer::allocate_heap(DEFAULT_SCRATCH_BYTES)?
            .register_local(&connector.pd)?;
        let bytes = buffer.sge(0, DEFAULT_SCRATCH_BYTES);
        let transfers = self.connections.iter().map(|connection| Transfer {
            qp: &connection.qp,
            remote: connection.scratch,
            write: bytes,
            read: Some(bytes),
        });
        run_transfers("exercising", transfers, &self.cq, connector)
    }

    pub fn len(&self) -> usize {
        self.connections.len()
    }
}
