//! Reports as an SVG plot of round-trip latency by percentile.

use anyhow::Result;
use hdrhistogram::Histogram;
use plotters::prelude::*;

use super::Report;
use crate::units::format_nanoseconds;

/// The x axis is the number of nines: 2 is the 99th percentile, and 5 is the 99.999th.
const MAX_NINES: u32 = 5;
const POINTS_PER_NINE: u32 = 40;

/// Draws one curve for each report and probe.
pub fn render_plot(reports: &[Report]) -> Result<String> {
    let mut curves: Vec<(String, &Histogram<u64>)> = Vec::new();
    for report in reports {
        curves.push((report.format_title(), &report.latency));
        let name = format!("probe during {}", report.format_title());
        curves.extend(report.probe.iter().map(|probe| (name.clone(), probe)));
    }
    curves.retain(|(_, latency)| !latency.is_empty());
    let min_latency = curves.iter().map(|(_, latency)| latency.min()).min();
    let max_latency = curves.iter().map(|(_, latency)| latency.max()).max();
    let latency_range =
        min_latency.unwrap_or(0).max(1) as f64 / 2.0..max_latency.unwrap_or(0).max(1) as f64 * 2.0;

    let mut svg = String::new();
    {
        let drawing_area = SVGBackend::with_string(&mut svg, (960, 560)).into_drawing_area();
        drawing_area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&drawing_area)
            .caption("Round trip by percentile", ("sans-serif", 22))
            .margin(24)
            .x_label_area_size(32)
            .y_label_area_size(64)
            .build_cartesian_2d(0.0..f64::from(MAX_NINES), latency_range.log_scale())?;
        chart
            .configure_mesh()
            .x_labels(MAX_NINES as usize + 1)
            .x_max_light_lines(0)
            .x_label_formatter(&|&nines| {
                let decimals = (nines as usize).saturating_sub(2);
                format!("{:.decimals$}%", 100.0 * nines_to_quantile(nines))
            })
            .y_label_formatter(&|&time| format_nanoseconds(time))
            .label_style(("sans-serif", 14))
            .draw()?;
        for (index, (name, latency)) in curves.into_iter().enumerate() {
            let style = Palette99::pick(index).stroke_width(2);
            let points = (0..=MAX_NINES * POINTS_PER_NINE).map(|point| {
                let nines = f64::from(point) / f64::from(POINTS_PER_NINE);
                (
                    nines,
                    latency.value_at_quantile(nines_to_quantile(nines)).max(1) as f64,
                )
            });
            chart
                .draw_series(LineSeries::new(points, style))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 14))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        drawing_area.present()?;
    }
    Ok(svg)
}

fn nines_to_quantile(nines: f64) -> f64 {
    1.0 - 0.1f64.powf(nines)
}
