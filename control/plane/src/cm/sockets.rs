//! The kernel's TCP ports and sockets, for the applications that may use the host's network.
//!
//! The functions here take and return the applications' addresses, without the port offset.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use rnic_protocol::{BY_HAND_PORT, Error, ErrorKind, Result};
use rnic_shard::ListenerId;
use rnic_shard::socket::{BoundSocket, Socket, SocketProvider};

use super::context::CmContext;

/// `EAFNOSUPPORT`, from a kernel without IPv6.
const UNSUPPORTED_FAMILY_ERRNO: i32 = 97;

fn get_provider<'a>(cx: &'a CmContext) -> io::Result<&'a dyn SocketProvider> {
    (cx.host.socket_provider()).ok_or_else(|| io::ErrorKind::Unsupported.into())
}

/// The sockets that are bound for one address of an application.
pub(super) struct KernelPort {
    address: SocketAddr,
    sockets: Vec<Box<dyn BoundSocket>>,
}

impl KernelPort {
    pub fn bind(cx: &CmContext, address: SocketAddr, v6_only: bool) -> Result<Self> {
        let bind_ip = |ip| {
            let address = SocketAddr::new(ip, address.port());
            match cx.host.socket_params().to_kernel_address(address) {
                // With the port offset, it has wrapped to the kernel's "any port".
                address if address.port() == 0 => Err(io::ErrorKind::PermissionDenied.into()),
                address => get_provider(cx)?.bind(address, v6_only),
            }
        };
        let bind_with_fallback = |ip: IpAddr| match bind_ip(ip) {
            Err(error)
                if error.raw_os_error() == Some(UNSUPPORTED_FAMILY_ERRNO)
                    && ip.is_unspecified()
                    && !v6_only =>
            {
                bind_ip(Ipv4Addr::UNSPECIFIED.into())
            }
            result => result,
        };
        let sockets = (cx.host.list_bind_addresses(address.ip()).into_iter())
            .filter(|ip| !v6_only || ip.is_ipv6() == address.is_ipv6())
            .map(bind_with_fallback)
            .collect::<io::Result<_>>()
            .map_err(|error| cx.host.describe_bind_error("TCP", address, &error))?;
        Ok(Self { address, sockets })
    }

    pub fn listen(&mut self, cx: &CmContext, id: ListenerId) -> Result<()> {
        (self.sockets.iter_mut())
            .try_for_each(|socket| socket.listen(id))
            .map_err(|error| cx.host.describe_bind_error("TCP", self.address, &error))
    }
}

/// The listeners on [`BY_HAND_PORT`], by address, each with the number of QPs that wait on it.
#[derive(Default)]
pub(super) struct OutOfBandListeners(BTreeMap<IpAddr, (usize, Option<KernelPort>)>);

impl OutOfBandListeners {
    /// Starts to listen at `ip`, unless it does. [`Self::add_waiter`] must follow a success.
    pub fn open(&mut self, cx: &CmContext, ip: IpAddr, id: ListenerId) -> Result<()> {
        if !matches!(self.0.get(&ip), Some((_, Some(_)))) {
            let mut port = KernelPort::bind(cx, SocketAddr::new(ip, BY_HAND_PORT), false)?;
            port.listen(cx, id)?;
            self.0.entry(ip).or_default().1 = Some(port);
        }
        Ok(())
    }

    pub fn add_waiter(&mut self, ip: IpAddr) {
        self.0.entry(ip).or_default().0 += 1;
    }

    pub fn remove_waiter(&mut self, ip: IpAddr) {
        match self.0.get_mut(&ip) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => drop(self.0.remove(&ip)),
        }
    }
}

/// An active open in progress.
pub(super) struct OutgoingSocket {
    pub socket: Arc<dyn Socket>,
    /// Its local address, with the port that the kernel has selected.
    pub local: SocketAddr,
}

impl OutgoingSocket {
    pub fn connect(cx: &CmContext, local: SocketAddr, remote: SocketAddr) -> io::Result<Self> {
        let params = cx.host.socket_params();
        let source = match local.port() {
            0 => local,
            _ => params.to_kernel_address(local),
        };
        let (socket, local) =
            get_provider(cx)?.connect(source, params.to_kernel_address(remote))?;
        let local = params.to_program_address(local);
        Ok(Self { socket, local })
    }

    /// Whether the open has already failed. On one machine, it does so at once if nothing listens.
    pub fn has_failed(&self) -> bool {
        self.socket.take_error().is_some()
    }
}

pub(super) fn describe_connect_error(remote: SocketAddr, error: &io::Error) -> Error {
    let kind = ErrorKind::System(error.raw_os_error().unwrap_or_default());
    Error::new(kind, format_args!("cannot connect to {remote}: {error}"))
}
