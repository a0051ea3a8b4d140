//! Shared ownership of an open device and of the thread that manages it.

use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::{io, mem, process};

use rustix::event::{EventfdFlags, eventfd};

use crate::access::PortAccess;
use crate::error::Error;
use crate::params::PortParams;
use crate::setup::PortInfo;
use crate::supervisor;

/// An open device, which the port and its queues share. Dropping it closes the device.
pub(crate) struct PortHandle {
    pub info: PortInfo,
    pub access: Arc<PortAccess>,
    stop_fd: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
    process_id: u32,
}

impl PortHandle {
    /// Starts the port's thread, and waits for it to open the device.
    pub fn open(params: &PortParams, max_queues: usize) -> Result<Self, Error> {
        let stop_fd = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let (sender, receiver) = mpsc::channel();
        let thread = rnic_os::spawn_without_signals("rnic-port", {
            let (params, stop_fd) = (params.clone(), stop_fd.clone());
            move || supervisor::run(&params, max_queues, &sender, &stop_fd)
        })?;
        let (info, access) = receiver.recv().map_err(io::Error::other)??;
        Ok(Self {
            info,
            access,
            stop_fd,
            thread: Some(thread),
            process_id: process::id(),
        })
    }
}

impl Drop for PortHandle {
    fn drop(&mut self) {
        if self.process_id != process::id() {
            // In a forked child the thread does not exist, and the pools belong to the parent.
            return mem::forget((self.thread.take(), self.access.clone()));
        }
        let _ = rustix::io::write(&self.stop_fd, &1_u64.to_ne_bytes());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
