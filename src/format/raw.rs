//! Binary files with no header, in row-major order and the host's byte order.

use std::path::Path;

use super::{Container, Input, ReadOptions, Source, expect_no_key};
use crate::error::invalid;
use crate::{DType, Error, Layout, Result};

pub(super) struct Raw(pub Input);

impl Container for Raw {
    fn format(&self) -> &'static str {
        "raw"
    }

    fn table(&self, options: &ReadOptions) -> Result<Source> {
        let Self(input) = self;
        expect_no_key(input, options)?;
        let (Some(dtype), Some(shape)) = (options.dtype, &options.shape) else {
            return Err(input.damaged("raw binary needs both a dtype and a shape"));
        };
        let offset = options.offset.unwrap_or(0);
        let Some(available) = input.len().checked_sub(offset) else {
            let len = input.len();
            return Err(input.damaged(format!("offset {offset} is past its end, at byte {len}")));
        };
        // Bytes left over mean a wrong shape or type, unless the caller is picking out a part.
        let layout = fit(input.path(), shape, dtype, available, options.offset.is_none())?;
        Source::plain(input, offset, layout)
    }
}

/// The layout of `shape` in `available` bytes. An axis of -1 takes up all of them.
pub(super) fn fit(
    path: &Path,
    shape: &[i64],
    dtype: DType,
    available: u64,
    exactly: bool,
) -> Result<Layout> {
    let free = shape.iter().position(|&axis| axis == -1);
    let axes = shape.iter().enumerate().map(|(index, &axis)| match Some(index) == free {
        true => Ok(1),
        false => usize::try_from(axis),
    });
    let Ok(mut axes) = axes.collect::<Result<Vec<_>, _>>() else {
        return Err(invalid!("shape {shape:?} may have one -1, and no other negative length"));
    };
    let layout = Layout::new(&axes, dtype)?;
    let needed = layout.nbytes() as u64;
    let reason = match free {
        Some(_) if needed == 0 => return Err(invalid!("the -1 in {shape:?} could be any length")),
        Some(free) if available.is_multiple_of(needed) => {
            axes[free] = (available / needed) as usize;
            return Layout::new(&axes, dtype);
        }
        Some(_) => format!("a multiple of {needed}"),
        None if needed == available || needed < available && !exactly => return Ok(layout),
        None => needed.to_string(),
    };
    let reason =
        format!("{dtype} of shape {shape:?} takes {reason} bytes, but there are {available}");
    Err(Error::format(path, reason))
}
