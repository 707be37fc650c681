//! A map as the arrays that a store keeps.

use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_128;

use super::IdMap;
use super::held::Held;
use super::index::Index;
use super::list::List;
use crate::Result;
use crate::error::invalid;
use crate::tensor::{DType, HostTensor};

/// Names the arrays below and the layout in `index.rs`. Any change to them needs a new name.
pub(crate) const ENCODING: &str = "xxh3-linear-1";
const SEED: &str = "seed";
const IDS: &str = "ids";
const OFFSETS: &str = "offsets";
const TEXT: &str = "text";
const SLOTS: &str = "slots";

pub(crate) struct SavedIdMap {
    pub encoding: String,
    pub attributes: Map<String, Value>,
    /// Each array with the role that it plays. Nothing may write to them.
    pub arrays: Vec<(String, HostTensor)>,
}

impl IdMap {
    /// The arrays share the map's memory.
    pub(crate) fn to_arrays(&self) -> Result<SavedIdMap> {
        let mut arrays = match &self.list {
            List::Integers { values, signed } => {
                let dtype = if *signed { DType::I64 } else { DType::U64 };
                vec![(IDS.into(), values.to_tensor(dtype)?)]
            }
            List::Text { offsets, bytes } => vec![
                (OFFSETS.into(), offsets.to_tensor(DType::U64)?),
                (TEXT.into(), bytes.to_tensor(DType::U8)?),
            ],
        };
        arrays.push((SLOTS.into(), self.index.slots.to_tensor(DType::U64)?));
        // As text, since many readers of JSON round a number this large.
        let seed = (SEED.into(), format!("{:016x}", self.index.seed).into());
        Ok(SavedIdMap { encoding: ENCODING.into(), attributes: Map::from_iter([seed]), arrays })
    }

    /// Opening does not scan the arrays, which may be damaged. So every later use checks its
    /// bounds.
    pub(crate) fn from_arrays(saved: SavedIdMap) -> Result<Self> {
        let SavedIdMap { encoding, attributes, arrays } = saved;
        if encoding != ENCODING {
            return Err(invalid!("this release cannot open an id map of encoding {encoding:?}"));
        }
        let seed = attributes.get(SEED).and_then(Value::as_str);
        let seed = seed.and_then(|seed| u64::from_str_radix(seed, 16).ok());
        let seed = seed.ok_or_else(|| invalid!("the id map's seed is malformed"))?;
        let array = |role: &str| Some(arrays.iter().find(|(name, _)| name == role)?.1.clone());
        Self::assemble(array, seed)
            .ok_or_else(|| invalid!("its arrays do not have the types and shapes of an id map"))
    }

    /// Whether the index finds the first id. With a damaged seed it finds none, though every array
    /// passes its checksum.
    pub(crate) fn finds_first_id(&self) -> bool {
        let (slots, list) = (self.index.reader(), self.list.view());
        self.is_empty()
            || list.get(0).is_some_and(|id| slots.find(slots.hash(id), |row| row == 0).is_some())
    }

    /// Checks a map that a store's files hold against their checksums, once.
    pub(crate) fn verify_checksums(&self) -> Result<()> {
        self.to_arrays().map(drop)
    }

    /// A hash of the first `len` ids, for telling whether two maps start alike.
    pub(crate) fn digest(&self, len: usize) -> u128 {
        match &self.list {
            List::Integers { values, .. } => xxh3_128(bytemuck::cast_slice(&values[..len])),
            List::Text { offsets, bytes } => {
                let text = bytes.get(..offsets[len] as usize).unwrap_or_default();
                xxh3_128(bytemuck::cast_slice(&offsets[..=len])).rotate_left(1) ^ xxh3_128(text)
            }
        }
    }

    fn assemble(array: impl Fn(&str) -> Option<HostTensor>, seed: u64) -> Option<Self> {
        let list = if let Some(values) = array(IDS) {
            let signed = values.dtype() == DType::I64;
            let values = Held::mapped(values, if signed { DType::I64 } else { DType::U64 })?;
            List::Integers { values, signed }
        } else {
            let offsets = Held::<u64>::mapped(array(OFFSETS)?, DType::U64)?;
            let bytes = Held::mapped(array(TEXT)?, DType::U8)?;
            (*offsets.last()? == bytes.len() as u64).then_some(List::Text { offsets, bytes })?
        };
        let index = Index { slots: Held::mapped(array(SLOTS)?, DType::U64)?, seed };
        (list.len() <= index.slots.len()).then_some(Self { list, index })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn saved(arrays: Vec<(&str, HostTensor)>) -> SavedIdMap {
        let attributes = Map::from_iter([(SEED.into(), "0123456789abcdef".into())]);
        let arrays = arrays.into_iter().map(|(role, array)| (role.into(), array)).collect();
        SavedIdMap { encoding: ENCODING.into(), attributes, arrays }
    }

    fn list<T: crate::Element>(values: Vec<T>) -> HostTensor {
        let len = values.len();
        HostTensor::from_vec(values, &[len]).unwrap()
    }

    #[test]
    fn damaged_arrays_give_errors_and_never_a_panic_or_a_hang() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut noise = |len| (0..len).map(|_| random.u64(..) >> random.u8(..64) | 1).collect();
            let (mut offsets, slots): (Vec<u64>, Vec<u64>) = (noise(5), noise(8));
            offsets[4] = 3;
            let text = list(vec![0xffu8; 3]);
            let arrays = vec![(OFFSETS, list(offsets)), (TEXT, text), (SLOTS, list(slots))];
            let mut map = IdMap::from_arrays(saved(arrays)).unwrap();
            assert!(map.to_rows(&["a"]).is_err());
            assert!(map.to_ids(&[0, 1, 2, 3]).is_err());
            let _ = map.extend(&["a", "b", "c", "d"]);
        }
    }

    #[test]
    fn arrays_of_another_type_or_encoding_are_refused() {
        let arrays = |ids| vec![(IDS, ids), (SLOTS, list(vec![0u64; 4]))];
        assert!(IdMap::from_arrays(saved(arrays(list(vec![1i64])))).is_ok());
        assert!(IdMap::from_arrays(saved(arrays(list(vec![1f64])))).is_err());
        assert!(IdMap::from_arrays(saved(arrays(list(vec![1i64; 5])))).is_err());
        let later = SavedIdMap { encoding: "xxh3-linear-2".into(), ..saved(Vec::new()) };
        assert!(IdMap::from_arrays(later).unwrap_err().to_string().contains("xxh3-linear-2"));
    }
}
