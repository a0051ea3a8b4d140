//! How `rnic exec` instruments its program and that program's descendants.
//!
//! Environment variables name the faults and the sockets of the supervising `rnic exec` processes.
//! A program that opens an RNIC passes its queue heap to each supervisor. The heap holds the program's
//! [`Activity`], so the counters survive `_exit` and `SIGKILL`.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;
use std::{env, io, process};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use parking_lot::Mutex;
use rnic_protocol::{Activity, ControlChannel, Error, Reply, Request, Result};
use rnic_queues::{BlockLayout, QpFaults, SharedMemory};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::SocketFlags;
use serde::{Deserialize, Serialize};

use crate::socket::{self, HANDSHAKE_TIMEOUT};
use crate::wire;

/// A list of socket paths, because `rnic exec` can be nested.
const SUPERVISORS_VARIABLE: &str = "RNIC_SUPERVISORS";
const FAULTS_VARIABLE: &str = "RNIC_FAULTS";
const MAX_MESSAGE_LEN: usize = 64;

/// A program's first message, with the descriptor of its heap. The reply is whether the supervisor
/// captures its frames. If so, each later empty message is answered once they have been read.
#[derive(Serialize, Deserialize)]
struct Hello {
    activity: BlockLayout,
    is_embedded: bool,
}

/// Returns the name and the value of the environment variable that selects `faults`.
pub fn describe_faults(faults: &QpFaults) -> (&'static str, String) {
    let format_limit = |limit: Option<u64>| limit.map_or(String::new(), |it| it.to_string());
    let fields = [
        faults.delay.as_nanos().to_string(),
        faults.loss.to_string(),
        format_limit(faults.error_after),
        format_limit(faults.disconnect_after),
        faults.seed.to_string(),
    ];
    (FAULTS_VARIABLE, fields.join(","))
}

fn parse_faults(text: &str) -> Option<QpFaults> {
    let parse_limit = |text: &str| (!text.is_empty()).then(|| text.parse()).transpose().ok();
    let fields: Vec<_> = text.split(',').collect();
    let [delay, loss, error_after, disconnect_after, seed] = fields.try_into().ok()?;
    Some(QpFaults {
        delay: Duration::from_nanos(delay.parse().ok()?),
        loss: loss.parse().ok()?,
        error_after: parse_limit(error_after)?,
        disconnect_after: parse_limit(disconnect_after)?,
        seed: seed.parse().ok()?,
    })
}

/// The program's side: its counters, and its connections to its supervisors.
pub struct Supervision {
    activity: Activity,
    /// Each connection, and whether its supervisor captures frames from this process.
    supervisors: Mutex<Vec<(UnixStream, bool)>>,
    /// A forked child shares the connections, and must not use them.
    pid: u32,
}

impl Supervision {
    /// Instruments the session of `control` if the environment requests that.
    pub fn start(control: &dyn ControlChannel, is_embedded: bool) -> Result<Option<Self>> {
        let (faults, paths) = (env::var(FAULTS_VARIABLE), env::var_os(SUPERVISORS_VARIABLE));
        let faults = match faults {
            Ok(text) => parse_faults(&text).ok_or_else(|| {
                Error::invalid(format_args!(
                    "{FAULTS_VARIABLE} is {text:?}; only the --fault flags of `rnic exec` may set it"
                ))
            })?,
            Err(_) if paths.is_some() => QpFaults::default(),
            Err(_) => return Ok(None),
        };
        let Reply::Activity(activity) = control.call(Request::Instrument(faults))? else {
            return Err(Error::unfitting());
        };
        let hello = Hello {
            activity,
            is_embedded,
        };
        let connect = |path: &Path| {
            let stream = socket::connect(path).map_err(io::Error::other)?;
            stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
            wire::send(&stream, &hello, &[control.heap().as_fd()])?;
            let is_capturing = wire::receive(&stream, MAX_MESSAGE_LEN)?.message;
            io::Result::Ok((stream, is_capturing))
        };
        // A daemon may outlive its supervisor.
        let paths = paths.iter().flat_map(env::split_paths);
        Ok(Some(Self {
            activity: Activity::open(control.heap(), activity)?,
            supervisors: Mutex::new(paths.filter_map(|path| connect(&path).ok()).collect()),
            pid: process::id(),
        }))
    }

    /// The program's counters.
    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    /// Waits until each supervisor has read the frames that this process has captured.
    pub fn flush_capture(&self) {
        if self.pid == process::id() {
            for (stream, is_capturing) in self.supervisors.lock().iter_mut() {
                *is_capturing = *is_capturing
                    && wire::send(stream, &(), &[]).is_ok()
                    && wire::receive::<()>(stream, 0).is_ok();
            }
        }
    }
}

impl Drop for Supervision {
    fn drop(&mut self) {
        self.flush_capture();
    }
}

/// The supervisor's socket.
pub struct SupervisorSocket(UnixListener);

impl SupervisorSocket {
    /// Listens at `path`. Also returns the environment variable that makes programs connect to it.
    pub fn bind(path: &Path) -> io::Result<(Self, (&'static str, OsString))> {
        let listener = socket::create_unix_socket(SocketFlags::empty())?;
        socket::with_address(path, |address| rustix::net::bind(&listener, address))?;
        rustix::net::listen(&listener, i32::MAX)?;
        let outer_paths = env::var_os(SUPERVISORS_VARIABLE);
        let paths = (outer_paths.iter().flat_map(env::split_paths)).chain([path.to_owned()]);
        let value = env::join_paths(paths).map_err(io::Error::other)?;
        Ok((Self(listener.into()), (SUPERVISORS_VARIABLE, value)))
    }

    /// Waits for the next connection, for [`SupervisedProgram::new`].
    pub fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.0.accept()?.0)
    }
}

/// The supervisor's connection to one process that has opened an RNIC.
pub struct SupervisedProgram {
    stream: UnixStream,
    /// The ID of the process.
    pub pid: u32,
    /// Whether the RNIC is in that process.
    pub is_embedded: bool,
    /// Its counters.
    pub activity: Activity,
}

impl SupervisedProgram {
    /// Reads the program's first message. It then waits for [`Self::resume`].
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        let mut hello = wire::receive::<Hello>(&stream, MAX_MESSAGE_LEN)?;
        let heap = (hello.descriptors.pop())
            .ok_or_else(|| io::Error::other("the descriptor of its queue heap is missing"))?;
        let heap = SharedMemory::map_and_close(heap)?;
        Ok(Self {
            pid: getsockopt(&stream, PeerCredentials)?.pid() as u32,
            is_embedded: hello.message.is_embedded,
            activity: Activity::open(&heap, hello.message.activity).map_err(io::Error::other)?,
            stream,
        })
    }

    /// Lets the program start. If `is_capturing`, it requests a flush before it exits.
    pub fn resume(&self, is_capturing: bool) -> io::Result<()> {
        wire::send(&self.stream, &is_capturing, &[])
    }

    /// Waits up to `timeout` for a flush request, which it answers after `flush`. Fails once the
    /// process has closed its RNIC.
    pub fn serve_flush(&self, timeout: Option<Duration>, flush: impl FnOnce()) -> io::Result<()> {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let mut entries = [PollFd::new(&self.stream, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| poll(&mut entries, timeout.as_ref()))? > 0 {
            wire::receive::<()>(&self.stream, 0)?;
            flush();
            wire::send(&self.stream, &(), &[])?;
        }
        Ok(())
    }
}
