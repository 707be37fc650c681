//! Checks that gathers and writes share.

use crate::Result;
use crate::backend::View;
use crate::error::invalid;
use crate::tensor::{DType, Layout, Shape};

/// Checks that `ids` can be ids, and returns the shape of the rows that they name.
#[inline]
pub(super) fn result_shape(table: &Layout, ids: &View<'_>) -> Result<Shape> {
    ids.check_ids()?;
    let mut shape = Shape::new();
    // For so few axes, this is quicker than the calls of `memmove` that `extend_from_slice` makes.
    ids.shape.iter().chain(table.row_shape()).for_each(|&axis| shape.push(axis));
    Ok(shape)
}

/// Checks that `rows` has one of the table's rows, as `dtype`, for each of `ids`, and returns their stride.
///
/// A flat array of the right length will do, so that a plain slice needs no reshaping.
#[inline]
pub(super) fn stride_of(
    table: &Layout,
    dtype: DType,
    ids: &View<'_>,
    rows: &View<'_>,
    what: &'static str,
) -> Result<usize> {
    ids.check_ids()?;
    stride_of_rows(table, dtype, &ids.shape, rows, what)
}

/// Like [`stride_of`], for rows whose leading axes have the shape `places`.
#[inline]
pub(super) fn stride_of_rows(
    table: &Layout,
    dtype: DType,
    places: &[usize],
    rows: &View<'_>,
    what: &'static str,
) -> Result<usize> {
    let mut shape = Shape::from_slice(places);
    shape.extend_from_slice(table.row_shape());
    rows.dtype.expect(dtype, what)?;
    let elements = shape.iter().try_fold(1, |count: usize, &axis| count.checked_mul(axis));
    let is_flat = rows.shape.len() == 1 && rows.stride.is_none() && elements == Some(rows.len());
    if rows.shape != shape && !is_flat {
        return Err(invalid!("{what} must have shape {:?}, not {:?}", &shape[..], &rows.shape[..]));
    }
    match rows.stride {
        None => Ok(table.row_elements() * dtype.size()),
        Some(stride) if places.len() == 1 => Ok(stride),
        Some(_) => Err(invalid!("{what} must be contiguous unless the ids or the bags are 1-D")),
    }
}
