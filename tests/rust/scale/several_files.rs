//! One table over several files, on every route.

use hostgather::{Backing, GatherOptions, Residency, Route};

use crate::Table;
use crate::support::{bytes_of, gpus};

#[test]
fn rows_of_any_width_come_from_the_right_file() {
    for row_bytes in [1, 3, 64, 400, 4097, 70_000] {
        let shards = [7, 1, 0, 30, 2].map(|rows| Table::new(rows, row_bytes));
        let (paths, ids) =
            (shards.each_ref().map(Table::path), (0..40).rev().collect::<Vec<i64>>());
        let all = shards.each_ref().map(|shard| &shard.bytes[..]).concat();
        let expected = all.rchunks(row_bytes).collect::<Vec<_>>().concat();
        for residency in [Residency::Auto, Residency::Map, Residency::Disk] {
            let table = hostgather::open_shards(&paths, &shards[0].options(residency)).unwrap();
            assert!(bytes_of(&table.gather(&ids).unwrap()) == expected, "{row_bytes} {residency}");
            assert_ne!(table.info().backing, Backing::Allocated);
            for gpu in gpus().into_iter().take(usize::from(row_bytes == 400)) {
                let rows = table.gather_with(&ids, &GatherOptions::new().device(gpu)).unwrap();
                assert!(bytes_of(&rows) == expected);
                let route =
                    if residency == Residency::Auto { Route::Direct } else { Route::Staged };
                assert_eq!(table.info().mappings[0].route, route);
            }
        }
    }
}
