//! What people call the columns of an edge list.

const SOURCES: &[&str] = &["source", "src", "from", "head", "subject", "start", "h", "s", "u"];
const RELATIONS: &[&str] =
    &["relation", "rel", "predicate", "type", "edgetype", "etype", "relationship", "r", "p"];
const TARGETS: &[&str] =
    &["target", "dst", "dest", "destination", "to", "tail", "object", "end", "t", "o", "v"];
const OTHERS: &[&str] =
    &["user", "item", "movie", "weight", "rating", "label", "time", "timestamp", "date"];

/// The name without what only decorates it: "# FromNodeId" is "from".
fn bare(name: &str) -> String {
    let name: String = name.chars().filter(|c| !" _-:#%".contains(*c)).collect();
    let name = name.to_lowercase();
    let endings = ["id", "name", "node", "entity"];
    endings.iter().fold(&*name, |name, ending| name.strip_suffix(ending).unwrap_or(name)).into()
}

/// Whether `cells` are all usual names of columns, or name a source and a target. Letters count
/// only as whole sets, since an edge from "s" to "t" is as likely.
pub(super) fn are_usual(cells: &[String]) -> bool {
    let names: Vec<_> = cells.iter().map(|cell| bare(cell)).collect();
    let is_word = |name: &String| {
        let mut usual = [SOURCES, RELATIONS, TARGETS, OTHERS].into_iter().flatten();
        name.len() > 1 && usual.any(|usual| usual == name)
    };
    let names_ends =
        edge_columns(cells).is_some_and(|ends| ends.iter().all(|&at| is_word(&names[at])));
    names_ends
        || names.iter().all(is_word)
        || ["h r t", "h t r", "s p o"].contains(&&*names.join(" "))
}

/// The places of the source, the relation if there is one, and the target, if the names tell.
pub(crate) fn edge_columns(header: &[String]) -> Option<Vec<usize>> {
    let places = |names: &[&str]| -> Vec<usize> {
        (0..header.len()).filter(|&at| names.contains(&&*bare(&header[at]))).collect()
    };
    let (sources, relations, targets) = (places(SOURCES), places(RELATIONS), places(TARGETS));
    let is_clear = sources.len() == 1 && targets.len() == 1 && relations.len() <= 1;
    is_clear.then(|| [sources, relations, targets].concat())
}
