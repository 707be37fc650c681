//! The kernels' parameters, field for field as `kernels/` declares them.

use crate::backend::interface::DeviceGather;
use crate::tensor::{Bounds, Layout};

use super::plan::Launch;

/// `Ids` in ids.cuh.
#[repr(C)]
struct IdParams {
    data: u64,
    count: u64,
    table_rows: u64,
    fault: u64,
    id_bytes: u32,
    is_signed: u32,
    bounds: u32,
    padding: u32,
}

/// `Gather` in gather.cu.
#[repr(C)]
pub(super) struct GatherParams {
    ids: IdParams,
    table: u64,
    table_end: u64,
    row_stride: u64,
    row_bytes: u64,
    out: u64,
    out_stride: u64,
    lanes_log2: u32,
    windows: u32,
    window_align: u32,
    padding: u32,
}

impl GatherParams {
    /// `table` and `fault` are addresses on the device.
    pub(super) fn new(
        table: u64,
        layout: &Layout,
        gather: &DeviceGather,
        fault: u64,
        launch: &Launch,
    ) -> Self {
        Self {
            ids: IdParams {
                data: gather.ids.pointer(),
                count: gather.out.rows as u64,
                table_rows: layout.rows() as u64,
                fault,
                id_bytes: gather.id_dtype.size() as u32,
                is_signed: gather.id_dtype.is_signed_integer().into(),
                bounds: match gather.bounds {
                    Bounds::Raise => 0,
                    Bounds::Zero => 1,
                    Bounds::Remainder => 2,
                },
                padding: 0,
            },
            table,
            table_end: table + layout.extent() as u64,
            row_stride: layout.row_stride() as u64,
            row_bytes: layout.row_bytes() as u64,
            out: gather.out.start.pointer(),
            out_stride: gather.out.row_stride as u64,
            lanes_log2: launch.lanes.ilog2(),
            windows: launch.windows,
            window_align: launch.window_align,
            padding: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_parameter_is_as_large_as_the_kernels_expect() {
        let declaration = format!("gather_4_param_0[{}]", size_of::<super::GatherParams>());
        assert!(include_str!("kernels/gather.ptx").contains(&declaration));
    }
}
