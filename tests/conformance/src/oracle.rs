//! Every route must give the same bytes as a naive oracle, and touch no others.

use hostgather::{
    Array, ArrayMut, ArrayRef, Bounds, DType, Device, GatherOptions, Operation, Plan, Route,
    UnifiedTensor,
};

use crate::devices::{accelerators, can};
use crate::support::{bad_id, bytes_of, layout, on};

pub const GUARD: u8 = 0xC3;
pub const GUARD_BYTES: usize = 256;

/// Where ids start, where rows end, and the route between.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub ids_on: Device,
    pub rows_on: Device,
    pub route: Route,
}

impl Path {
    pub fn all() -> Vec<Self> {
        Self::among(&accelerators())
    }

    pub fn among(gpus: &[Device]) -> Vec<Self> {
        let path = |ids_on, rows_on, route| Self { ids_on, rows_on, route };
        let cpu = Device::CPU;
        let mut paths = vec![path(cpu, cpu, Route::Cpu)];
        if let Some(&gpu) = gpus.first() {
            paths.extend([
                path(gpu, gpu, Route::Direct),
                path(cpu, gpu, Route::Direct),
                path(gpu, gpu, Route::Staged),
                path(cpu, gpu, Route::Staged),
                path(gpu, gpu, Route::Split),
                path(cpu, gpu, Route::Split),
                path(gpu, cpu, Route::Cpu),
            ]);
        }
        if let [first, second, ..] = gpus[..] {
            paths.extend([path(second, second, Route::Direct), path(first, second, Route::Direct)]);
        }
        paths.retain(|path| !path.has_kernel() || can(path.rows_on, Operation::Gather));
        paths
    }

    pub fn options(&self) -> GatherOptions {
        let plan = if self.route == Route::Split { "cpu_share=0.5" } else { "auto" };
        let options = GatherOptions::new().device(self.rows_on).route(self.route).check(true);
        options.plan(plan.parse().unwrap())
    }

    /// A device that lacks `operation` must fall back, and so is not held to the direct route.
    pub fn options_for(&self, operation: Operation) -> GatherOptions {
        match self.route == Route::Direct && !can(self.rows_on, operation) {
            true => GatherOptions::new().device(self.rows_on).check(true),
            false => self.options(),
        }
    }

    /// Whether the ids are first looked at by queued work, and not by the call.
    pub fn checks_on_device(&self) -> bool {
        self.has_kernel() && self.ids_on == self.rows_on
    }

    pub fn has_kernel(&self) -> bool {
        matches!(self.route, Route::Direct | Route::Split)
    }
}

/// A gather into the caller's memory.
#[derive(Clone, Debug)]
pub struct Case {
    pub ids: Vec<i128>,
    pub id_dtype: DType,
    pub bounds: Bounds,
    pub out_offset: usize,
    pub out_gap: usize,
    pub plan: Plan,
}

impl Case {
    pub fn of(ids: impl IntoIterator<Item = i128>) -> Self {
        Self {
            ids: ids.into_iter().collect(),
            id_dtype: DType::I64,
            bounds: Bounds::Raise,
            out_offset: 0,
            out_gap: 0,
            plan: Plan::default(),
        }
    }

    pub fn ids_on(&self, device: Device) -> Array {
        let bytes: Vec<u8> = self
            .ids
            .iter()
            .flat_map(|id| id.to_le_bytes().into_iter().take(self.id_dtype.size()))
            .collect();
        on(
            device,
            ArrayRef::from(&bytes).view(0, &layout(&[self.ids.len()], self.id_dtype)).unwrap(),
        )
    }

    #[track_caller]
    pub fn check_on_every_path(&self, table: &UnifiedTensor) {
        Path::all().iter().for_each(|path| self.check(table, path));
    }

