//! Random rows that the library and its peers both use.

use hostgather::{DType, HostTensor, Numa, UnifiedTensor};

use crate::race::Answer;

pub const WIDTH: usize = 100;

pub struct Table {
    pub host: HostTensor,
    pub ours: UnifiedTensor,
}

impl Table {
    pub fn new(rows: usize) -> Self {
        let host = HostTensor::build(&[rows, WIDTH], DType::F32, Numa::default(), |bytes| {
            let mut random = fastrand::Rng::with_seed(1);
            bytemuck::cast_slice_mut(bytes).fill_with(|| random.f32());
            Ok(())
        });
        let host = host.unwrap();
        Self { ours: host.clone().into(), host }
    }

    /// For a peer that reads.
    ///
    /// # Safety
    /// Nothing may write the table while the result lives.
    pub unsafe fn cells(&self) -> &[f32] {
        // SAFETY: the table has that many, and the caller rules out a writer.
        unsafe {
            std::slice::from_raw_parts(self.host.as_ptr().cast(), self.host.shape()[0] * WIDTH)
        }
    }

    /// For a peer that writes.
    ///
    /// # Safety
    /// Nothing else may touch that row while the result lives.
    #[expect(clippy::mut_from_ref, reason = "threads change different rows at once")]
    pub unsafe fn row_mut(&self, id: usize) -> &mut [f32] {
        assert!(id < self.host.shape()[0]);
        // SAFETY: the row is the table's, and the caller has it alone.
        unsafe {
            std::slice::from_raw_parts_mut(self.host.as_ptr().cast::<f32>().add(id * WIDTH), WIDTH)
        }
    }

    /// Runs `change`. If answers are being checked, the answer is the rows of `ids`, which are then
    /// put back for the next contender.
    pub fn changing(&self, ids: &[usize], answer: &mut Answer, change: impl FnOnce()) {
        let rows = || self.ours.gather(ids).unwrap().as_slice::<f32>().unwrap().to_vec();
        let before = answer.is_checked().then(rows);
        change();
        if let Some(before) = before {
            assert!(rows() != before, "a write changed nothing");
            answer.give_with(rows);
            self.ours.write(ids, &before).unwrap();
        }
    }
}

/// The row of `cells` that `id` names.
pub fn row(cells: &[f32], id: usize) -> &[f32] {
    &cells[id * WIDTH..][..WIDTH]
}

/// Adds `factor` times `from` to `to`.
pub fn add(to: &mut [f32], from: &[f32], factor: f32) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to += factor * from);
}
