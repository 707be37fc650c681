//! Executed PTX instructions for each warp, as the simulator counts them.

use hostgather::{DType, HostTensor, UnifiedTensor};

use super::{GPU, planned};
use crate::support::on;
use crate::support::sim::{counter, simulated};

fn executed(table: &UnifiedTensor, ids: &[usize], plan: &str) -> usize {
    let (ids, before) = (on(GPU, ids), counter("warp_instructions"));
    table.gather_with(&ids, &planned(plan).check(true)).unwrap();
    (counter("warp_instructions") - before) as usize
}

fn zeros(rows: usize, row_bytes: usize) -> UnifiedTensor {
    UnifiedTensor::new(HostTensor::zeros(&[rows, row_bytes], DType::U8).unwrap(), GPU).unwrap()
}

#[test]
fn the_librarys_own_tables_results_and_caches_take_the_aligned_path() {
    // The general path takes over 500.
    const MOST_FOR_2_KIB: usize = 200;
    simulated("", || {
        for row_bytes in [64, 400, 512, 1536, 4096] {
            let table = zeros(64, row_bytes);
            let ids: Vec<_> = (0..(256 << 10) / row_bytes).map(|at| at * 7 % 64).collect();
            for cache_bytes in [0, 33 * row_bytes] {
                table.cache(GPU, cache_bytes, None).unwrap();
                let count = executed(&table, &ids, "order=off,sms=1,threads=64") / 128;
                println!("{row_bytes}-byte rows, a cache of {cache_bytes}: {count} for each 2 KiB");
                assert!(count <= MOST_FOR_2_KIB, "{count} for {row_bytes}-byte rows");
            }
        }
    });
}

#[test]
fn a_batch_without_repeats_is_not_walked_again_to_spread_them() {
    simulated("", || {
        let (table, mut ids) = (zeros(64, 16 << 10), (0..64).collect::<Vec<_>>());
        let plan = "order=on,sms=1,threads=64";
        let distinct = executed(&table, &ids, plan);
        ids[0] = 1;
        let one_repeat = executed(&table, &ids, plan);
        assert!(4 * distinct < 3 * one_repeat, "{distinct} against {one_repeat}");
    });
}
