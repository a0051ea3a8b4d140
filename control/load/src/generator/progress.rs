//! Progress bars.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Creates a progress bar that is drawn only if stderr is a terminal, and cleared when dropped.
pub fn create_progress_bar(name: &str, steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} [{bar:24}] {msg}");
    ProgressBar::new(steps)
        .with_style(style.expect("the template is valid").progress_chars("=> "))
        .with_prefix(name.to_owned())
        .with_finish(ProgressFinish::AndClear)
}
