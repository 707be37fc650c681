//! Marius's preprocessed data sets: raw binary files, whose shapes are in `dataset.yaml`.

use std::path::Path;

use super::data_set::Member;
use super::manifests::read_yaml;
use crate::format::{Input, ReadOptions, Source};
use crate::{DType, Layout, Result};

pub(super) const DESCRIPTION: &str = "dataset.yaml";
const FLOATS: &[DType] = &[DType::F32, DType::F64];
const IDS: &[DType] = &[DType::I32, DType::I64];
/// What Marius writes for a count that it has not set.
const UNSET: i64 = -1;

pub(super) fn members(root: &Path) -> Result<Vec<Member>> {
    let yaml = read_yaml(&root.join(DESCRIPTION))?;
    let number = |key: &str| yaml[key].as_i64().unwrap_or(UNSET);
    let mut members = Vec::new();
    let mut add = |name: &str, file: &str, shape: &[i64], dtypes| {
        let (path, shape) = (root.join(file), shape.to_vec());
        if path.exists() {
            members.push(Member::new(name, move |options| read(&path, &shape, dtypes, options)));
        }
    };
    let (nodes, relations) = (number("num_nodes"), number("num_relations"));
    add("features", "nodes/features.bin", &[nodes, number("node_feature_dim")], FLOATS);
    add("labels", "nodes/labels.bin", &[nodes], IDS);
    add("relation_features", "edges/features.bin", &[relations, number("rel_feature_dim")], FLOATS);
    let splits_nodes = root.join("nodes/train_nodes.bin").exists() || number("num_classes") > 0;
    for (split, key) in [("train", "num_train"), ("validation", "num_valid"), ("test", "num_test")]
    {
        let count = number(key);
        let edges = if splits_nodes && split == "train" { number("num_edges") } else { count };
        for (folder, ending, shape, dtypes) in [
            ("nodes", "nodes", &[count][..], IDS),
            ("edges", "edges", &[edges, if relations > 1 { 3 } else { 2 }], IDS),
            ("edges", "edges_weights", &[edges], FLOATS),
        ] {
            let name = format!("{split}_{ending}");
            add(&name, &format!("{folder}/{name}.bin"), shape, dtypes);
        }
    }
    Ok(members)
}

/// Opens a raw file. Its type, one of `dtypes`, and any unset width are inferred from its size.
fn read(path: &Path, shape: &[i64], dtypes: &[DType], options: &ReadOptions) -> Result<Source> {
    let input = Input::open(path, options.writable)?;
    // A type meant for the features must not turn the bits of the labels into floats.
    let asked = options.dtype.filter(|dtype| dtype.is_integer() == dtypes[0].is_integer());
    let dtypes = asked.map_or(dtypes.to_vec(), |dtype| vec![dtype]);
    let layout = |&dtype: &DType| {
        let mut axes: Vec<_> = shape.iter().map(|&axis| axis as usize).collect();
        if let [1..=i64::MAX, UNSET] = shape {
            axes[1] = input.len() as usize / dtype.size() / axes[0];
        }
        Layout::new(&axes, dtype)
    };
    match dtypes.iter().flat_map(layout).find(|layout| layout.nbytes() as u64 == input.len()) {
        Some(layout) => Source::plain(&input, 0, layout),
        None => Err(input.damaged(format!(
            "{} bytes are not {} of shape {shape:?}, as dataset.yaml has it",
            input.len(),
            dtypes.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or "),
        ))),
    }
}
