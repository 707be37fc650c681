//! Bags as plain lists, from which both the library's arguments and the oracle's answer are made.

use hostgather::{Array, Bags, Bounds, DType, Device, Pooling};

use crate::floats::{FLOATS, floats_on, random_values};
use crate::oracle::{ALL_BOUNDS, Case, id_dtypes, oracle};

pub(crate) const MODES: [Pooling; 3] = [Pooling::Sum, Pooling::Mean, Pooling::Max];

#[derive(Clone, Debug)]
pub(crate) struct BagCase {
    pub ids: Vec<i128>,
    /// With the end of the last bag.
    pub offsets: Vec<i128>,
    pub include_last_offset: bool,
    pub offset_dtype: DType,
    pub weights: Option<(DType, Vec<f64>)>,
    pub mode: Pooling,
    pub padding_idx: Option<i64>,
    pub bounds: Bounds,
}

/// One of a bag's ids: its row, or `None` for zeros, and its weight.
pub(crate) type Member = (Option<usize>, f64);

impl BagCase {
    pub(crate) fn of(ids: impl IntoIterator<Item = i128>, offsets: &[i128], mode: Pooling) -> Self {
        Self {
            ids: ids.into_iter().collect(),
            offsets: offsets.to_vec(),
            include_last_offset: true,
            offset_dtype: DType::I64,
            weights: None,
            mode,
            padding_idx: None,
            bounds: Bounds::Raise,
        }
    }

    /// A few short bags with any options, and no error.
    pub(crate) fn random(rows: usize, random: &mut fastrand::Rng) -> Self {
        let (rows, count) = (rows as i128, random.i128(1..30));
        let (bounds, mode) = (ALL_BOUNDS[random.usize(..4)], MODES[random.usize(..3)]);
        let raises = matches!(bounds, Bounds::Raise | Bounds::Strict);
        let ids = if raises { 0..rows } else { -rows - 2..rows + 2 };
        let include_last_offset = random.bool();
        let mut offsets: Vec<_> = (0..random.u8(..7)).map(|_| random.i128(0..=count)).collect();
        offsets.extend([0, count]);
        offsets.sort();
        let weight_dtype = FLOATS[random.usize(..4)];
        Self {
            ids: (0..count).map(|_| random.i128(ids.clone())).collect(),
            offsets,
            include_last_offset,
            offset_dtype: random.choice(id_dtypes()).unwrap(),
            weights: (mode == Pooling::Sum && random.bool())
                .then(|| (weight_dtype, random_values(weight_dtype, count as usize, random))),
            mode,
            padding_idx: random.bool().then(|| random.i128(-rows..rows) as i64),
            bounds,
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.offsets.len() - 1
    }

    pub(crate) fn weight_dtype(&self) -> DType {
        self.weights.as_ref().map_or(DType::F32, |&(dtype, _)| dtype)
    }

    /// Each bag's members, in a table of `rows`.
    pub(crate) fn members(&self, rows: usize) -> Vec<Vec<Member>> {
        let padding = self.padding_idx.map(|id| oracle(id.into(), rows, Bounds::Raise));
        let weight = |at: usize| self.weights.as_ref().map_or(1.0, |(_, weights)| weights[at]);
        let member =
            |at: i128| (oracle(self.ids[at as usize], rows, self.bounds), weight(at as usize));
        let bag = |ends: &[i128]| {
            (ends[0]..ends[1]).map(member).filter(|&(row, _)| Some(row) != padding).collect()
        };
        self.offsets.windows(2).map(bag).collect()
    }

    /// Calls `call` with the bags, whose arrays are on `device`.
    pub(crate) fn on<T>(&self, device: Device, call: impl FnOnce(&Bags<'_>) -> T) -> T {
        let given = &self.offsets[..self.count() + usize::from(self.include_last_offset)];
        let offsets =
            Case { id_dtype: self.offset_dtype, ..Case::of(given.to_vec()) }.ids_on(device);
        let ids = Case::of(self.ids.clone()).ids_on(device);
        let weights: Option<Array> =
            self.weights.as_ref().map(|(dtype, weights)| floats_on(device, *dtype, weights));
        let bags = Bags::new(&ids).offsets(&offsets).include_last_offset(self.include_last_offset);
        let bags = weights.iter().fold(bags.mode(self.mode), Bags::weights);
        call(&self.padding_idx.into_iter().fold(bags, Bags::padding_idx))
    }
}
