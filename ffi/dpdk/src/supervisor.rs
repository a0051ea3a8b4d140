//! The port's thread: it opens the device, tracks its link, runs the driver's control channel, and
//! closes the device.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::access::{LinkState, PortAccess};
use crate::carrier::Carrier;
use crate::drivers::Driver;
use crate::eal::{self, ControlLock};
use crate::error::Error;
use crate::ethdev::EthDevice;
use crate::event::PortEvent;
use crate::params::PortParams;
use crate::profile::LinkSource;
use crate::setup::{PortInfo, set_up_device};

/// The interval between link polls and connection attempts while the link is down.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// The interval between link polls while the link is up.
const LINK_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The message that the thread sends once the device is open, or has failed to open.
pub(crate) type OpenResult = Result<(PortInfo, Arc<PortAccess>), Error>;

struct Supervisor {
    device: EthDevice,
    driver: Driver,
    access: Arc<PortAccess>,
    is_link_always_up: bool,
    carrier: Option<Carrier>,
}

/// The thread's entry point. Closes the device and returns when `stop_fd` becomes readable.
pub(crate) fn run(
    params: &PortParams,
    max_queues: usize,
    sender: &Sender<OpenResult>,
    stop_fd: &OwnedFd,
) {
    let (mut supervisor, info) = match Supervisor::open(params, max_queues) {
        Ok(opened) => opened,
        Err(error) => return drop(sender.send(Err(error))),
    };
    let is_promiscuous = info.is_promiscuous;
    let _ = sender.send(Ok((info, supervisor.access.clone())));
    if catch_unwind(AssertUnwindSafe(|| {
        while supervisor.handle_next_event(stop_fd) {}
    }))
    .is_err()
    {
        supervisor.access.report_event(PortEvent::ThreadPanicked);
        // Queues may be in the driver until the port is dropped.
        let _ =
            rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(stop_fd, PollFlags::IN)], None));
    }
    let control = eal::lock_control();
    if is_promiscuous {
        supervisor.device.disable_promiscuous_mode(&control);
    }
    supervisor.driver.close(supervisor.device, &control);
}

impl Supervisor {
    fn open(params: &PortParams, max_queues: usize) -> Result<(Self, PortInfo), Error> {
        let control = eal::lock_control();
        let (driver, profile) = Driver::open(params, max_queues)?;
        let carrier = (profile.link_source == LinkSource::KernelCarrier)
            .then(|| Carrier::open(&params.device))
            .transpose()?;
        let device = EthDevice::probe(&profile, &control)?;
        let mut queue_states = Vec::new();
        let info = set_up_device(
            device,
            &driver,
            params,
            &profile,
            &mut queue_states,
            &control,
        )
        .inspect_err(|_| driver.close(device, &control))?;
        let supervisor = Self {
            device,
            driver,
            access: Arc::new(PortAccess::new(queue_states.into())),
            is_link_always_up: profile.link_source == LinkSource::AlwaysUp,
            carrier,
        };
        supervisor.update_link_state(&control);
        Ok((supervisor, info))
    }

    /// Waits for one event or timeout, and handles it. Returns false if `stop_fd` is readable.
    fn handle_next_event(&mut self, stop_fd: &OwnedFd) -> bool {
        let control_fds = self.driver.get_control_fds();
        // SAFETY: the driver closes these only when this thread calls it, after the last use of
        // `poll_fds`.
        let borrow =
            |&fd| PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, PollFlags::IN);
        let mut poll_fds: Vec<_> = control_fds.iter().map(borrow).collect();
        poll_fds.push(PollFd::new(stop_fd, PollFlags::IN));
        let interval = match self.access.link().is_up() {
            true => LINK_POLL_INTERVAL,
            false => RETRY_INTERVAL,
        };
        let timeout = Timespec::try_from(interval)
            .ok()
            .filter(|_| control_fds.is_empty());
        let _ = poll(&mut poll_fds, timeout.as_ref());
        let ready_index = poll_fds.iter().rposition(|fd| !fd.revents().is_empty());

        let control = eal::lock_control();
        match ready_index.map(|index| control_fds.get(index)) {
            Some(None) => return false,
            Some(Some(&fd)) => {
                self.access.pause();
                // SAFETY: port access stays paused until `update_link_state`.
                unsafe { self.driver.handle_control_fd(fd, &control) };
            }
            None => self.driver.handle_timeout(self.device, &control),
        }
        self.update_link_state(&control);
        true
    }

    /// Publishes the driver's link state to the queues, which also ends a pause.
    fn update_link_state(&self, control: &ControlLock) {
        let (previous, queue_states) = (self.access.link(), &self.access.queue_states);
        let has_carrier = self.carrier.as_ref().is_none_or(Carrier::is_present);
        let has_link = has_carrier && (self.is_link_always_up || self.device.is_link_up(control));
        let queue_count = match has_link {
            true => self
                .driver
                .get_usable_queue_count(queue_states.len() as u16),
            false => 0,
        };
        let is_up = queue_count > 0;
        if is_up != previous.is_up() {
            for (index, state) in (0..).zip(queue_states) {
                state
                    .driver
                    .handle_link_change((index < queue_count).then_some(index));
            }
        }
        let up_count = previous
            .up_count()
            .wrapping_add((is_up && !previous.is_up()).into());
        self.access.set_link(LinkState::new(queue_count, up_count));
    }
}
