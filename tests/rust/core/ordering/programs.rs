//! Random programs of calls that never wait for one another, beside a model on the host.

use hostgather::{
    Array, Device, GatherOptions, HostTensor, Route, Stream, UnifiedTensor, WriteOptions,
};

use crate::support::sim::simulated;
use crate::support::{counting_table, gpus, on};

const ROWS: usize = 24;
const WIDTH: usize = 5;
/// Where the view of the last rows starts.
const TAIL: usize = 16;
const PROGRAMS: u64 = 60;
const CALLS: usize = 25;

struct Program<'a> {
    random: fastrand::Rng,
    streams: &'a [Stream],
    /// Row `i` is `i`, once and `WIDTH` times. Gathers from them make ids and values on a stream.
    sources: &'a [UnifiedTensor; 2],
    /// Tensors over the same memory, each with the row of it that it starts at.
    views: Vec<(UnifiedTensor, usize)>,
    /// What each row of the memory is full of.
    model: Vec<u32>,
    unchecked: Vec<(Array, Vec<u32>)>,
}

impl<'a> Program<'a> {
    fn stream_on(&mut self, gpu: Device) -> &'a Stream {
        let streams: Vec<_> = self.streams.iter().filter(|stream| stream.device() == gpu).collect();
        self.random.choice(streams).unwrap()
    }

    /// Rows of a source that some stream of `gpu` has yet to make, or that are on the host.
    fn made_late(&mut self, source: usize, numbers: &[u32], gpu: Device) -> Array {
        let options = match self.random.u8(..5) {
            0 => GatherOptions::new(),
            _ => GatherOptions::new().device(gpu).stream(self.stream_on(gpu)),
        };
        self.sources[source].gather_with(numbers, &options).unwrap()
    }

    fn call(&mut self) {
        let stream = self.random.choice(self.streams).unwrap();
        let (gpu, view) = (stream.device(), self.random.usize(..self.views.len()));
        let first = self.views[view].1;
        // Few rows, so that calls meet on them.
        let ids = [(); 3].map(|()| (ROWS - first) as u32 - self.random.u32(1..=4));
        let numbers = [(); 3].map(|()| self.random.u32(..100));
        let (late_ids, values) = (self.made_late(0, &ids, gpu), self.made_late(1, &numbers, gpu));
        let (table, rows) = (&self.views[view].0, ids.map(|id| first + id as usize));
        let late_ids = hostgather::ArrayRef::from(&late_ids).reshape(&[3]).unwrap();

        let reading = GatherOptions::new().device(gpu).stream(stream);
        let writing = WriteOptions::new().stream(stream);
        let expected = rows.iter().flat_map(|&row| [self.model[row]; WIDTH]).collect();
        let result = match self.random.u8(..15) {
            kind @ 0..=4 => {
                let adds = kind < 2;
                match kind {
                    0 | 1 => table.index_add_with(late_ids, &values, &writing),
                    2 | 3 => table.write_with(late_ids, &values, &writing),
                    _ => table.write(&ids, &numbers.map(|number| [number; WIDTH]).concat()),
                }
                .unwrap();
                for (row, number) in rows.into_iter().zip(numbers) {
                    self.model[row] = number + if adds { self.model[row] } else { 0 };
                }
                return;
            }
            5 => table.gather(&ids),
            6 => table.gather_with(&ids, &reading.route(Route::Staged)),
            7 => table.gather_with(late_ids, &reading.plan("order=on".parse().unwrap())),
            8 if values.device() == gpu => {
                let mut out = values;
                table.gather_into(late_ids, &mut out, &reading).map(|()| out)
            }
            9 => table.gather_with(&ids, &reading.route(Route::Split)),
            10 => table.gather_with(late_ids, &reading.route(Route::Split)),
            11 => table.gather_with(late_ids, &reading.plan("cpu_share=1".parse().unwrap())),
            _ => table.gather_with(late_ids, &reading),
        };
        // The others go back to the pool under their work.
        if self.random.u8(..4) > 0 {
            self.unchecked.push((result.unwrap(), expected));
        }
    }
}

#[test]
fn calls_take_effect_in_order_when_host_functions_run_as_early_as_they_may() {
    simulated("eager_callbacks=1", calls_on_any_streams_views_and_gpus_take_effect_in_order);
}

#[test]
fn calls_on_any_streams_views_and_gpus_take_effect_in_order() {
    let gpus = gpus();
    let streams = gpus.iter().flat_map(|&gpu| {
        [Stream::default_of(gpu), Stream::new(gpu).unwrap(), Stream::new(gpu).unwrap()]
    });
    let streams: Vec<_> = streams.collect();
    let sources = [1, WIDTH].map(|width| UnifiedTensor::from(counting_table(100, width)));
    for seed in (0..PROGRAMS).filter(|_| !gpus.is_empty()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let memory: HostTensor = counting_table(ROWS as u32, WIDTH);
        let views = [0, 0, TAIL].map(|first| {
            let view = UnifiedTensor::from(memory.slice_rows(first..ROWS).unwrap());
            for &gpu in gpus.iter().filter(|_| random.bool()) {
                view.cache(gpu, 1000, None).unwrap();
            }
            (view, first)
        });
        let mut program = Program {
            random,
            streams: &streams,
            sources: &sources,
            views: views.into(),
            model: (0..ROWS as u32).collect(),
            unchecked: Vec::new(),
        };
        (0..CALLS).for_each(|_| program.call());

        program.random.shuffle(&mut program.unchecked);
        for (rows, expected) in &program.unchecked {
            assert_eq!(&on(Device::CPU, rows).to_vec::<u32>().unwrap(), expected, "seed {seed}");
        }
        let rows = program.views[0].0.gather(&(0..ROWS).collect::<Vec<_>>()).unwrap();
        let firsts: Vec<u32> = rows.to_vec().unwrap().into_iter().step_by(WIDTH).collect();
        assert_eq!(firsts, program.model, "seed {seed}");
    }
}
