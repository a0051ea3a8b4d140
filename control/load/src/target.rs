//! The built-in target: it advertises a scratch buffer for one-sided operations, and echoes Sends.
//!
//! Each shard has a [`Worker`] for its connections. The first shard also runs the [`Acceptor`],
//! which passes each connection request to the worker of the connection's shard.

mod acceptor;
mod budget;
mod session;
mod srq;
mod worker;

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use rnic_api::raw::{Pd, Rnic};
use rnic_config::TargetConfig;

use self::acceptor::Acceptor;
use self::budget::MemoryBudget;
use self::srq::SrqPool;
use self::worker::Worker;
use crate::buffer::{Buffer, UnregisteredBuffer};
use crate::handshake::DEFAULT_SCRATCH_BYTES;

/// One shard's poll callback. Returns whether it did any work.
pub type PollCallback = Box<dyn FnMut() -> bool + Send>;

/// The state shared by all workers.
struct Target {
    config: TargetConfig,
    pd: Pd,
    budget: MemoryBudget,
    /// The scratch buffer of all connections that request `uses_shared_scratch`.
    shared_scratch: Buffer,
    srq: Option<SrqPool>,
}

/// Listens on the ports in `config`, and returns one poll callback for each shard.
pub fn start_target(rnic: &Rnic, config: &TargetConfig) -> Result<Vec<PollCallback>> {
    let pd = rnic.create_pd()?;
    let srq = config.shared_receives.map(|depth| SrqPool::new(&pd, depth));
    let target = Arc::new(Target {
        config: config.clone(),
        budget: MemoryBudget::new(config.memory),
        shared_scratch: UnregisteredBuffer::allocate_heap(DEFAULT_SCRATCH_BYTES)?
            .register_remote(&pd, None)?,
        srq: srq.transpose()?,
        pd,
    });
    let create_worker = |_| Ok(Arc::new(Mutex::new(Worker::new(rnic, target.clone())?)));
    let workers: Vec<_> = (0..rnic.device().shards)
        .map(create_worker)
        .collect::<Result<_>>()?;
    let mut acceptor = Some(Acceptor::listen(rnic, config, workers.clone())?);

    let create_callback = |worker: Arc<Mutex<Worker>>| -> PollCallback {
        let mut acceptor = acceptor.take();
        Box::new(move || {
            let did_work = worker.try_lock().is_none_or(|mut worker| worker.poll());
            did_work | acceptor.as_mut().is_some_and(Acceptor::poll)
        })
    };
    Ok(workers.into_iter().map(create_callback).collect())
}
