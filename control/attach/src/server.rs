//! The server side of the attach socket: accepting clients and the handshake.

mod limits;
mod listener;
mod memory;
mod outbox;
mod private;
mod session;

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use parking_lot::{Condvar, Mutex};
use rnic_node::Node;
use rnic_protocol::ClientInfo;
use rustix::event::{PollFd, PollFlags, poll};

pub use self::limits::raise_descriptor_limit;
use self::listener::{DirectoryLock, Listener};
pub use self::private::{ensure_dataplane, run_private};
use crate::error::{Error, IoContext, Refusal};
use crate::message::{self, ABI_VERSION, ClientLimits, Hello, HelloReply, Purpose};
use crate::socket::HANDSHAKE_TIMEOUT;
use crate::{SYSTEM_SOCKET, paths, wire};

/// Application names are truncated to this many characters.
const MAX_NAME_CHARS: usize = 64;

/// Accepts clients until it is dropped. Existing sessions then continue until the RNIC stops.
pub struct Server {
    shared: Arc<Shared>,
    acceptor: Option<JoinHandle<()>>,
}

struct Shared {
    node: Node,
    socket: Listener,
    is_private: bool,
    state: Mutex<AcceptState>,
    state_changed: Condvar,
}

#[derive(Default)]
struct AcceptState {
    client_count: usize,
    /// The clients that count against `attach.max_applications`.
    application_count: usize,
    is_closed: bool,
}

/// Serves at `attach.socket`, or else at this user's default socket.
///
/// If another RNIC has the default socket, one with a configuration file uses a per-process socket.
pub fn serve(node: &Node) -> Result<Server, Error> {
    let config = node.config();
    let group = rnic_node::resolve_attach_group(&config.attach)?;
    let configured_path = config
        .attach
        .socket
        .clone()
        .or_else(|| group.map(|_| SYSTEM_SOCKET.into()));
    let path = configured_path
        .clone()
        .map_or_else(paths::get_user_socket, Ok)?;
    let socket = match bind_or_take_over(&path, group) {
        // No fallback if a private dataplane is in use: programs would keep attaching to that one.
        Err(Error::AlreadyRunning { reason, .. })
            if configured_path.is_none() && config.file.is_some() && reason != Refusal::InUse =>
        {
            bind_process_socket()?
        }
        other => other?,
    };
    Server::start(node, socket, false)
}

/// Serves an embedded RNIC at a per-process socket, for inspection. Returns `None` if no socket can
/// be bound.
pub fn serve_embedded(node: &Node) -> Result<Option<Server>, Error> {
    let socket = bind_process_socket()
        .inspect_err(|reason| tracing::debug!("this RNIC cannot be inspected: {reason}"));
    socket
        .ok()
        .map(|socket| Server::start(node, socket, false))
        .transpose()
}

/// Binds `path`. If an idle private dataplane has bound it, requests its shutdown first.
fn bind_or_take_over(path: &Path, group: Option<u32>) -> Result<Listener, Error> {
    let mut reason = Refusal::NotPrivate;
    for _ in 0..3 {
        if let Some(socket) = Listener::bind(path, group)? {
            return Ok(socket);
        }
        if let Err(Error::Refused {
            reason: refusal, ..
        }) = message::perform_handshake(path, Purpose::RequestShutdown, &[])
        {
            reason = refusal;
            break;
        }
    }
    Err(Error::AlreadyRunning {
        socket: path.to_owned(),
        reason,
    })
}

fn bind_process_socket() -> Result<Listener, Error> {
    // A process that exits without dropping its RNIC leaves a stale socket.
    for (pid, path) in paths::list_process_sockets()? {
        if !Path::new("/proc").join(pid.to_string()).exists() {
            DirectoryLock::acquire(&path)?.remove_stale_socket(&path)?;
        }
    }
    for path in paths::list_socket_names(std::process::id())? {
        if let Some(socket) = Listener::bind(&path, None)? {
            return Ok(socket);
        }
    }
    Err(Error::TooMany)
}

impl Server {
    fn start(node: &Node, socket: Listener, is_private: bool) -> Result<Self, Error> {
        let (node, state, state_changed) = (node.clone(), Mutex::default(), Condvar::new());
        let shared = Arc::new(Shared {
            node,
            socket,
            is_private,
            state,
            state_changed,
        });
        let accepting = shared.clone();
        let acceptor = shared
            .node
            .spawn_thread("rnic-attach", move || accepting.run_accept_loop());
        Ok(Self {
            acceptor: Some(acceptor.context("serve at", &shared.socket.path)?),
            shared,
        })
    }

    /// The path at which programs attach.
    pub fn socket(&self) -> &Path {
        &self.shared.socket.path
    }

