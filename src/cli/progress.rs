//! A progress bar, when standard error is a terminal.

use std::ops::ControlFlow;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::OpenOptions;

/// The bar goes from the screen when the last copy of the options is dropped.
pub(super) fn with_bar(options: OpenOptions) -> OpenOptions {
    let style = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template(style).expect("a valid template"))
        .with_finish(ProgressFinish::AndClear);
    options.progress(move |progress| {
        if bar.length() != Some(progress.total) || bar.position() > progress.done {
            bar.set_length(progress.total);
            bar.reset();
        }
        bar.set_position(progress.done);
        ControlFlow::Continue(())
    })
}
