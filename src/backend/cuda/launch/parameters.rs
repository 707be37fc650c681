//! The parameter structs that several families of kernels share. Addresses are the device's.

use crate::backend::cuda::declare::parameters;
use crate::backend::cuda::plan::{Launch, Rows};
use crate::backend::interface::{DeviceCache, DeviceIds, DeviceTable, Number};
use crate::tensor::{Bounds, Float, Stored};

parameters! {
    struct IdParams = "Ids" {
        data: u64,
        count: u64,
        table_rows: u64,
        fault: u64,
        id_bytes: u32,
        is_signed: u32,
        bounds: u32,
        counts_back: u32,
    }

    struct CacheParams = "Cache" {
        index: u64,
        rows: u64,
    }

    struct GroupingParams = "Grouping" {
        summary: u64,
        order: u64,
        leaders: u64,
    }

    struct RowParams = "Rows" {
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
        brought_count: u32,
        brought: u64,
        cache: CacheParams,
        grouping: GroupingParams,
        counters: u64,
    }
}

impl IdParams {
    pub(super) fn new(ids: &DeviceIds, table_rows: u64, fault: u64) -> Self {
        Self {
            data: ids.address.pointer(),
            count: ids.count as u64,
            table_rows,
            fault,
            id_bytes: ids.dtype.size() as u32,
            is_signed: ids.dtype.is_signed_integer().into(),
            bounds: match ids.bounds {
                Bounds::Raise | Bounds::Strict => 0,
                Bounds::Zero => 1,
                Bounds::Remainder => 2,
            },
            counts_back: (ids.bounds == Bounds::Raise).into(),
        }
    }

    pub(super) fn every_row(table_rows: u64) -> Self {
        Self { count: table_rows, table_rows, ..Self::default() }
    }
}

impl From<DeviceCache> for CacheParams {
    fn from(cache: DeviceCache) -> Self {
        Self { index: cache.index.pointer(), rows: cache.rows.pointer() }
    }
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

impl From<DeviceTable<'_>> for Rows {
    fn from(DeviceTable { address, host }: DeviceTable<'_>) -> Self {
        let layout = host.layout();
        Self {
            start: address,
            count: layout.rows() as u64,
            stride: layout.row_stride() as u64,
            bytes: layout.row_bytes() as u64,
        }
    }
}

impl Rows {
    /// The two places where a table's row may be: the table, and its cache if it has one.
    pub(super) fn with_cached(self, cache: Option<DeviceCache>) -> [Self; 2] {
        let cached =
            |cache: DeviceCache| Self { start: cache.rows.pointer(), stride: self.bytes, ..self };
        [self, cache.map_or(self, cached)]
    }
}

/// `Number` in floats.cuh.
pub(super) fn stored_code(stored: Stored) -> u32 {
    match stored {
        Stored::Float(float) => number_code(Number::Float(float)),
        Stored::E4M3 => 4,
        Stored::E5M2 => 5,
        Stored::Int8Rowwise => 6,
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
