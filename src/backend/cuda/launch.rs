//! The kernels' parameters, field for field as `kernels/` declares them. Addresses are the device's.

use super::plan::{Launch, Rows};
use crate::backend::interface::{DeviceCache, DeviceIds, Number};
use crate::tensor::{Bounds, Conversion, Float, Stored};

/// `Ids` in ids.cuh.
#[derive(Default)]
#[repr(C)]
pub(super) struct IdParams {
    data: u64,
    count: u64,
    table_rows: u64,
    fault: u64,
    id_bytes: u32,
    is_signed: u32,
    bounds: u32,
    padding: u32,
}

impl IdParams {
    pub(super) fn new(ids: &DeviceIds, table_rows: usize, fault: u64) -> Self {
        Self {
            data: ids.address.pointer(),
            count: ids.count as u64,
            table_rows: table_rows as u64,
            fault,
            id_bytes: ids.dtype.size() as u32,
            is_signed: ids.dtype.is_signed_integer().into(),
            bounds: match ids.bounds {
                Bounds::Raise => 0,
                Bounds::Zero => 1,
                Bounds::Remainder => 2,
            },
            padding: 0,
        }
    }

    pub(super) fn every_row(table_rows: usize) -> Self {
        Self { count: table_rows as u64, table_rows: table_rows as u64, ..Self::default() }
    }

    pub(super) fn count(&self) -> u64 {
        self.count
    }
}

/// `Cache` in rows.cuh.
#[derive(Default)]
#[repr(C)]
pub(super) struct CacheParams {
    index: u64,
    rows: u64,
}

impl From<DeviceCache> for CacheParams {
    fn from(cache: DeviceCache) -> Self {
        Self { index: cache.index.pointer(), rows: cache.rows.pointer() }
    }
}

/// `Grouping` in grouping.cuh.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct GroupingParams {
    pub summary: u64,
    pub order: u64,
    pub leaders: u64,
}

/// `Rows` in rows.cuh.
#[derive(Default)]
#[repr(C)]
pub(super) struct RowParams {
    ids: IdParams,
    source: u64,
    source_end: u64,
    source_stride: u64,
    row_bytes: u64,
    out: u64,
    out_stride: u64,
    lanes_log2: u32,
    windows: u32,
    window_align: u32,
    padding: u32,
    pub cache: CacheParams,
    pub grouping: GroupingParams,
    pub counters: u64,
}

impl RowParams {
    pub(super) fn new(ids: IdParams, source: Rows, out: Rows, launch: &Launch) -> Self {
        Self {
            ids,
            source: source.start,
            source_end: source.start + (source.count - 1) * source.stride + source.bytes,
            source_stride: source.stride,
            row_bytes: source.bytes,
            out: out.start,
            out_stride: out.stride,
            lanes_log2: launch.lanes.ilog2(),
            windows: launch.windows,
            window_align: launch.window_align,
            ..Self::default()
        }
    }
}

/// `Convert` in convert.cu.
#[repr(C)]
pub(super) struct ConvertParams {
    rows: RowParams,
    elements: u64,
    from: u32,
    to: u32,
    from_size_log2: u32,
    to_size_log2: u32,
}

impl ConvertParams {
    pub(super) fn new(rows: RowParams, Conversion { from, to, elements }: Conversion) -> Self {
        Self {
            rows,
            elements: elements as u64,
            from: match from {
                Stored::Float(float) => number_code(Number::Float(float)),
                Stored::E4M3 => 4,
                Stored::E5M2 => 5,
                Stored::Int8Rowwise => 6,
            },
            to: number_code(Number::Float(to)),
            from_size_log2: from.size().ilog2(),
            to_size_log2: to.size().ilog2(),
        }
    }
}

/// `Number` in floats.cuh.
pub(super) fn number_code(number: Number) -> u32 {
    match number {
        Number::Float(Float::F64) => 0,
        Number::Float(Float::F32) => 1,
        Number::Float(Float::F16) => 2,
        Number::Float(Float::BF16) => 3,
        Number::Integer { bytes } => 7 + bytes.ilog2(),
    }
}

/// `Group` in group.cu.
#[repr(C)]
pub(super) struct GroupParams {
    pub ids: IdParams,
    pub grouping: GroupingParams,
    pub slots: u64,
    pub buckets: u64,
    pub slots_log2: u32,
    pub bucket_count: u32,
    pub bucket_shift: u32,
    pub padding: u32,
}

/// `Accumulate` in accumulate.cu.
#[repr(C)]
pub(super) struct AccumulateParams {
    pub ids: IdParams,
    pub grouping: GroupingParams,
    pub table: u64,
    pub table_stride: u64,
    pub values: u64,
    pub values_stride: u64,
    pub sums: u64,
    pub elements: u64,
    pub number: u32,
    pub lanes_log2: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_parameter_is_as_large_as_its_kernels_expect() {
        for (ptx, size) in [
            (include_str!("kernels/gather.ptx"), size_of::<RowParams>()),
            (include_str!("kernels/convert.ptx"), size_of::<ConvertParams>()),
            (include_str!("kernels/group.ptx"), size_of::<GroupParams>()),
            (include_str!("kernels/accumulate.ptx"), size_of::<AccumulateParams>()),
        ] {
            assert_eq!(
                ptx.matches(&format!("_param_0[{size}]")).count(),
                ptx.matches(".entry").count()
            );
        }
    }
}
