//! The target's connections on one shard, and their CQ.

use std::sync::Arc;

use anyhow::Result;
use rnic_api::raw::{
    Completion, Cq, CqConfig, Endpoint, Params, PeerParams, QpChange, QpId, QpState, Rnic,
};
use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::Target;
use super::session::{Session, WR_ID_ECHO};
use crate::handshake::{BufferReply, BufferRequest, DEFAULT_RECEIVE_BYTES};

/// The maximum number of completions handled in one poll.
const MAX_CQES_PER_POLL: usize = 1024;

pub struct Worker {
    // Boxed to keep the table small with many idle connections.
    sessions: FxHashMap<QpId, Box<Session>>,
    cq: Cq,
    /// The sum of the sessions' maximum CQE counts.
    reserved_cqes: usize,
    completions: Vec<Completion>,
    target: Arc<Target>,
}

impl Worker {
    pub fn new(rnic: &Rnic, target: Arc<Target>) -> Result<Self> {
        let config = CqConfig {
            depth: 64,
            ..CqConfig::default()
        };
        Ok(Self {
            sessions: FxHashMap::default(),
            cq: rnic.create_cq(&config)?,
            reserved_cqes: 0,
            completions: Vec::with_capacity(MAX_CQES_PER_POLL),
            target,
        })
    }

    /// Accepts a connection request. The error is the reason for rejecting it.
    pub fn accept_connection(&mut self, endpoint: &Endpoint, peer: &PeerParams) -> Result<QpId> {
        let request = BufferRequest::decode(&peer.private_data).transpose()?;
        let target = &*self.target;
        let session = Session::new(
            target,
            &self.cq,
            endpoint.clone(),
            request.unwrap_or(BufferRequest::DEFAULT),
        )?;
        let reserved_cqes = self.reserved_cqes + session.max_cqe_count();
        self.grow_cq(reserved_cqes)?;

        let reply = BufferReply {
            scratch: session.describe_scratch(target),
            first_port: target.config.port.into(),
            port_count: target.config.ports.into(),
        };
        let private_data = match request {
            Some(_) => reply.encode(target.config.per_stream_limit),
            None => reply.scratch.as_bytes().to_vec(),
        };
        let params = Params {
            private_data,
            ird: peer.ord,
            ord: peer.ird.min(1),
            ..Params::default()
        };
        endpoint.accept(&session.qp, &params)?;
        let qp = session.qp.id();
        self.sessions.insert(qp, Box::new(session));
        self.reserved_cqes = reserved_cqes;
        Ok(qp)
    }

    /// Resizes the CQ so that it cannot overflow.
    fn grow_cq(&self, reserved_cqes: usize) -> Result<()> {
        let config = &self.target.config;
        // Each SRQ buffer, initial or charged to the budget, has at most one CQE in the CQ.
        let required_depth = config.shared_receives.map_or(reserved_cqes, |srq_depth| {
            srq_depth as usize + reserved_cqes.min(config.memory / DEFAULT_RECEIVE_BYTES)
        });
        if required_depth > self.cq.depth() as usize {
            self.cq
                .resize(required_depth.next_power_of_two().try_into()?)?;
        }
        Ok(())
    }

    /// Frees the resources of the connection on `qp`.
    pub fn close_connection(&mut self, qp: QpId) {
        let Some(session) = self.sessions.remove(&qp) else {
            return;
        };
        self.reserved_cqes -= session.max_cqe_count();
        // Destroying the QP would discard its remaining CQEs, whose SRQ buffers must be reposted.
        // In the error state it consumes no more SRQ WQEs. This fails only if the RNIC has stopped.
        let _ = session.qp.modify(&QpChange {
            state: Some(QpState::Error),
            ..QpChange::default()
        });
        while self.process_completions() == MAX_CQES_PER_POLL {}
        let held_buffers = session.close();
        if let Some(srq) = &self.target.srq {
            srq.release_buffers(held_buffers);
        }
    }

    pub fn poll(&mut self) -> bool {
        self.process_completions() > 0
    }

    fn process_completions(&mut self) -> usize {
        // Polling cannot fail: the CQ cannot overflow, and the dataplane is in this process.
        let count = self
            .cq
            .poll(MAX_CQES_PER_POLL, |completion| {
                self.completions.push(completion)
            })
            .unwrap_or(0);
        for completion in self.completions.drain(..) {
            let result = match (self.sessions.get_mut(&completion.qp), &self.target.srq) {
                (Some(session), _) if !session.is_aborted => {
                    session.handle_completion(&completion, &self.target)
                }
                (_, Some(srq)) if completion.wr_id & WR_ID_ECHO == 0 => {
                    srq.repost_buffer(completion.wr_id)
                }
                _ => Ok(()),
            };
            if let Err(error) = result
                && let Some(session) = self.sessions.get_mut(&completion.qp)
            {
                session.abort(&error);
            }
        }
        count
    }
}
