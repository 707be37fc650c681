//! A progress bar, when standard error is a terminal.

use std::ops::ControlFlow;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{OpenOptions, Progress};

const BAR: &str = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
const COUNTER: &str = "{spinner} {bytes} read, {bytes_per_sec}";

/// Adds a progress bar, which is cleared when the last copy of the options is dropped.
pub(super) fn with_bar(options: OpenOptions) -> OpenOptions {
    let style = |template| ProgressStyle::with_template(template).expect("a valid template");
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    options.progress(move |progress| {
        if bar.length() != Some(progress.total) || bar.position() > progress.done {
            // Each of these steps may draw, and the bar must not show the last pass's numbers.
            bar.set_style(style(COUNTER));
            bar.set_length(progress.total);
            bar.reset();
            bar.set_style(style(if progress.total == 0 { COUNTER } else { BAR }));
        }
        bar.set_position(progress.done);
        ControlFlow::Continue(())
    })
}

/// For work that comes before the last pass, and so must not fill the bar.
pub(super) fn without_total(options: &OpenOptions) -> OpenOptions {
    let Some(report) = options.read.progress.clone() else { return options.clone() };
    options.clone().progress(move |progress| report(Progress { total: 0, ..progress }))
}
