//! The arguments that say how ids are pooled, for gathers and for an optimiser's steps.
#![allow(unsafe_code)]

use hostgather::Pooling;
use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::argument::{Argument, Lane, Memory};
use crate::options::Given;
use crate::request::{given, parsed};

pub struct Bags<'py> {
    pub ids: Memory<'py>,
    offsets: Option<Memory<'py>>,
    weights: Option<Memory<'py>>,
    /// `None` if each id is a bag of its own.
    pub mode: Option<Pooling>,
    include_last_offset: bool,
    padding_idx: Option<i64>,
}

fn padding_idx(value: &Bound<'_, PyAny>) -> PyResult<i64> {
    value.extract().map_err(|error: PyErr| {
        match error.is_instance_of::<PyOverflowError>(value.py()) {
            true => PyValueError::new_err(format!("padding_idx {value} is out of range")),
            false => error,
        }
    })
}

impl<'py> Bags<'py> {
    /// Borrows the arrays for `lane`. `pooling` has the user's own values:
    /// `(offsets, mode, weights, include_last_offset, padding_idx)`. With none of the first three,
    /// nothing is pooled.
    #[inline]
    pub fn read(
        lane: &Lane<'py>,
        ids: Argument<'py>,
        pooling: &Bound<'py, PyTuple>,
    ) -> PyResult<Self> {
        let offsets = given(pooling, 0)?.map(|offsets| lane.input(Argument::integers(&offsets)?));
        let weights = given(pooling, 2)?.map(|weights| lane.input(Argument::floats(&weights)?));
        let mode = given(pooling, 1)?.map(|mode| parsed(&mode)).transpose()?;
        Ok(Self {
            ids: lane.input(ids)?,
            mode: mode.or((offsets.is_some() || weights.is_some()).then_some(Pooling::Sum)),
            offsets: offsets.transpose()?,
            weights: weights.transpose()?,
            include_last_offset: pooling.get_borrowed_item(3)?.is_truthy()?,
            padding_idx: given(pooling, 4)?.map(|value| padding_idx(&value)).transpose()?,
        })
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Memory<'py>> {
        [&self.ids].into_iter().chain(&self.offsets).chain(&self.weights)
    }

    /// # Safety
    /// As for [`Memory::as_input`], for each of the [`arrays`](Self::arrays).
    #[inline]
    pub unsafe fn as_input(&self) -> PyResult<hostgather::Bags<'_>> {
        use hostgather::Bags;
        // SAFETY: the caller has the same duty.
        let (ids, [offsets, weights]) = unsafe {
            let others = [&self.offsets, &self.weights];
            (self.ids.as_input()?, others.map(|array| array.as_ref().map(|array| array.as_input())))
        };
        let bags = Bags::new(ids)
            .include_last_offset(self.include_last_offset)
            .given(offsets.transpose()?, Bags::offsets)
            .given(weights.transpose()?, Bags::weights)
            .given(self.padding_idx, Bags::padding_idx);
        Ok(match self.mode {
            Some(mode) => bags.mode(mode),
            None => bags.one_id_each(),
        })
    }
}
