//! A connection in TIME-WAIT, which has no owner and no buffers. Its socket ends the state after 10 s.

use smoltcp::iface::Interface;
use smoltcp::wire::TcpControl;

use crate::clock::Nanos;
use crate::endpoint::Endpoint;
use crate::header::ACK;
use crate::segment::Segment;
use crate::socket::{Input, Socket, SocketState};
use crate::stack::{TcpContext, TimeWaitEntry};

pub(crate) struct TimeWait {
    pub socket: Socket,
    pub endpoint: Endpoint,
    /// The sequence number after our FIN.
    pub snd_nxt: u32,
}

impl TimeWaitEntry for TimeWait {
    fn has_expired(&mut self, interface: &mut Interface, now: Nanos) -> bool {
        self.socket.poll(interface, now);
        self.socket.state() != SocketState::TimeWait
    }

    fn is_reopened_by(&self, segment: &Segment) -> bool {
        let receiver = &self.endpoint.receiver;
        segment.is_connection_request()
            && match self.endpoint.get_timestamp_age(segment) {
                Some(age) => age <= 0,
                None => receiver.to_position(segment.sequence) >= receiver.rcv_nxt(),
            }
    }

    fn receive(&mut self, context: &mut TcpContext, segment: &Segment) {
        let receiver = &self.endpoint.receiver;
        let position = receiver.to_position(segment.sequence);
        let end = position + segment.payload_len() as i64;
        let control = match (segment.rst, segment.fin) {
            (true, _) if receiver.is_exact_reset(position) => Some((TcpControl::Rst, 1)),
            (false, true) if end + 1 == receiver.rcv_nxt() => Some((TcpControl::Fin, 0)),
            _ => None,
        };
        if let Some((control, position)) = control {
            let input = Input {
                control,
                position,
                ack: segment.ack.map(|_| 1),
                segment,
            };
            (self.socket).receive(&mut context.stack.interface, context.now, input);
        }
        // Replying to pure ACKs too could cause an ACK loop.
        if !segment.rst && (segment.syn || segment.fin || end > position) {
            (self.endpoint).send_control(context, (self.snd_nxt, ACK), None);
        }
    }
}
