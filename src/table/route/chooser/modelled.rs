//! The chooser on modelled machines. The constants are near the simulator's, and a test holds the
//! model to figures from real cards. No result here is a measurement.

use std::collections::VecDeque;

use super::*;

const GIB: f64 = (1u64 << 30) as f64;
const IDS: f64 = 200_000.0;
/// Each width, with the 128-byte lines that a row touches on average.
const WIDTHS: [(f64, f64); 5] =
    [(47.0, 1.39), (188.0, 2.38), (400.0, 4.0), (512.0, 4.0), (4096.0, 32.0)];
const SETTLING_CALLS: usize = 36;
const SEEDS: u64 = 10;

/// Times are in nanoseconds, so rates are in GB/s.
#[derive(Clone, Copy, Debug)]
struct Machine {
    table_bytes: f64,
    row_bytes: f64,
    lines: f64,
    miss_ns: f64,
    cores: f64,
}

fn h100(gib: f64) -> impl Iterator<Item = Machine> {
    WIDTHS.into_iter().map(move |(row_bytes, lines)| Machine {
        table_bytes: gib * GIB,
        row_bytes,
        lines,
        miss_ns: 30.0,
        cores: 16.0,
    })
}

/// Two cores, which other work has half of the time.
fn with_busy_cores(machine: Machine) -> Machine {
    Machine { cores: 1.0, ..machine }
}

impl Machine {
    /// For kernel and CPU: the fixed cost, the time alone after it, and the link's part of that.
    fn demands(self, Choice { order, cpu_share }: Choice) -> [(f64, f64, f64); 2] {
        let (kernel_ids, cpu_ids) = (IDS * (1.0 - cpu_share), IDS * cpu_share);
        let spans = self.table_bytes / 65_536.0;
        let touched = if order { spans * -(-kernel_ids / spans).exp_m1() } else { kernel_ids };
        let translation = touched * (1.0 - 8192.0 / spans).max(0.0) * self.miss_ns;
        let requests = kernel_ids * (self.row_bytes / 51.0).max(self.lines * 2.1);
        let launches = if order { 24_000.0 + 0.3 * kernel_ids } else { 4000.0 };
        let copy = cpu_ids * self.row_bytes / 51.0;
        let fill = cpu_ids * (2.6 + self.row_bytes / 46.0) * 16.0 / self.cores;
        // A kernel that waits for translation also holds up the copies beside it.
        let link = requests.max(0.6 * translation);
        let first_piece = if cpu_share > 0.0 { 80_000.0 } else { 0.0 };
        [(launches, translation.max(requests), link), (first_piece, fill.max(copy), copy)]
    }

    /// If kernel and CPU want more than the whole link, both slow down until one finishes.
    fn times(self, choice: Choice) -> Times {
        let [kernel, cpu] = self.demands(choice);
        let wanted = |(_, time, link): (f64, f64, f64)| link / time.max(1.0);
        let delay = kernel.1.min(cpu.1) * (wanted(kernel) + wanted(cpu) - 1.0).max(0.0);
        let end = |(fixed, time, _): (f64, f64, f64)| (fixed + time + delay) / IDS;
        Times { kernel: end(kernel), cpu: end(cpu) }
    }

    fn time(self, choice: Choice) -> f64 {
        let times = self.times(choice);
        times.kernel.max(times.cpu)
    }

    /// The least time of any fixed choice with at most so many hundredths for the CPU.
    fn least_time(self, most_hundredths: u32) -> f64 {
        let choices = (0..=most_hundredths).flat_map(|hundredths| {
            [false, true].map(|order| Choice { order, cpu_share: f64::from(hundredths) / 100.0 })
        });
        choices.map(|choice| self.time(choice)).fold(f64::INFINITY, f64::min)
    }
}

/// A run whose times come four calls late, and are off by up to 5% or now and then by far more.
struct Training {
    chooser: Chooser,
    late: VecDeque<Option<(Trial, Times)>>,
    random: fastrand::Rng,
}

impl Training {
    fn new(seed: u64) -> Self {
        let (late, random) = (vec![None; 4].into(), fastrand::Rng::with_seed(seed));
        Self { chooser: Chooser::new(None, CpuShare::IfFaster), late, random }
    }

    fn run(&mut self, machine: Machine, calls: usize) -> Vec<Choice> {
        let call = |_| {
            let (choice, trial) = self.chooser.next();
            let Times { kernel, cpu } = machine.times(choice);
            let hiccup = if self.random.u8(..100) == 0 { 3.0 } else { 1.0 };
            let mut noise = || hiccup * (0.95 + 0.1 * self.random.f64());
            let times = Times { kernel: kernel * noise(), cpu: cpu * noise() };
            self.late.push_back(trial.map(|trial| (trial, times)));
            if let Some((trial, times)) = self.late.pop_front().flatten() {
                self.chooser.record(trial, times);
            }
            choice
        };
        (0..calls).map(call).collect()
    }

