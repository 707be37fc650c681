use hostgather::{ArrayRef, Element, Flow, KnnOptions, knn_graph};

use crate::support::{assert_refused, gpus, on};

fn edges<T: Element>(x: &[T], width: usize, k: usize, options: &KnnOptions<'_>) -> Vec<i64> {
    let x = ArrayRef::from(x).reshape(&[x.len() / width, width]).unwrap();
    knn_graph(x, k, options).unwrap().to_vec().unwrap()
}

/// Compares every pair.
fn naive(x: &[f64], width: usize, k: usize, batch: &[u8], loops: bool) -> Vec<i64> {
    let rows: Vec<_> = x.chunks(width).collect();
    let (mut sources, mut targets) = (Vec::new(), Vec::new());
    for (point, row) in rows.iter().enumerate() {
        let distance =
            |other: usize| row.iter().zip(rows[other]).map(|(a, b)| (a - b).powi(2)).sum();
        let others =
            (0..rows.len()).filter(|&other| other != point && batch[other] == batch[point]);
        let mut others: Vec<(f64, usize)> = others.map(|other| (distance(other), other)).collect();
        others.sort_by(|a, b| a.partial_cmp(b).unwrap());
        let nearest = loops.then_some(point).into_iter().chain(others.iter().map(|other| other.1));
        sources.extend(nearest.take(k).map(|other| other as i64));
        targets.resize(sources.len(), point as i64);
    }
    [sources, targets].concat()
}

#[test]
fn it_agrees_with_comparing_every_pair() {
    let mut random = fastrand::Rng::with_seed(5);
    let cases = [(0, 2, 3, 1), (1, 1, 3, 1), (33, 1, 40, 1), (500, 2, 6, 1), (400, 3, 0, 2)];
    // On a line, each point has some twenty copies, which is more than can be neighbours.
    let cases = cases.into_iter().chain([(360, 1, 1, 1), (360, 1, 5, 2)]);
    for (rows, width, k, groups) in cases.chain([(200, 19, 35, 2), (150, 3, 4, 40)]) {
        // Small integers make distances exact in either precision, and ties common.
        let x: Vec<f64> = (0..rows * width).map(|_| random.i8(-9..9).into()).collect();
        let narrow: Vec<f32> = x.iter().map(|&value| value as f32).collect();
        let batch: Vec<u8> = (0..rows).map(|_| random.u8(..groups)).collect();
        for loops in [false, true] {
            let options = KnnOptions::new().batch(&batch).loops(loops);
            let expected = naive(&x, width, k, &batch, loops);
            assert_eq!(edges(&x, width, k, &options), expected);
            assert_eq!(edges(&narrow, width, k, &options), expected);
        }
    }
}

#[test]
fn scale_and_offset_do_not_matter() {
    for (scale, offset) in [(1e-30f32, 0.0), (1e30, 0.0), (1.0, 1e7), (f32::from_bits(1), 0.0)] {
        let x = [0.0, 7.0, 9.0, 3.0].map(|x| x * scale + offset);
        assert_eq!(edges(&x, 1, 1, &KnnOptions::new())[..4], [3, 2, 1, 0]);
    }
}

#[test]
fn cosine_compares_directions() {
    let x = [1.0f32, 0.0, 0.0, 0.0, 900.0, 1000.0, -1.0, 0.1];
    let nearest = edges(&x, 2, 3, &KnnOptions::new().cosine(true).flow(Flow::TargetToSource));
    assert_eq!((&nearest[..3], &nearest[12..15]), (&[0, 0, 0][..], &[2, 1, 3][..]));
}

#[test]
fn it_answers_on_the_device_of_the_points() {
    for gpu in gpus() {
        let batch = on(gpu, &[0, 0, 1]);
        let graph = knn_graph(&on(gpu, &[0.0, 1.0, 5.0]), 2, &KnnOptions::new().batch(&batch));
        let graph = graph.unwrap();
        assert_eq!((graph.device(), graph.to_vec::<i64>().unwrap()), (gpu, vec![1, 0, 0, 1]));
    }
}

#[test]
fn bad_points_are_named() {
    let options = KnnOptions::new();
    assert_refused(knn_graph(&[0.0, f32::NAN], 1, &options), "row 1 of x holds NaN");
    assert_refused(knn_graph(&[1, 2], 1, &options), "float32 or float64");
    let cube = ArrayRef::from(&[0.0; 8]).reshape(&[2, 2, 2]).unwrap();
    assert_refused(knn_graph(cube, 1, &options), "not shape [2, 2, 2]");
    assert_refused(knn_graph(&[0.0; 3], 1, &options.batch(&[0, 0])), "batch has 2 values");
    assert_refused("up".parse::<Flow>(), "source_to_target");
}
