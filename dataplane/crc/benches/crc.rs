//! The CRC32C implementations, alone and with a copy: `cargo bench -p rnic-crc`.

use std::hint::black_box;
use std::time::Instant;

use rnic_crc::{compute_crc32c, try_copy_with_crc32c};

type Routine = fn(&[u8], &mut [u8]) -> u32;

const ROUTINES: [(&str, Routine); 4] = [
    ("ISA-L", |source, _| rnic_isal::crc32c(source)),
    ("selected", |source, _| compute_crc32c(source)),
    ("copy, ISA-L", copy_then_compute),
    ("one pass", |source, output| {
        // SAFETY: `source` has the length of `output`.
        unsafe { try_copy_with_crc32c(source.as_ptr(), output, 0..source.len()) }
            .unwrap_or_else(|| copy_then_compute(source, output))
    }),
];

fn copy_then_compute(source: &[u8], output: &mut [u8]) -> u32 {
    output.copy_from_slice(source);
    rnic_isal::crc32c(output)
}

/// Returns the nanoseconds for each `len` bytes of `source`, over 4 MiB in total.
fn measure_routine(routine: Routine, source: &[u8], output: &mut [u8], len: usize) -> f64 {
    let (count, start) = ((4 << 20) / len, Instant::now());
    for chunk in source.chunks_exact(len).cycle().take(count) {
        black_box(black_box(routine)(chunk, &mut output[..len]));
    }
    start.elapsed().as_nanos() as f64 / count as f64
}

fn main() {
    let source: Vec<u8> = (0..4 << 20).map(|index| (index % 251) as u8).collect();
    let mut output = vec![0; 1 << 16];
    print!("{:>12}{:>8}", "working set", "bytes");
    for (name, _) in ROUTINES {
        print!("{name:>13}");
    }
    println!("  (ns, the best of 20 interleaved rounds)");
    for working_set in [64 << 10, source.len()] {
        for len in [80, 512, 1424, 8928, 64_000] {
            let mut best_times = [f64::MAX; ROUTINES.len()];
            for _ in 0..20 {
                for ((_, routine), best) in ROUTINES.into_iter().zip(&mut best_times) {
                    let time = measure_routine(routine, &source[..working_set], &mut output, len);
                    *best = best.min(time);
                }
            }
            let columns = best_times.map(|time| format!("{time:>13.1}")).concat();
            println!("{working_set:>12}{len:>8}{columns}");
        }
    }
}
