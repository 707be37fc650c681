//! What pooled gathers and steps cost a GPU, and pooling in a graph.

use hostgather::{
    Algorithm, Array, Bags, DType, GatherOptions, HostTensor, Hyperparameters, Optimizer, Pooling,
    Route, Stream, UnifiedTensor, WriteOptions,
};

use super::GPU;
use crate::support::driver::{Graph, make_current};
use crate::support::process::isolated;
use crate::support::sim::{counter, simulated, take_trace};
use crate::support::{assert_refused, gpus, on};

fn zeros(rows: usize, width: usize) -> UnifiedTensor {
    UnifiedTensor::new(HostTensor::zeros(&[rows, width], DType::F32).unwrap(), GPU).unwrap()
}

#[test]
fn a_pooled_gather_is_captured_and_replays_with_new_offsets() {
    isolated(&[], || {
        let Some(&gpu) = gpus().first() else { return };
        make_current(gpu);
        let stream = Stream::new(gpu).unwrap();
        let options = GatherOptions::new().stream(&stream);
        let table = HostTensor::from_vec(vec![1f32, 2., 4., 8.], &[4]).unwrap();
        let table = UnifiedTensor::new(table, gpu).unwrap();
        let numbers = UnifiedTensor::from(HostTensor::from_vec((0..9u32).collect(), &[9]).unwrap());
        let (ids, mut offsets, mut out) =
            (on(gpu, &[0, 1, 3]), on(gpu, &[0u32; 2]), on(gpu, &[0f32; 2]));
        Stream::default_of(gpu).synchronize().unwrap();
        let graph = Graph::capture(&stream, || {
            table
                .gather_pooled_into(&Bags::new(&ids).offsets(&offsets), &mut out, &options)
                .unwrap();
        });
        let mut replay = |second: u32| {
            numbers.gather_into(&[0, second], &mut offsets, &options).unwrap();
            // SAFETY: the table and the arrays outlive the wait that follows.
            unsafe { graph.launch(&stream) };
            table.synchronize().map(|()| out.to_vec::<f32>().unwrap())
        };
        assert_eq!(replay(2).unwrap(), [3., 8.]);
        assert_refused(replay(4), "offset 1 is wrong");
        assert_eq!(replay(1).unwrap(), [1., 10.]);
        table.close().unwrap();
    });
}

#[test]
fn pooling_asks_for_the_lines_that_a_gather_does() {
    simulated("trace=1", || {
        let (ids, offsets) = (on(GPU, &[3, 120, 50, 311, 222]), on(GPU, &[0, 2]));
        // Rows of more than 512 bytes are read in stretches, which may meet inside a line.
        for (width, most_extra_lines) in
            [(3, 0), (47, 0), (100, 0), (128, 0), (512, 0), (602, 5 * 4)]
        {
            let table = zeros(400, width);
            let lines = |read: &dyn Fn() -> hostgather::Result<Array>| {
                read().and_then(|_| table.synchronize()).unwrap();
                take_trace().len()
            };
            let gathered = lines(&|| table.gather(&ids));
            let pooled = lines(&|| {
                table.gather_pooled(&Bags::new(&ids).offsets(&offsets), &GatherOptions::new())
            });
            assert!(
                gathered >= 5 && (gathered..=gathered + most_extra_lines).contains(&pooled),
                "{width}: {pooled}"
            );
        }
    });
}

#[test]
fn a_step_reads_each_row_and_its_state_once_and_never_makes_the_host_wait() {
    simulated("trace=1", || {
        let (ids, offsets) = (on(GPU, &[3, 9, 3, 3, 9, 20]), on(GPU, &[0, 4]));
        let (bags, gradients) =
            (Bags::new(&ids).offsets(&offsets).mode(Pooling::Mean), on(GPU, &[1f32; 2 * 256]));
        for (algorithm, lines_a_row) in
            [(Algorithm::Sgd, 8), (Algorithm::RowwiseAdagrad, 9), (Algorithm::Adam, 24)]
        {
            let optimizer =
                Optimizer::new(&zeros(40, 256), algorithm, Hyperparameters::new(0.1)).unwrap();
            let step = || {
                optimizer.step_pooled(&bags, &gradients, &WriteOptions::new().route(Route::Direct))
            };
            // The first maps the state.
            step().and_then(|()| optimizer.flush()).unwrap();
            take_trace();
            let waits = counter("blocking_calls");
            (0..2).for_each(|_| step().unwrap());
            assert_eq!(counter("blocking_calls"), waits);
            optimizer.flush().unwrap();
            assert_eq!(take_trace().len(), 2 * 3 * lines_a_row, "{algorithm}");
        }
    });
}
