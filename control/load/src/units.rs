//! Formatting of durations and sizes.

/// Formats a time in nanoseconds with three significant digits and a unit.
pub fn format_nanoseconds(time: f64) -> String {
    let (value, unit) = match time {
        ..999.5 => return format!("{time:.0} ns"),
        ..999.5e3 => (time / 1e3, "µs"),
        ..999.5e6 => (time / 1e6, "ms"),
        _ => (time / 1e9, "s"),
    };
    let decimals = usize::from(value < 9.995) + usize::from(value < 99.95);
    format!("{value:.decimals$} {unit}")
}

/// Formats `size` exactly, in the largest binary unit that divides it.
pub fn format_bytes(size: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let divides = |&(shift, _): &(u32, _)| size > 0 && size.trailing_zeros() >= shift;
    let (shift, unit) = units.into_iter().find(divides).unwrap_or((0, "B"));
    format!("{} {unit}", size >> shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_sizes_use_the_largest_unit() {
        let times = [999.0, 1_234.0, 99_960.0, 999_600.0, 2.5e9].map(format_nanoseconds);
        assert_eq!(times, ["999 ns", "1.23 µs", "100 µs", "1.00 ms", "2.50 s"]);
        assert_eq!(
            [0, 1025, 65536].map(format_bytes),
            ["0 B", "1025 B", "64 KiB"]
        );
    }
}