    /// Returns after a shutdown request, or after `idle_timeout` without clients.
    fn wait_until_unused(&self, idle_timeout: Duration) {
        let mut state = self.shared.state.lock();
        while !state.is_closed {
            if self
                .shared
                .state_changed
                .wait_for(&mut state, idle_timeout)
                .timed_out()
                && state.client_count == 0
            {
                self.shared.close(&mut state);
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.close(&mut self.shared.state.lock());
        let _ = self.acceptor.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn close(&self, state: &mut AcceptState) {
        state.is_closed = true;
        self.socket.unlink();
        let _ = rustix::net::shutdown(&self.socket.listener, rustix::net::Shutdown::Both);
        self.state_changed.notify_all();
    }

    fn run_accept_loop(self: Arc<Self>) {
        while !self.state.lock().is_closed {
            match self.socket.listener.accept() {
                Ok((stream, _)) => self.accept_client(stream, true),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    let _ = poll(
                        &mut [PollFd::new(&self.socket.listener, PollFlags::IN)],
                        None,
                    );
                }
                // The process is out of descriptors, or the listener has been shut down.
                Err(_) => drop(
                    self.state_changed
                        .wait_for(&mut self.state.lock(), Duration::from_millis(10)),
                ),
            }
        }
    }

    /// Unless `may_be_owner`, the client is not the RNIC's owner whatever its credentials are.
    fn accept_client(self: &Arc<Self>, stream: UnixStream, may_be_owner: bool) {
        let (mut state, max_applications) = (
            self.state.lock(),
            self.node.config().attach.max_applications,
        );
        let Ok(peer) = getsockopt(&stream, PeerCredentials) else {
            return;
        };
        let is_owner = may_be_owner && [0, geteuid().as_raw()].contains(&peer.uid());
        // Each client needs a thread. A program under `rnic exec` has two connections, and briefly
        // a third.
        if state.is_closed || !is_owner && state.client_count >= 3 * max_applications {
            let _ = state.is_closed
                || wire::send(
                    &stream,
                    &HelloReply::Err(Refusal::Full(max_applications)),
                    &[],
                )
                .is_ok();
            return;
        }
        let (shared, stream) = (self.clone(), Arc::new(stream));
        let serve_connection = move || {
            match shared.serve_client(&stream, peer.pid() as u32, is_owner) {
                Err(cause) if !wire::is_disconnect(&cause) => {
                    tracing::debug!("disconnected a client: {cause}")
                }
                _ => {}
            }
            shared.state.lock().client_count -= 1;
            shared.state_changed.notify_all();
            let _ = stream.shutdown(Shutdown::Both);
        };
        state.client_count += usize::from(
            self.node
                .spawn_thread("rnic-program", serve_connection)
                .is_ok(),
        );
    }

    fn serve_client(
        self: &Arc<Self>,
        stream: &Arc<UnixStream>,
        pid: u32,
        is_owner: bool,
    ) -> io::Result<()> {
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        let mut hello = wire::receive::<Hello>(stream, wire::MAX_CLIENT_MESSAGE_LEN)?;
        let abi_version = ABI_VERSION.to_string();
        let send_reply = |reply: HelloReply| wire::send(stream, &reply, &[]);
        match hello.message.purpose {
            Purpose::RequestShutdown => {
                send_reply(self.handle_shutdown_request(is_owner).map(|()| None))
            }
            _ if hello.message.abi_version != abi_version => {
                send_reply(Err(Refusal::Version(abi_version)))
            }
            Purpose::Hold => {
                stream.set_read_timeout(None)?;
                send_reply(Ok(None))?;
                loop {
                    if let Some(connection) = wire::receive::<()>(stream, 0)?.descriptors.pop() {
                        self.accept_client(connection.into(), is_owner);
                    }
                }
            }
            Purpose::Use(ref name) | Purpose::Inspect(ref name) => {
                let client: ClientLimits =
                    wire::receive(stream, wire::MAX_CLIENT_MESSAGE_LEN)?.message;
                stream.set_read_timeout(None)?;
                let mut limits = session::get_quotas(self.node.config());
                limits.queue_memory = limits.queue_memory.min(client.max_heap_len);
                let is_exempt = is_owner && matches!(hello.message.purpose, Purpose::Inspect(_));
                let increment = usize::from(!is_exempt);
                let (mut state, max_applications) = (
                    self.state.lock(),
                    self.node.config().attach.max_applications,
                );
                if state.application_count + increment > max_applications {
                    drop(state);
                    return send_reply(Err(Refusal::Full(max_applications)));
                }
                state.application_count += increment;
                drop(state);
                let client_info = ClientInfo {
                    name: name.chars().take(MAX_NAME_CHARS).collect(),
                    pid,
                    is_owner,
                    host_network: client.host_network,
                    limits,
                };
                let result = session::serve_session(
                    &self.node,
                    stream,
                    client_info,
                    hello.descriptors.pop(),
                    matches!(hello.message.purpose, Purpose::Use(_)),
                );
                self.state.lock().application_count -= increment;
                result
            }
        }
    }

    fn handle_shutdown_request(&self, is_owner: bool) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        if !self.is_private || !is_owner {
            return Err(Refusal::NotPrivate);
        }
        // The EOF of a client that has just exited may not have been processed yet.
        self.state_changed.wait_while_for(
            &mut state,
            |state| state.client_count > 1,
            Duration::from_millis(200),
        );
        if state.client_count > 1 {
            return Err(Refusal::InUse);
        }
        self.close(&mut state);
        Ok(())
    }
}
