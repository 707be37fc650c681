//! Checking that contenders agree, timing them with criterion, and comparing their times.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, SamplingMode};

/// Ours comes first. It takes a batch of ids, and gives its result to the answer.
pub type Contender<'a> = (&'a str, &'a mut dyn FnMut(&[usize], &mut Answer));

/// Keeps a result while answers are checked, and costs nothing while they are timed.
pub struct Answer(Option<Vec<f32>>);

impl Answer {
    pub fn give(&mut self, values: &[f32]) {
        self.give_with(|| values.to_vec());
        black_box(values);
    }

    pub fn give_with(&mut self, values: impl FnOnce() -> Vec<f32>) {
        if let Some(kept) = &mut self.0 {
            *kept = values();
        }
    }

    pub fn is_checked(&self) -> bool {
        self.0.is_some()
    }
}

pub struct Races {
    criterion: Criterion,
    is_measuring: bool,
    /// Every row once, in random order. Batches are cut from it in turn, so none finds its rows in a
    /// cache, and no id repeats within one.
    ids: Vec<usize>,
    next_id: usize,
    /// The lines of the final table.
    report: Vec<(String, String)>,
}

impl Races {
    pub fn new() -> Self {
        let is_measuring = std::env::args().any(|argument| argument == "--bench");
        let mut ids: Vec<_> = (0..if is_measuring { 2_500_000 } else { 5000 }).collect();
        fastrand::Rng::with_seed(2).shuffle(&mut ids);
        let criterion = Criterion::default()
            .sample_size(10)
            .nresamples(2000)
            .warm_up_time(Duration::from_millis(50))
            .measurement_time(Duration::from_millis(200))
            .configure_from_args();
        Self { criterion, is_measuring, ids, next_id: 0, report: Vec::new() }
    }

    /// Ids are below this.
    pub fn rows(&self) -> usize {
        self.ids.len()
    }

    pub fn batch_sizes(&self) -> Vec<usize> {
        if self.is_measuring { vec![40, 2000, 200_000] } else { vec![40] }
    }

    /// Races the contenders on batches of `count` ids.
    pub fn run(&mut self, work: &str, count: usize, contenders: &mut [Contender<'_>]) {
        check(&self.ids[..count], contenders);
        let Self { criterion, ids, next_id, .. } = self;
        let mut group = criterion.benchmark_group(work);
        group.sampling_mode(SamplingMode::Flat);
        let mut medians = Vec::new();
        for (name, call) in contenders {
            let mut seconds = Vec::new();
            group.bench_function(BenchmarkId::new(*name, count), |bencher| {
                bencher.iter_custom(|calls| {
                    let began = Instant::now();
                    for _ in 0..calls {
                        let first = if *next_id + count > ids.len() { 0 } else { *next_id };
                        *next_id = first + count;
                        call(&ids[first..*next_id], &mut Answer(None));
                    }
                    let elapsed = began.elapsed();
                    seconds.push(elapsed.as_secs_f64() / calls as f64);
                    elapsed
                });
            });
            // The earlier ones are criterion's warm-up.
            let mut samples = seconds.split_off(seconds.len().saturating_sub(10));
            samples.sort_by(f64::total_cmp);
            medians.push(samples.get(samples.len() / 2).map(|&median| (*name, median)));
        }
        group.finish();
        if let [Some((_, ours)), peers @ ..] = &medians[..] {
            let ratio = |(name, theirs): &(&str, f64)| format!("{name} {:.2}", theirs / ours);
            let ratios = peers.iter().flatten().map(ratio).collect::<Vec<_>>().join("; ");
            let time = Duration::from_secs_f64(*ours);
            self.report.push((work.into(), format!("{count} | {time:.1?} | {ratios}")));
        }
    }

    pub fn finish(mut self) {
        self.criterion.final_summary();
        if self.is_measuring {
            println!("| Work | Ids | Time | Times as fast as |\n|---|--:|--:|---|");
            self.report.sort_by(|one, other| one.0.cmp(&other.0));
            self.report.iter().for_each(|(work, figures)| println!("| {work} | {figures} |"));
        }
    }
}

fn check(ids: &[usize], contenders: &mut [Contender<'_>]) {
    let mut answers = contenders.iter_mut().map(|(name, call)| {
        let mut answer = Answer(Some(Vec::new()));
        call(ids, &mut answer);
        (name, answer.0.unwrap())
    });
    let (_, ours) = answers.next().unwrap();
    assert!(!ours.is_empty());
    for (name, theirs) in answers {
        let is_close = |(ours, theirs): (&f32, &f32)| (ours - theirs).abs() < 1e-4;
        let agrees = ours.len() == theirs.len() && ours.iter().zip(&theirs).all(is_close);
        assert!(agrees, "{name} disagrees with hostgather");
    }
}
