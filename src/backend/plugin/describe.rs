//! A back end's arguments, as the structs of `hostgather_backend.h`.

use std::ffi::{CStr, CString};
use std::ptr;

use super::extension::{Bags, Batch, Rule};
use super::table::*;
use crate::{Algorithm, Bounds, HostTensor, Pooling};

pub(super) fn dtype_of(table: &HostTensor) -> CString {
    CString::new(table.dtype().name()).expect("there is no NUL")
}

pub(super) fn describe_table(table: &HostTensor, dtype: &CStr) -> hg_backend_table {
    hg_backend_table {
        dtype: dtype.as_ptr(),
        size: size_of::<hg_backend_table>(),
        data: table.as_ptr().cast(),
        rows: table.layout().rows(),
        row_bytes: table.layout().row_bytes(),
        row_stride: table.layout().row_stride(),
        writable: table.is_writable().into(),
    }
}

pub(super) fn with_batch(batch: &Batch<'_>, call: impl FnOnce(&hg_backend_batch) -> i32) -> i32 {
    let dtype = dtype_of(batch.table);
    call(&hg_backend_batch {
        size: size_of::<hg_backend_batch>(),
        table: &describe_table(batch.table, &dtype),
        mapping: batch.mapping,
        count: batch.count,
        ids: batch.ids.memory,
        ids_offset: batch.ids.offset,
        id_bytes: batch.id_dtype.size(),
        id_is_signed: batch.id_dtype.is_signed_integer().into(),
        bounds: match batch.bounds {
            Bounds::Raise | Bounds::Strict => HG_BACKEND_BOUNDS_RAISE,
            Bounds::Zero => HG_BACKEND_BOUNDS_ZERO,
            Bounds::Remainder => HG_BACKEND_BOUNDS_REMAINDER,
        },
        rows: batch.rows.memory,
        rows_offset: batch.rows.offset,
        row_stride: batch.row_stride,
        bad_id: batch.bad_id.as_ptr().cast(),
    })
}

pub(super) fn describe_bags(bags: &Bags) -> hg_backend_bags {
    let Bags { offsets, weights, .. } = *bags;
    hg_backend_bags {
        size: size_of::<hg_backend_bags>(),
        count: bags.count,
        offsets: offsets.map_or(0, |offsets| offsets.start.memory),
        offsets_offset: offsets.map_or(0, |offsets| offsets.start.offset),
        offset_count: offsets.map_or(0, |offsets| offsets.count),
        offset_bytes: offsets.map_or(0, |offsets| offsets.dtype.size()),
        offset_is_signed: offsets.is_some_and(|offsets| offsets.dtype.is_signed_integer()).into(),
        mode: match bags.mode {
            Pooling::Sum => HG_BACKEND_POOL_SUM,
            Pooling::Mean => HG_BACKEND_POOL_MEAN,
            Pooling::Max => HG_BACKEND_POOL_MAX,
        },
        even_length: bags.even_length,
        weights: weights.map_or(0, |weights| weights.memory),
        weights_offset: weights.map_or(0, |weights| weights.offset),
        padding_row: bags.padding_row.unwrap_or(u64::MAX),
    }
}

pub(super) fn with_rule(rule: &Rule<'_>, call: impl FnOnce(&hg_backend_rule) -> i32) -> i32 {
    let state = [0, 1].map(|index| rule.state.get(index));
    let tables = state.map(|state| state.map(|(table, _)| describe_table(table, c"float32")));
    call(&hg_backend_rule {
        size: size_of::<hg_backend_rule>(),
        algorithm: match rule.algorithm {
            Algorithm::Sgd => HG_BACKEND_SGD,
            Algorithm::Adagrad => HG_BACKEND_ADAGRAD,
            Algorithm::RowwiseAdagrad => HG_BACKEND_ROWWISE_ADAGRAD,
            Algorithm::Adam | Algorithm::AdamW => HG_BACKEND_ADAM,
        },
        state_count: rule.state.len() as u32,
        lr: rule.lr,
        eps: rule.eps,
        weight_decay: rule.weight_decay,
        rates: rule.rates,
        state: tables.each_ref().map(|table| table.as_ref().map_or(ptr::null(), ptr::from_ref)),
        state_mappings: state.map(|state| state.map_or(0, |&(_, mapping)| mapping)),
    })
}
