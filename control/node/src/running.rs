//! Spawning an RNIC's shard threads, and stopping them.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use core_affinity::CoreId;
use rnic_os::spawn_without_signals;
use rnic_protocol::{Error, ErrorKind, Result};

use crate::runtime::Runtime;

/// How long a stopping RNIC waits for its peers to acknowledge the data that it has sent.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// An RNIC's threads. Dropping this closes all connections gracefully, and stops the RNIC
/// permanently.
pub struct Running {
    runtime: Arc<Runtime>,
    threads: Vec<JoinHandle<()>>,
}

impl Running {
    pub(crate) fn new(runtime: &Arc<Runtime>) -> Self {
        Self {
            runtime: runtime.clone(),
            threads: Vec::new(),
        }
    }

    pub(crate) fn spawn(
        &mut self,
        index: usize,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let core = self.runtime.config.dataplane.cores.get(index).copied();
        let runtime = self.runtime.clone();
        let (pin_sender, pin_receiver) = std::sync::mpsc::channel();
        self.threads.push(spawn_without_signals(
            &format!("rnic-shard-{index}"),
            move || {
                let can_pin = |id| {
                    id < rustix::thread::CpuSet::MAX_CPU
                        && core_affinity::set_for_current(CoreId { id })
                };
                let _ = pin_sender.send(core.filter(|&id| !can_pin(id)));
                runtime.shutdown.catch_panic(work);
                runtime.stop();
            },
        )?);
        match pin_receiver.recv() {
            Ok(Some(core)) => Err(Error::new(
                ErrorKind::NoDevice,
                format_args!(
                    "dataplane.cores: cannot set CPU affinity to core {core}; \
                     it is offline or outside this process's cpuset"
                ),
            )),
            _ => Ok(()),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.runtime.drain(DRAIN_TIMEOUT);
        self.runtime.flush_events();
        self.runtime.shutdown.request();
        for thread in self.threads.drain(..) {
            // Its panic has been reported already.
            let _ = thread.join();
        }
        self.runtime.stop();
    }
}
