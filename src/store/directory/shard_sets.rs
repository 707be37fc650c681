//! What the names of shards say: the split and the partition of each, and how many there should be.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::data_set::{DataSet, Member};
use super::file_name;
use super::manifests::unescape;
use crate::format::{Container, PartitionValues, Partitions, ReadOptions};
use crate::store::describe;
use crate::store::shards::container_of;
use crate::{Error, Result};

const SPLIT_WORDS: [&str; 9] =
    ["train", "training", "validation", "valid", "val", "dev", "eval", "test", "testing"];

/// What Hive, Spark and pyarrow call the folder of a null.
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

pub(super) type Shard = (PathBuf, PartitionValues);

/// A name such as `train-00002-of-00005.parquet`.
struct Numbered {
    set: String,
    number: usize,
    count: usize,
}

impl Numbered {
    fn of(file: &Path) -> Option<Self> {
        let name = file_name(file);
        let (before, after) = name.rsplit_once("-of-").or(name.rsplit_once("_of_"))?;
        let set = before.trim_end_matches(|c: char| c.is_ascii_digit());
        let count = after.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        let number = before[set.len()..].parse().ok()?;
        Some(Self { set: set.trim_end_matches(['-', '_', '.']).into(), number, count })
    }
}

fn split_word_in(file: &Path) -> Option<String> {
    let name = file_name(file).to_lowercase();
    name.split(|c: char| !c.is_alphabetic())
        .rfind(|word| SPLIT_WORDS.contains(word))
        .map(Into::into)
}

/// The split or the numbered set that a shard belongs to, or "" if its name gives none.
fn split_of(file: &Path) -> String {
    Numbered::of(file).map(|shard| shard.set).or_else(|| split_word_in(file)).unwrap_or_default()
}

/// The shards of each split, in the order given. A folder such as `train` names the split of
/// shards whose own names give none.
pub(crate) fn splits(shards: &[PathBuf]) -> BTreeMap<String, Vec<PathBuf>> {
    let has_one_folder = shards.windows(2).all(|pair| pair[0].parent() == pair[1].parent());
    let has_one_set = shards.windows(2).all(|pair| split_of(&pair[0]) == split_of(&pair[1]));
    let mut splits = BTreeMap::<_, Vec<_>>::new();
    for shard in shards {
        let folder = shard.parent().map(file_name).unwrap_or_default().to_lowercase();
        let is_named_by_folder = !has_one_folder
            && SPLIT_WORDS.contains(&folder.as_str())
            && split_word_in(shard).is_none();
        let split = match split_of(shard) {
            own if !is_named_by_folder => own,
            own if has_one_set || own.is_empty() => folder,
            own => format!("{folder}/{own}"),
        };
        splits.entry(split).or_default().push(shard.clone());
    }
    splits
}

/// Fails unless each set of shards that states its count has just that many, from 0 or from 1.
pub(crate) fn check_complete(folder: &Path, shards: &[PathBuf]) -> Result<()> {
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    for (file, shard) in shards.iter().filter_map(|file| Some((file, Numbered::of(file)?))) {
        sets.entry((file.parent(), shard.set)).or_default().push((shard.number, shard.count, file));
    }
    for mut set in sets.into_values() {
        set.sort();
        let (lowest, count, file) = set[0];
        let first = lowest.min(1);
        let is_stray =
            |pair: &&[(usize, usize, &PathBuf)]| pair[0].0 == pair[1].0 || pair[1].1 != count;
        let reason = if let Some([one, other]) = set.windows(2).find(is_stray) {
            let (one, other) = (file_name(one.2), file_name(other.2));
            format!("{one:?} and {other:?} are not of one set; remove the older shards")
        } else if set.iter().map(|shard| shard.0).eq(first..first.saturating_add(count)) {
            continue;
        } else {
            let (name, found) = (file_name(file), set.len());
            format!(
                "shards are missing: {name:?} is one of {count}, but there are {found}; to read \
                 only those, open them as a list, or import them with --partial (partial in \
                 import_all)"
            )
        };
        return Err(Error::format(folder, reason));
    }
    Ok(())
}

/// A shard, with the values of the `key=value` folders between `root` and it.
pub(super) fn with_partition(root: &Path, file: PathBuf) -> Shard {
    let folders = file.strip_prefix(root).ok().and_then(Path::parent).into_iter().flatten();
    let pairs = folders.filter_map(|folder| folder.to_str()?.split_once('='));
    let value = |text: &str| (text != NULL_PARTITION).then(|| unescape(text));
    let values = pairs.map(|(name, text)| (unescape(name), value(text))).collect();
    (file, values)
}

/// Shards that the caller listed. Their partitions are the folders in which they differ.
pub(crate) fn join(
    folder: &Path,
    shards: &[PathBuf],
    options: &ReadOptions,
) -> Result<Box<dyn Container>> {
    let is_root = |above: &&Path| shards.iter().all(|shard| shard.starts_with(above));
    let root = folder.ancestors().find(is_root).unwrap_or(Path::new(""));
    let shards = shards.iter().map(|shard| with_partition(root, shard.clone()));
    join_partitions(folder, shards.collect(), options)
}

/// The shards as one table, or as a table for each split if their names show several.
pub(super) fn join_partitions(
    folder: &Path,
    mut shards: Vec<Shard>,
    options: &ReadOptions,
) -> Result<Box<dyn Container>> {
    let is_split = |(name, _): &mut (String, _)| name.eq_ignore_ascii_case("split");
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    for (path, values) in &mut shards {
        let split = values.extract_if(.., is_split).last().and_then(|(_, split)| split);
        partitions.entry(split).or_default().push(path.clone());
    }
    let mut sets = BTreeMap::new();
    for (split, paths) in partitions {
        sets.append(
            &mut split.map_or_else(|| splits(&paths), |split| [(split, paths.clone())].into()),
        );
    }
    let partitions = Some(Arc::new(Partitions::new(shards)));
    let options = ReadOptions { partitions, ..options.clone() };
    let open = |(name, shards): (String, Vec<_>)| Ok((name, container_of(&shards, &options)?));
    let mut sets = sets.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    if sets.len() == 1 { Ok(sets.remove(0).1) } else { by_split(folder, sets) }
}

/// Names each table `SPLIT/KEY`.
pub(super) fn by_split(
    folder: &Path,
    splits: Vec<(String, Box<dyn Container>)>,
) -> Result<Box<dyn Container>> {
    let mut members = Vec::new();
    for (split, container) in splits {
        let container: Arc<dyn Container> = container.into();
        members.extend(container.keys().into_iter().map(|key| {
            let name = if split.is_empty() { key.clone() } else { format!("{split}/{key}") };
            let container = Arc::clone(&container);
            Member::new(name, move |options| describe(&*container, &options.with_key(&key)))
        }));
    }
    DataSet::of(folder, "splits", members)
}
