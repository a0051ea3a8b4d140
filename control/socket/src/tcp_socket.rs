//! One TCP connection of the kernel.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rnic_shard::socket::{Socket, SocketInfo};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, sockopt};

use crate::monitor::Monitor;
use crate::options::query_tcp_info;

const TCP_ESTABLISHED: u8 = 1;
const TCP_CLOSE_WAIT: u8 = 8;
/// The bits of the traffic class that are the DSCP. The kernel sets the others.
const DSCP_MASK: u8 = 0xFC;

/// A [`Socket`].
pub struct TcpSocket {
    fd: Arc<OwnedFd>,
    /// Present in the RNIC's process, which ends the connection.
    monitor: Option<Arc<Monitor>>,
}

impl TcpSocket {
    /// Wraps a descriptor that the RNIC has passed to this process.
    pub fn from_descriptor(fd: OwnedFd) -> Arc<dyn Socket> {
        let (fd, monitor) = (Arc::new(fd), None);
        Arc::new(Self { fd, monitor })
    }

    pub(crate) fn new_monitored(fd: OwnedFd, monitor: &Arc<Monitor>) -> Arc<dyn Socket> {
        let fd = Arc::new(fd);
        monitor.insert_open(&fd);
        let monitor = Some(monitor.clone());
        Arc::new(Self { fd, monitor })
    }
}

impl Drop for TcpSocket {
    fn drop(&mut self) {
        if let Some(monitor) = &self.monitor {
            monitor.close_socket(&self.fd);
        }
    }
}

pub(crate) fn start_connect(socket: impl AsFd, remote: SocketAddr) -> io::Result<()> {
    match net::connect(socket, &remote) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

impl AsFd for TcpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Socket for TcpSocket {
    fn send(&self, bytes: &[u8], ends_segment: bool) -> io::Result<usize> {
        let mut flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        flags.set(SendFlags::EOR, ends_segment);
        Ok(net::send(self, bytes, flags)?)
    }

    fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self, buffer, RecvFlags::DONTWAIT)?.0)
    }

    fn shut_down(&self) {
        let _ = net::shutdown(self, Shutdown::Write);
    }

    fn request_reset(&self) {
        let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
    }

    fn reconnect(&self, local: SocketAddr, remote: SocketAddr) -> io::Result<()> {
        net::connect_unspec(self)?;
        let _ = self.take_error();
        // An ephemeral port was released with the connection. Any other is still bound.
        let _ = net::bind(self, &local);
        start_connect(self, remote)
    }

    fn take_error(&self) -> Option<io::Error> {
        let error = sockopt::socket_error(self).flatten().err();
        error.map(io::Error::from)
    }

    fn set_traffic_class(&self, traffic_class: u8) {
        // An IPv6 socket needs both, because its peer may have an IPv4-mapped address.
        let _ = sockopt::set_ip_tos(self, traffic_class & DSCP_MASK);
        let _ = sockopt::set_ipv6_tclass(self, (traffic_class & DSCP_MASK).into());
    }

    fn query_info(&self) -> SocketInfo {
        let info = query_tcp_info(self.as_fd());
        let has_unanswered_retransmission =
            info.tcpi_retransmits > 0 && info.tcpi_last_data_sent < info.tcpi_last_ack_recv;
        SocketInfo {
            is_connected: matches!(info.tcpi_state, TCP_ESTABLISHED | TCP_CLOSE_WAIT),
            is_peer_silent: has_unanswered_retransmission || info.tcpi_probes >= 2,
            time_since_ack: Duration::from_millis(info.tcpi_last_ack_recv.into()),
            bytes_acked: info.tcpi_bytes_acked,
            bytes_received: info.tcpi_bytes_received,
            unsent_len: info.tcpi_notsent_bytes,
            unacked_segment_count: info.tcpi_unacked,
            snd_wnd: info.tcpi_snd_wnd,
            mss: info.tcpi_snd_mss,
            retransmissions: info.tcpi_total_retrans.into(),
            srtt: Duration::from_micros(info.tcpi_rtt.into()),
        }
    }
}
