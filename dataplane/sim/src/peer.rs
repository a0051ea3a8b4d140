//! A plain TCP host on unmodified smoltcp, whose byte streams a test reads and writes.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::socket::tcp;
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpAddress, IpCidr};

const BUFFER_SIZE: usize = 64 << 10;

#[derive(Default)]
struct SimDevice {
    rx_frames: VecDeque<Vec<u8>>,
    tx_frames: Vec<Vec<u8>>,
}

struct RxFrame(Vec<u8>);

impl phy::RxToken for RxFrame {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &mut SimDevice {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        write(self.tx_frames.push_mut(vec![0; len]))
    }
}

impl phy::Device for SimDevice {
    type RxToken<'a> = RxFrame;
    type TxToken<'a> = &'a mut Self;

    fn receive(&mut self, _: Instant) -> Option<(RxFrame, &mut Self)> {
        Some((RxFrame(self.rx_frames.pop_front()?), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Self> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = 1514;
        capabilities
    }
}

struct Stack {
    device: SimDevice,
    interface: Interface,
    sockets: SocketSet<'static>,
    unsent: Vec<(SocketHandle, VecDeque<u8>)>,
    next_port: u16,
    needs_poll: bool,
}

/// A plain TCP host.
#[derive(Clone)]
pub struct Peer(Rc<RefCell<Stack>>);

/// A TCP connection of a [`Peer`].
pub struct Socket(Peer, SocketHandle);

impl Peer {
    pub(crate) fn new(mac: [u8; 6], host: u8) -> Self {
        let mut device = SimDevice::default();
        let mut interface = Interface::new(
            Config::new(EthernetAddress(mac).into()),
            &mut device,
            Instant::ZERO,
        );
        interface
            .update_ip_addrs(|all| all.extend([IpCidr::new(IpAddress::v4(192, 0, 2, host), 24)]));
        let (sockets, unsent) = (SocketSet::new(Vec::new()), Vec::new());
        Self(Rc::new(RefCell::new(Stack {
            device,
            interface,
            sockets,
            unsent,
            next_port: 1024,
            needs_poll: false,
        })))
    }

    pub(crate) fn poll(
        &self,
        now: Duration,
        frames: impl Iterator<Item = Vec<u8>>,
        send: impl FnMut(Vec<u8>),
    ) -> Option<Duration> {
        let Stack {
            device,
            interface,
            sockets,
            unsent,
            needs_poll,
            ..
        } = &mut *self.0.borrow_mut();
        let now = Instant::from_micros(now.as_micros() as i64);
        device.rx_frames.extend(frames);
        interface.poll(now, device, sockets);
        unsent.retain_mut(|(socket, bytes)| {
            let taken = sockets
                .get_mut::<tcp::Socket>(*socket)
                .send_slice(bytes.make_contiguous());
            bytes.drain(..taken.unwrap_or(0));
            !bytes.is_empty()
        });
        interface.poll(now, device, sockets);
        device.tx_frames.drain(..).for_each(send);
        *needs_poll = false;
        interface
            .poll_at(now, sockets)
            .map(|at| Duration::from_micros(at.total_micros() as u64))
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.0.borrow().needs_poll
    }

    fn open(&self, start: impl FnOnce(&mut tcp::Socket, &mut Stack)) -> Socket {
        let buffer = || tcp::SocketBuffer::new(vec![0; BUFFER_SIZE]);
        let (mut socket, mut stack) = (tcp::Socket::new(buffer(), buffer()), self.0.borrow_mut());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        start(&mut socket, &mut stack);
        stack.needs_poll = true;
        Socket(self.clone(), stack.sockets.add(socket))
    }

    /// Starts connecting to `destination`.
    pub fn connect(&self, destination: SocketAddr) -> Socket {
        self.open(|socket, stack| {
            stack.next_port += 1;
            let destination = (IpAddress::from(destination.ip()), destination.port());
            socket
                .connect(stack.interface.context(), destination, stack.next_port)
                .expect("the destination has an address and a port");
        })
    }

    /// Listens on `port` for one connection.
    pub fn listen(&self, port: u16) -> Socket {
        self.open(|socket, _| socket.listen(port).expect("the port is not 0"))
    }
}

impl Socket {
    /// The underlying smoltcp socket.
    pub fn tcp(&self) -> RefMut<'_, tcp::Socket<'static>> {
        RefMut::map(self.0.0.borrow_mut(), |stack| stack.sockets.get_mut(self.1))
    }

    /// Queues `bytes`, which are sent as the TCP send buffer accepts them.
    pub fn write(&self, bytes: &[u8]) {
        let stack = &mut *self.0.0.borrow_mut();
        stack.needs_poll = true;
        match stack
            .unsent
            .iter_mut()
            .find(|(socket, _)| *socket == self.1)
        {
            Some((_, unsent)) => unsent.extend(bytes),
            None => stack.unsent.push((self.1, bytes.to_vec().into())),
        }
    }

    /// Returns the received bytes. Until they are read, they occupy the receive window.
    pub fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.tcp().recv_queue()];
        if !bytes.is_empty() {
            self.tcp()
                .recv_slice(&mut bytes)
                .expect("the receive queue is not empty");
            self.0.0.borrow_mut().needs_poll = true;
        }
        bytes
    }
}