    #[track_caller]
    pub fn check(&self, table: &UnifiedTensor, path: &Path) {
        let row_bytes = table.layout().row_bytes();
        let (start, stride) = (GUARD_BYTES + self.out_offset, row_bytes + self.out_gap);
        let untouched = vec![GUARD; start + self.ids.len() * stride + GUARD_BYTES];

        let rows: Vec<_> =
            self.ids.iter().map(|&id| oracle(id, table.len(), self.bounds)).collect();
        let mut expected = untouched.clone();
        for (position, row) in rows.iter().enumerate() {
            let bytes = row.map_or(vec![0; row_bytes], |row| {
                crate::support::rows_of(table.host().unwrap(), &[row])
            });
            expected[start + position * stride..][..row_bytes].copy_from_slice(&bytes);
        }

        let mut buffer = on(path.rows_on, &untouched);
        let shape = [&[self.ids.len()], table.layout().row_shape()].concat();
        let out_layout = layout(&shape, table.dtype()).with_row_stride(stride).unwrap();
        let out = ArrayMut::from(&mut buffer).view(start, &out_layout).unwrap();
        let options = path.options().bounds(self.bounds).plan(self.plan);
        let outcome = table.gather_into(&self.ids_on(path.ids_on), out, &options);

        let context = || {
            format!(
                "{path:?} {:?} at {:?} {self:?}",
                table.layout(),
                table.host().unwrap().as_ptr()
            )
        };
        match rows.iter().position(Option::is_none).filter(|_| self.bounds != Bounds::Zero) {
            None => outcome.unwrap_or_else(|error| panic!("{error}: {}", context())),
            Some(position) => {
                assert_eq!(
                    bad_id(outcome),
                    (self.ids[position], position, table.len()),
                    "{}",
                    context()
                );
                if !path.checks_on_device() || table.layout().nbytes() == 0 {
                    expected = untouched;
                }
            }
        }
        let actual = bytes_of(&buffer);
        if actual != expected {
            let wrong = actual.iter().zip(&expected).position(|(a, b)| a != b).unwrap();
            panic!(
                "byte {} of the output is wrong: {}",
                wrong as isize - start as isize,
                context()
            );
        }
    }
}

/// The row that `id` names.
pub fn oracle(id: i128, rows: usize, bounds: Bounds) -> Option<usize> {
    let rows = rows as i128;
    let row = match bounds {
        Bounds::Raise if id < 0 => id + rows,
        Bounds::Remainder if rows > 0 => id.rem_euclid(rows),
        _ => id,
    };
    (0..rows).contains(&row).then_some(row as usize)
}

/// The rule that pooling, adding and steps follow when they are given `bounds`.
pub fn without_counting_back(bounds: Bounds) -> Bounds {
    if bounds == Bounds::Raise { Bounds::Strict } else { bounds }
}

/// A table of bytes that starts `misalignment` bytes after a 128-byte line. Its storage ends where
/// it does, so that reading past it is a fault.
pub fn table_at(misalignment: usize, rows: usize, row_bytes: usize, gap: usize) -> UnifiedTensor {
    let layout = layout(&[rows, row_bytes], DType::U8).with_row_stride(row_bytes + gap).unwrap();
    let extent = (rows * layout.row_stride()).saturating_sub(layout.row_stride() - row_bytes);
    let mut bytes = crate::support::pattern(extent + 256, 11);
    let start = bytes.as_mut_ptr().map_addr(|address| address.next_multiple_of(128) + misalignment);
    // SAFETY: the range lies within the vector, which becomes its owner.
    let storage = unsafe { hostgather::HostTensor::from_raw_parts(start, extent, true, bytes) };
    storage.unwrap().view(0, layout).unwrap().into()
}

/// The least and the greatest id of a type.
pub fn id_range(dtype: DType) -> (i128, i128) {
    let bits = 8 * dtype.size();
    match dtype.name().starts_with('u') {
        true => (0, (1 << bits) - 1),
        false => (-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
    }
}

pub fn id_dtypes() -> Vec<DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_integer()).collect()
}

pub const ALL_BOUNDS: [Bounds; 4] =
    [Bounds::Raise, Bounds::Strict, Bounds::Zero, Bounds::Remainder];
