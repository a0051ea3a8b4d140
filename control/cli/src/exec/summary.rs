//! The summary of `rnic exec --stat`.

use std::io::{self, Write};

use rnic_api::raw::{ActivityReport, ObjectKind};

/// Joins the items whose count is not 0.
fn format_counts<T: std::fmt::Display>(counts: impl IntoIterator<Item = (T, u64)>) -> String {
    let counts = counts.into_iter().filter(|&(_, count)| count > 0);
    let items: Vec<_> = (counts.map(|(label, count)| format!("{count} {label}"))).collect();
    match items.is_empty() {
        true => "none".into(),
        false => items.join(", "),
    }
}

pub fn write_summary(
    out: &mut impl Write,
    report: &ActivityReport,
    process_count: usize,
) -> io::Result<()> {
    let traffic = [report.counters.sent, report.counters.received].map(|traffic| {
        let messages = format_counts(traffic.by_kind());
        format!(
            "{} payload bytes; messages: {messages}",
            traffic.payload_bytes
        )
    });
    let [sent, received] = traffic;
    let failed_connections = match report.failed_connection_count {
        0 => "none".into(),
        count => {
            let cause = report.first_failure_cause.replace(char::is_control, " ");
            format!("{count}; the first was {cause}")
        }
    };
    let failed_completions = format_counts(report.iter_failed_completions());
    let objects = format_counts(ObjectKind::LABELS.into_iter().zip(report.object_counts));
    // One write, so that the lines stay together among those of other programs.
    let text = format!(
        "rnic: summary
  processes           {process_count}
  sent                {sent}
  received            {received}
  failed connections  {failed_connections}
  failed completions  {failed_completions}
  never destroyed     {objects}
"
    );
    out.write_all(text.as_bytes())
}
