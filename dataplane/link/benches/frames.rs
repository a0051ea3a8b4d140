//! Measures the network layer's cost for each TCP frame, on a null port.

use std::hint::black_box;
use std::time::{Duration, Instant};

use rnic_link::{
    Device, DeviceRx, DeviceTx, Port, RxChecksum, TxFrame, checksum, create_links, testing,
};

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const BURST_SIZE: usize = 32;

/// Receives the same frame repeatedly and discards transmitted frames.
struct NullQueue(Vec<u8>);

impl DeviceRx for NullQueue {
    fn receive(&mut self, on_packet: &mut dyn FnMut(&mut [u8], RxChecksum)) -> usize {
        (0..BURST_SIZE).for_each(|_| on_packet(&mut self.0, RxChecksum::Unchecked));
        BURST_SIZE
    }
}

impl DeviceTx for NullQueue {
    fn count_free_slots(&mut self) -> usize {
        BURST_SIZE
    }

    fn reserve_buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        self.0.get_mut(..len)
    }

    fn commit(&mut self, _: TxFrame) {}

    fn flush(&mut self) -> bool {
        false
    }
}

/// Builds a TCP packet of `len` bytes from 192.0.2.2 to 192.0.2.1.
fn build_packet(len: u16) -> Vec<u8> {
    let mut ip = vec![0; len.into()];
    ip[..20].copy_from_slice(&[
        0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, 6, 0, 0, 192, 0, 2, 2, 192, 0, 2, 1,
    ]);
    ip[2..4].copy_from_slice(&len.to_be_bytes());
    ip[32] = 0x50;
    let header = !checksum::sum(&ip[..20]);
    let tcp = !checksum::sum(&[&ip[12..], &[0, 6], &(len - 20).to_be_bytes()].concat());
    ip[10..12].copy_from_slice(&header.to_be_bytes());
    ip[36..38].copy_from_slice(&tcp.to_be_bytes());
    ip
}

/// Returns the time for each frame in nanoseconds: the minimum of 200 rounds.
fn measure_ns_per_frame(mut burst: impl FnMut()) -> f64 {
    const BURST_COUNT: usize = 200;
    let round = |_| {
        let start = Instant::now();
        (0..BURST_COUNT).for_each(|_| burst());
        start.elapsed().as_secs_f64() * 1e9 / (BURST_COUNT * BURST_SIZE) as f64
    };
    (0..200).map(round).fold(f64::MAX, f64::min)
}

fn main() {
    println!("IP bytes  checksum  receive  copy  copy and send (ns a frame)");
    for len in [40, 128, 1500, 9000] {
        let ip = build_packet(len);
        let frame = [&MAC[..], &[2, 0, 0, 0, 0, 2, 8, 0], &ip].concat();
        let port = Port {
            mac: MAC,
            capabilities: Default::default(),
            queues: vec![Device::new(
                NullQueue(frame.clone()),
                NullQueue(vec![0; 9100]),
            )],
            kernel: None,
        };
        let mut link =
            create_links(&testing::create_params("192.0.2.1/24", 1), Some(port), 0).remove(0);
        let sum = measure_ns_per_frame(|| {
            (0..BURST_SIZE).for_each(|_| _ = black_box(checksum::sum(black_box(&frame[34..]))))
        });
        let receive = measure_ns_per_frame(|| {
            _ = link.receive(Duration::ZERO, |_, packet| _ = black_box(&packet))
        });
        assert!(link.counters().drops().all(|(_, count)| count == 0));

        let mut copy = frame.clone();
        let copy = measure_ns_per_frame(|| {
            (0..BURST_SIZE).for_each(|_| black_box(&mut copy[14..]).copy_from_slice(&ip))
        });
        let tx = link.tx();
        let mut route = tx.create_reply_route([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
        let send = measure_ns_per_frame(|| {
            black_box(tx.check_route(Duration::ZERO, &mut route));
            for _ in 0..BURST_SIZE {
                let write = |buffer: &mut [u8]| buffer[..40].copy_from_slice(&ip[..40]);
                assert!(tx.send_tcp(&route, 40, &ip[40..], 0, write));
            }
        });
        println!("{len:8}  {sum:8.1}  {receive:7.1}  {copy:4.0}  {send:13.1}");
    }
}
