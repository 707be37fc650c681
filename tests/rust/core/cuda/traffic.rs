//! What the kernel asks of the link, as the simulator counts it.

use std::collections::BTreeMap;

use hostgather::{DType, GatherOptions, HostTensor, UnifiedTensor};

use super::GPU;
use crate::support::sim::{simulated, take_trace};
use crate::support::{layout, on};

const LINE: usize = 128;
const SECTOR: usize = 32;

/// The lines that `bytes` touches, each with the mask of its sectors that it touches.
fn lines_of(bytes: std::ops::Range<usize>) -> BTreeMap<usize, usize> {
    let mut lines = BTreeMap::new();
    for sector in bytes.start / SECTOR..bytes.end.div_ceil(SECTOR) {
        *lines.entry(sector * SECTOR / LINE * LINE).or_default() |= 1 << (sector % 4);
    }
    lines
}

#[test]
fn each_line_of_a_row_is_requested_once_and_no_sector_outside_it() {
    simulated("trace=1", || {
        let storage = HostTensor::zeros(&[1 << 20], DType::U8).unwrap();
        let _pin = UnifiedTensor::new(storage.clone(), GPU).unwrap();
        // Far enough apart to share no line, and away from the table's first and last word.
        let ids = [9usize, 18, 27, 36, 45, 54, 63, 72];
        let on_gpu = on(GPU, &ids);
        let plans = ["auto", "lanes=1", "lanes=8,loads=8", "lanes=16,threads=32,sms=1", "lanes=32"];
        for width in (32..=160).chain(490..=530).chain([188, 400, 1536, 2408, 4096, 5732]) {
            for (misalignment, plan) in
                [0, 16, 64, 101, 127].into_iter().zip(plans.iter().cycle().skip(width))
            {
                let view = storage.view(misalignment, layout(&[80, width], DType::U8)).unwrap();
                let start = view.as_ptr().addr();
                let options = GatherOptions::new().plan(plan.parse().unwrap()).check(true);
                UnifiedTensor::from(view).gather_with(&on_gpu, &options).unwrap();

                let reads = take_trace();
                assert!(reads.iter().all(|read| read.width == 16));
                let mut requested: Vec<_> =
                    reads.iter().map(|read| (read.line, read.sectors)).collect();
                requested.sort();
                let rows = ids.iter().map(|id| start + id * width..start + (id + 1) * width);
                let needed: Vec<_> = rows.flat_map(lines_of).collect();
                assert_eq!(requested, needed, "{width} bytes at {misalignment}, {plan}");
            }
        }
    });
}

#[test]
fn only_a_word_that_crosses_the_tables_ends_takes_narrower_loads() {
    simulated("trace=1", || {
        let view = HostTensor::zeros(&[4096], DType::U8)
            .unwrap()
            .view(5, layout(&[2, 188], DType::U8))
            .unwrap();
        let start = view.as_ptr().addr();
        UnifiedTensor::from(view)
            .gather_with(&on(GPU, &[0, 1]), &GatherOptions::new().check(true))
            .unwrap();
        let narrow: Vec<_> = take_trace().into_iter().filter(|read| read.width < 16).collect();
        let in_line =
            |line| narrow.iter().filter(|read| read.line == start - 5 + line * LINE).count();
        assert_eq!([in_line(0), in_line(2), narrow.len()], [11, 13, 24]);
    });
}