    /// The next calls, retries included, are within a tenth of the best fixed choice. Where the CPU
    /// is no clear gain, that is the best without it.
    #[track_caller]
    fn assert_near_the_best(&mut self, machine: Machine) {
        let (best, direct) = (machine.least_time(100), machine.least_time(0));
        let goal = if direct / best > 1.05 * CLEAR_GAIN { best } else { direct };
        let choices = self.run(machine, 200);
        let mean = choices.iter().map(|&choice| machine.time(choice)).sum::<f64>() / 200.0;
        assert!(mean < 1.1 * goal, "{mean} against {goal} on {machine:?}");
        let with_cpu = choices.iter().filter(|choice| choice.cpu_share > 0.0).count();
        assert!(direct / best > 1.1 || with_cpu <= 20, "{with_cpu} took cores on {machine:?}");
    }
}

fn with_seeds(machines: impl Iterator<Item = Machine>) -> impl Iterator<Item = (Machine, u64)> {
    machines.flat_map(|machine| (0..SEEDS).map(move |seed| (machine, seed)))
}

fn assert_settles(machines: impl Iterator<Item = Machine>) {
    for (machine, seed) in with_seeds(machines) {
        let mut training = Training::new(seed);
        training.run(machine, SETTLING_CALLS);
        training.assert_near_the_best(machine);
    }
}

#[test]
fn the_model_gives_the_measured_figures_within_a_quarter() {
    let [direct, ordered, staged] = [(false, 0.0), (true, 0.0), (false, 1.0)];
    let measured = [
        (0.4, direct, [17.0, 36.1, 44.0, 48.0, 50.8].map(Some)),
        (8.0, direct, [None, Some(6.7), None, Some(16.4), None]),
        (8.0, ordered, [None, Some(12.9), None, Some(35.7), None]),
        (8.0, staged, [None, Some(25.6), None, Some(33.3), None]),
        (64.0, direct, [1.33, 5.11, 10.7, 13.8, 50.9].map(Some)),
        (64.0, ordered, [Some(1.87), Some(6.69), Some(14.1), Some(18.3), None]),
        // These are of an H200, and the others of an H100.
        (32.0, (false, 0.7), [Some(4.70), Some(17.0), None, Some(38.1), None]),
        (32.0, (false, 0.9), [Some(11.6), Some(27.4), None, Some(36.8), None]),
        (32.0, (false, 1.0), [Some(12.3), Some(26.2), None, Some(35.7), None]),
    ];
    for (gib, (order, cpu_share), rates) in measured {
        for (machine, rate) in h100(gib).zip(rates).filter_map(|(m, rate)| Some((m, rate?))) {
            let modelled = machine.row_bytes / machine.time(Choice { order, cpu_share });
            assert!((modelled / rate - 1.0).abs() < 0.26, "{modelled} for {rate} on {machine:?}");
        }
    }
}

#[test]
fn it_settles_near_the_best_share_on_an_h100() {
    assert_settles([0.4, 8.0, 64.0].into_iter().flat_map(h100));
}

#[test]
fn it_settles_near_the_best_share_where_translation_is_free() {
    assert_settles(h100(64.0).map(|machine| Machine { miss_ns: 0.0, ..machine }));
}

#[test]
fn it_settles_near_the_best_share_on_two_busy_cores() {
    assert_settles([0.4, 8.0, 64.0].into_iter().flat_map(h100).map(with_busy_cores));
}

#[test]
fn it_follows_when_the_cores_are_taken_and_given_back() {
    for (idle, seed) in with_seeds([8.0, 64.0].into_iter().flat_map(h100)) {
        let mut training = Training::new(seed);
        training.run(idle, 100);
        // A loss shows in the calls themselves. A gain may have to wait for a retry.
        for (machine, calls) in [(with_busy_cores(idle), SETTLING_CALLS), (idle, 100)] {
            training.run(machine, calls);
            training.assert_near_the_best(machine);
        }
    }
}

#[test]
fn trying_again_costs_under_two_percent() {
    let machines = [0.4, 8.0, 64.0].into_iter().flat_map(h100);
    for machine in machines.flat_map(|machine| [machine, with_busy_cores(machine)]) {
        let mut chooser = Chooser::new(None, CpuShare::IfFaster);
        let (mut spent, mut in_all, mut retries) = (0.0, 0.0, 0);
        for call in 0..10_000 {
            let (best, (choice, trial)) = (chooser.best(), chooser.next());
            trial.into_iter().for_each(|trial| chooser.record(trial, machine.times(choice)));
            if call >= SETTLING_CALLS {
                spent += (machine.time(choice) - machine.time(best)).max(0.0);
                in_all += machine.time(choice);
                retries += u32::from(choice != best);
            }
        }
        assert!(retries > 0 && spent < 0.02 * in_all, "{} on {machine:?}", spent / in_all);
    }
}

#[test]
fn what_the_caller_fixes_is_kept_and_lost_times_do_no_harm() {
    let mut chooser = Chooser::new(Some(false), CpuShare::Balanced);
    for times in [0.0, f64::NAN, f64::INFINITY].map(|time| Times { kernel: time, cpu: time }) {
        let (choice, trial) = chooser.next();
        assert_eq!(choice, Choice { order: false, cpu_share: 0.5 });
        chooser.record(trial.unwrap(), times);
    }
    let mut unanswered = Chooser::new(None, CpuShare::IfFaster);
    let with_cpu = (0..1000).filter(|_| unanswered.next().0.cpu_share > 0.0).count();
    assert!(with_cpu < 50 && unanswered.best().cpu_share == 0.0, "{with_cpu}");
}
