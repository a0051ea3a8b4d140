//! Fault injection on the port and on loopback.

use std::time::Duration;

use rnic_link::FaultParams;

use crate::host::*;

const FRAME_COUNT: u16 = 2000;

/// Sends `FRAME_COUNT` numbered frames 10 µs apart. Returns the number and time of each delivery.
fn run_with_faults(faults: &FaultParams, local: bool) -> Vec<(u16, Duration)> {
    let mut params = create_params(1);
    params.faults = Some(*faults);
    let mut host = Host::new(&params);
    let (local_endpoint, remote) = get_flows()[0];
    let mut route = host.find_route(0, local_endpoint.ip());
    let mut arrived = Vec::new();
    for number in 0..FRAME_COUNT + 200 {
        let data = [number.to_be_bytes(); 50].concat();
        match local {
            _ if number >= FRAME_COUNT => {}
            true => host.send_segment(0, &mut route, local_endpoint, local_endpoint, &data),
            false => {
                let checksum_status = rnic_link::RxChecksum::MayBePartial;
                host.wires[0].inject_with_status(
                    &build_partial_checksum_frame(remote, local_endpoint, &data),
                    checksum_status,
                );
            }
        }
        for (_, delivered) in host.poll() {
            let Delivered::Tcp(_, _, data) = delivered else {
                panic!("{delivered:?}")
            };
            assert_eq!(data, data[..2].repeat(50));
            arrived.push((u16::from_be_bytes([data[0], data[1]]), host.now));
        }
        host.now += Duration::from_micros(10);
    }
    arrived
}

fn run_on_port_and_loopback(change: impl Fn(&mut FaultParams)) -> [Vec<(u16, Duration)>; 2] {
    let mut faults = FaultParams::default();
    change(&mut faults);
    [false, true].map(|local| run_with_faults(&faults, local))
}

#[test]
fn dropped_and_corrupted_frames_are_not_delivered() {
    for arrived in [
        run_on_port_and_loopback(|f| f.drop = 0.1),
        run_on_port_and_loopback(|f| f.corrupt = 0.1),
    ]
    .concat()
    {
        assert!((1740..1860).contains(&arrived.len()), "{}", arrived.len());
    }
}

#[test]
fn duplicated_frames_are_delivered_twice() {
    for arrived in run_on_port_and_loopback(|f| f.duplicate = 0.1) {
        assert!((2140..2260).contains(&arrived.len()), "{}", arrived.len());
    }
}

#[test]
fn reordering_drops_no_frame() {
    for mut arrived in run_on_port_and_loopback(|f| f.reorder = 0.1) {
        assert!(!arrived.is_sorted());
        arrived.sort();
        assert!(arrived.iter().map(|&(number, _)| number).eq(0..FRAME_COUNT));
    }
}

#[test]
fn delay_applies_to_every_frame() {
    let expected = |number| (number, Duration::from_micros(1000 + 10 * u64::from(number)));
    for arrived in run_on_port_and_loopback(|f| f.delay = Duration::from_millis(1)) {
        assert!(arrived.into_iter().eq((0..FRAME_COUNT).map(expected)));
    }
}

#[test]
fn seed_determines_the_affected_frames() {
    let run_with_seed = |seed| run_on_port_and_loopback(|f| (f.seed, f.drop) = (seed, 0.5));
    assert!(run_with_seed(1) == run_with_seed(1));
    assert!(run_with_seed(1) != run_with_seed(2));
}
