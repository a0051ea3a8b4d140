//! Random RNIC configurations and network conditions.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rnic_config::Config;

use crate::Conditions;

pub(super) fn choose_random<T: Copy>(random: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(random).expect("`choices` is not empty")
}

/// Generates the configurations of the two hosts.
pub(super) fn generate_configs(random: &mut SmallRng) -> [Config; 2] {
    let vlan = random.random_bool(0.1).then_some(7);
    let first_msn = random
        .random_bool(0.3)
        .then(|| u32::MAX - random.random_range(0..20));
    [1, 2].map(|host| {
        let mut config = crate::create_config(host, choose_random(random, &[1, 1, 1, 2, 2, 8]));
        for port in config.port.iter_mut() {
            (port.mtu, port.vlan) = (choose_random(random, &[1280, 1500, 1500, 9000]), vlan);
        }
        config.mpa.crc = random.random_bool(0.8);
        config.mpa.markers = random.random_bool(0.3);
        config.mpa.early_placement = random.random_bool(0.5);
        config.mpa.revision = choose_random(random, &[1, 2, 2, 2]);
        config.rdma.first_msn = first_msn;
        config.tcp.send_buffer = choose_random(random, &[128 << 10, 0]);
        config.tcp.receive_buffer = choose_random(random, &[128 << 10, 0]);
        config.tcp.first_sequence = random
            .random_bool(0.3)
            .then(|| u32::MAX - random.random_range(0..50_000));
        config
    })
}

pub(super) fn generate_conditions(random: &mut SmallRng) -> Conditions {
    let mut choose_probability = || choose_random(random, &[0.0, 0.0, 0.0, 0.01, 0.05]);
    Conditions {
        drop: choose_probability(),
        duplicate: choose_probability(),
        corrupt: choose_probability(),
        reorder: choose_probability(),
        delay: Duration::from_micros(choose_random(random, &[2, 2, 2, 50, 1000, 20_000])),
        bits_per_second: choose_random(random, &[25, 25, 1]) * 1_000_000_000,
        queue: choose_random(random, &[None, None, Some(40_000)]),
        ecn_threshold: choose_random(random, &[None, None, Some(15_000)]),
        ..Conditions::default()
    }
}
