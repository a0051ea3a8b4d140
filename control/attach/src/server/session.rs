//! One client's session, from the handshake reply until its socket closes.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rnic_config::Config;
use rnic_node::{Node, Session};
use rnic_protocol::{ClientInfo, ControlChannel, Limits};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::memory::ClientMemory;
use super::outbox::Outbox;
use crate::error::Refusal;
use crate::message::{ClientMessage, HelloReply, ServerMessage};
use crate::wire::{self, Received};

/// Returns the quotas of an attached application.
pub fn get_quotas(config: &Config) -> Limits {
    let (device_limits, attach) = (Limits::new(config), &config.attach);
    let (max_qps, max_mrs) = (attach.max_queue_pairs, attach.max_regions);
    Limits {
        pds: max_mrs.min(device_limits.pds),
        regions: max_mrs,
        windows: max_mrs.min(device_limits.windows),
        cqs: 2 * max_qps,
        srqs: max_qps.min(device_limits.srqs),
        qps: max_qps,
        endpoints: 2 * max_qps,
        region_size: attach.max_registered as u64,
        queue_memory: attach.max_queue_memory,
        ..device_limits
    }
}

pub fn serve_session(
    node: &Node,
    stream: &Arc<UnixStream>,
    client_info: ClientInfo,
    memory: Option<OwnedFd>,
    may_run_shard: bool,
) -> io::Result<()> {
    let limits = client_info.limits;
    // A forked child may keep the socket open after the application has died.
    let pidfd = Pid::from_raw(client_info.pid as i32)
        .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let outbox = Arc::new(Outbox::new(stream.clone()));
    let open_session = || {
        let local_sink = may_run_shard.then(|| outbox.clone() as _);
        let session = node.session(client_info, outbox.clone(), local_sink)?;
        let client_memory = ClientMemory::new(&session, memory, limits.region_size as usize)?;
        Ok::<_, rnic_protocol::Error>((session.create_wakeup_sockets()?, session, client_memory))
    };
    let (wakeup_sockets, session, mut client_memory) = match open_session() {
        Ok(opened) => opened,
        Err(error) => {
            return wire::send(
                stream,
                &HelloReply::Err(Refusal::Failed(error.message)),
                &[],
            );
        }
    };
    let descriptors = [session.heap().as_fd()]
        .into_iter()
        .chain(client_memory.guard_heap().map(AsFd::as_fd))
        .chain(wakeup_sockets.iter().map(AsFd::as_fd));
    wire::send(
        stream,
        &HelloReply::Ok(Some(session.session_info().clone())),
        &descriptors.collect::<Vec<_>>(),
    )?;
    drop(wakeup_sockets);

    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .name("rnic-outbox".into())
            .spawn_scoped(scope, || outbox.run_writer())?;
        let error = loop {
            match receive_message(stream, pidfd.as_ref()) {
                Ok(received) => {
                    if let Some(reply) = handle_message(&session, &mut client_memory, received) {
                        outbox.push(&ServerMessage::Reply(reply), Vec::new());
                    }
                }
                Err(cause) => break cause,
            }
        };
        // The order matters: on EOF, the client assumes that the RNIC no longer accesses its
        // memory.
        drop(session);
        outbox.close();
        Err(error)
    })
}

fn receive_message(
    stream: &UnixStream,
    pidfd: Option<&OwnedFd>,
) -> io::Result<Received<ClientMessage>> {
    if let Some(pidfd) = pidfd {
        let mut poll_fds = [
            PollFd::new(stream, PollFlags::IN),
            PollFd::new(pidfd, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut poll_fds, None))?;
        if !poll_fds[1].revents().is_empty() {
            // The local shard's last events can still be read.
            stream.shutdown(Shutdown::Read)?;
        }
    }
    wire::receive(stream, wire::MAX_CLIENT_MESSAGE_LEN)
}

/// Returns the reply, if the message has one.
fn handle_message(
    session: &Session,
    client_memory: &mut ClientMemory,
    mut call: Received<ClientMessage>,
) -> Option<rnic_protocol::Result<rnic_protocol::Reply>> {
    match call.message {
        ClientMessage::Control(request) => Some(session.call(request)),
        ClientMessage::ShardEvent(event) => {
            session.handle_local_event(event);
            None
        }
        ClientMessage::Register {
            region,
            address,
            len,
            offset,
            guard,
        } => {
            let shared = call.descriptors.pop().map(|fd| (fd, offset));
            let memory = client_memory.resolve(address, len, shared, guard);
            Some(memory.and_then(|memory| session.register_memory(region, memory)))
        }
    }
}
