//! Hugging Face's model folders: one safetensors file, or several and an index of their tensors.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::data_set::{Archives, Member};
use super::files;
use super::manifests::{listed_file, read_json};
use crate::error::list;
use crate::format::ReadOptions;
use crate::{Error, Result};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

/// Whether the folder has a model under the usual names.
pub(super) fn is_in(folder: &Path) -> bool {
    folder.join(INDEX).exists() || folder.join(WEIGHTS).exists()
}

/// The tensors of the folder's model, if it has one under any name.
pub(super) fn members(folder: &Path) -> Result<Vec<Member>> {
    let archives = Archives::default();
    // Saving one file over shards leaves their index behind.
    let whole = |index: &Path| index.with_extension("").with_extension("");
    let index = only_file(folder, INDEX, ".safetensors.index.json")?;
    if let Some(index) = index.clone().filter(|index| !whole(index).exists()) {
        let member = |(name, file): (String, String)| {
            Ok(archives.member(name.clone(), listed_file(&index, folder, &file)?, name))
        };
        return read_json::<Index>(&index)?.weight_map.into_iter().map(member).collect();
    }
    let file = match index {
        Some(index) => Some(whole(&index)),
        None => only_file(folder, WEIGHTS, ".safetensors")?,
    };
    let Some(file) = file else {
        if folder.join("pytorch_model.bin").exists()
            || folder.join("pytorch_model.bin.index.json").exists()
        {
            let reason = "its weights are torch's pickles, which are never loaded; save the model \
                          again as safetensors";
            return Err(Error::format(folder, reason));
        }
        return Ok(Vec::new());
    };
    super::shard_sets::check_complete(folder, std::slice::from_ref(&file))?;
    let names = archives.open(&file, &ReadOptions::default())?.keys();
    Ok(names.into_iter().map(|name| archives.member(name.clone(), file.clone(), name)).collect())
}

/// The file of the `usual` name, or else the only one with that ending.
fn only_file(folder: &Path, usual: &str, ending: &str) -> Result<Option<PathBuf>> {
    if folder.join(usual).exists() {
        return Ok(Some(folder.join(usual)));
    }
    let mut found = files(folder, &[ending], 0, &|_| false)?;
    if found.len() > 1 {
        let names: Vec<_> = found.iter().map(|file| super::file_name(file)).collect();
        let reason = format!(
            "it has no {INDEX} to say what these are; open one, or a list of them to join their \
             rows: {}",
            list(&names)
        );
        return Err(Error::format(folder, reason));
    }
    Ok(found.pop())
}
