//! A panic in a shard, in the control plane or in a poll callback stops the RNIC.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rnic_api::Config;
use rnic_api::raw::{
    Channel, CqConfig, DeviceEvent, Event, Node, QpChange, QpConfig, QpState, Rnic, SrqConfig, Wake,
};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Panics in the code that delivers the channel's first event.
#[derive(Default)]
struct PanickingWaker(AtomicBool);

impl Wake for PanickingWaker {
    fn wake(&self) {
        assert!(self.0.swap(true, Relaxed), "injected panic");
    }
}

fn create_device_channel(rnic: &Rnic) -> Channel {
    let channel = rnic.create_channel().unwrap();
    channel.subscribe_to_device().unwrap();
    channel
}

fn assert_stopped(rnic: &Rnic, device_channel: &Channel) {
    let event = device_channel.next(Some(TIMEOUT)).unwrap();
    assert!(
        matches!(event, Some(Event::Device(DeviceEvent::Stopped))),
        "{event:?}"
    );
    assert!(device_channel.try_next().is_err());
    assert!(rnic.create_pd().is_err());
}

#[test]
fn panic_in_shard_or_control_plane_stops_embedded_rnic() {
    check_panic_in_delivery(|| Rnic::embed(&Config::default()).unwrap());
}

#[test]
fn panic_in_event_thread_ends_the_session() {
    let dataplane = crate::support::Dataplane::new("");
    check_panic_in_delivery(|| Rnic::attach(&dataplane.socket).unwrap());
}

/// In an embedded RNIC, a shard delivers completion events and the control plane QP events.
fn check_panic_in_delivery(open_rnic: impl Fn() -> Rnic) {
    for is_in_shard in [true, false] {
        let rnic = open_rnic();
        let device_channel = create_device_channel(&rnic);
        let waker = Arc::new(PanickingWaker::default());
        let channel = rnic.create_channel_with_waker(waker.clone()).unwrap();
        let pd = rnic.create_pd().unwrap();
        let srq = pd
            .create_srq(&SrqConfig {
                depth: 4,
                sges: 1,
                events: None,
            })
            .unwrap();
        let notify = Some(&channel);
        let cq = rnic
            .create_cq(&CqConfig {
                notify,
                ..Default::default()
            })
            .unwrap();
        let config = QpConfig {
            srq: (!is_in_shard).then_some(&srq),
            events: (!is_in_shard).then_some(&channel),
            ..QpConfig::new(&cq, &cq)
        };
        let qp = pd.create_qp(&config).unwrap();
        if is_in_shard {
            // SAFETY: the receive has no buffers.
            unsafe { qp.post_receive(1, &[]) }.unwrap();
            cq.arm(false);
        }
        // Whether this call sees the failure depends on which thread runs the shard.
        let _ = qp.modify(&QpChange {
            state: Some(QpState::Error),
            ..Default::default()
        });
        assert_stopped(&rnic, &device_channel);
        assert!(waker.0.load(Relaxed));
    }
}

#[test]
fn panic_in_any_thread_stops_all_shards() {
    for is_in_callback in [true, false] {
        let mut config = Config::parse("[dataplane]\nidle = 'sleep'").unwrap();
        let cores = core_affinity::get_core_ids().unwrap();
        config.dataplane.cores = cores.iter().take(2).map(|core| core.id).collect();
        let node = Node::open(&config).unwrap();
        let rnic = Rnic::on(&node).unwrap();
        let device_channel = create_device_channel(&rnic);
        let callback = move || {
            assert!(!is_in_callback, "injected panic");
            false
        };
        let _running = node.run(vec![Box::new(callback)]).unwrap();
        if !is_in_callback {
            node.spawn_thread("auxiliary", || panic!("injected panic"))
                .unwrap();
        }
        assert_stopped(&rnic, &device_channel);
    }
}
