//! An operation on several tables orders and updates each of them, not just the first.

use hostgather::{
    Algorithm, DType, GatherOptions, HostTensor, Hyperparameters, Optimizer, Stream, UnifiedTensor,
    WriteOptions,
};

use crate::support::{gpus, on};

#[test]
fn gathers_of_an_optimisers_state_on_other_streams_see_each_step_in_turn() {
    for (gpu, cache_bytes) in gpus().into_iter().take(1).flat_map(|gpu| [(gpu, 0), (gpu, 1000)]) {
        let table = UnifiedTensor::from(HostTensor::zeros(&[4, 1], DType::F32).unwrap());
        let adagrad =
            Optimizer::new(&table, Algorithm::Adagrad, Hyperparameters::new(1.0)).unwrap();
        let (_, sums) = adagrad.state().remove(0);
        sums.cache(gpu, cache_bytes, None).unwrap();
        // Calls that shared an array would be ordered by that.
        let (ids, gradient) = (|| on(gpu, &[2]), on(gpu, &[3f32]));
        let [before, stepping, after] = [(); 3].map(|()| Stream::new(gpu).unwrap());
        let read = |stream| sums.gather_with(&ids(), &GatherOptions::new().stream(stream)).unwrap();

        let old = read(&before);
        adagrad.step_with(&ids(), &gradient, &WriteOptions::new().stream(&stepping)).unwrap();
        let new = read(&after);
        assert_eq!([new, old].map(|rows| rows.to_vec::<f32>().unwrap()), [[9.0], [0.0]]);
    }
}
