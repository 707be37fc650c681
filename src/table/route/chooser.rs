//! Choosing, from the times of earlier calls, whether to order a read and how much of it the CPU takes.
//!
//! There are up to four candidates: ordered or not, with the CPU or without. Each is timed a few
//! times, and then the fastest is used. It is timed now and then, and the others are tried again as
//! often as a small budget allows. Nothing here reads a clock or knows of a device.

#[cfg(test)]
mod modelled;

use smallvec::{SmallVec, smallvec};

use crate::backend::{Plan, Route};

/// A median of this many timings ignores one slow call, like the first, which allocates.
const SAMPLES: usize = 3;
/// The CPU's cores have other work, so they are taken only for this gain in rate.
const CLEAR_GAIN: f64 = 1.2;
/// A time that differs by this factor from the last ones means that the machine has changed.
const SURPRISE: f64 = 1.15;
const SURPRISING_SHARE: f64 = 0.05;
/// The part of the job's time that each of the slower candidates may spend on being tried again.
const RETRY_BUDGET: f64 = 0.005;
/// In calls. Even a retry that is no slower takes cores or multiprocessors.
const LEAST_RETRY_COST: f64 = 0.25;
/// Timing costs the host a few driver calls.
const CALLS_BETWEEN_TIMINGS: u32 = 4;
/// CPU and kernel each keep this share, so both stay timed.
const LEAST_SHARE: f64 = 0.02;

/// What the caller allows the CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CpuShare {
    Fixed(f64),
    /// The share at which CPU and kernel end together.
    Balanced,
    /// That share if it is a clear gain, and otherwise none.
    IfFaster,
}

/// How to run one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Choice {
    pub order: bool,
    pub cpu_share: f64,
}

impl Choice {
    pub(crate) fn as_plan(self) -> Plan {
        let share = Some(self.cpu_share).filter(|&share| share > 0.0);
        let route = Some(if share.is_some() { Route::Split } else { Route::Direct });
        Plan { route, order: Some(self.order), ..Plan::default() }.with_cpu_share(share)
    }
}

/// A call whose times the chooser wants.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trial {
    candidate: usize,
    cpu_share: f64,
}

/// How long the kernel and the CPU each took from the call's start, per id of the call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Times {
    pub kernel: f64,
    pub cpu: f64,
}

pub(crate) struct Chooser(SmallVec<[Candidate; 4]>);

struct Candidate {
    order: bool,
    /// `None` for a balanced share.
    fixed_share: Option<f64>,
    /// What its time is multiplied by before it is compared.
    handicap: f64,
    /// Oldest first.
    recent: SmallVec<[Sample; SAMPLES]>,
    samples_wanted: usize,
    calls_since_timed: u32,
    /// While false, timing it costs no credit: at first, or if the fastest's time jumps.
    is_known: bool,
    /// Its budget for retries; 1 is the fastest's call time.
    credit: f64,
}

/// The best share according to one call, and the time that it would have given.
#[derive(Clone, Copy)]
struct Sample {
    cpu_share: f64,
    time: f64,
}

impl Chooser {
    /// `order` is `None` if either is allowed.
    pub(crate) fn new(order: Option<bool>, cpu: CpuShare) -> Self {
        let shares: &[_] = match cpu {
            CpuShare::Fixed(share) => &[(Some(share), 1.0)],
            CpuShare::Balanced => &[(None, 1.0)],
            CpuShare::IfFaster => &[(Some(0.0), 1.0), (None, CLEAR_GAIN)],
        };
        // Ordered comes first, as a job may make one call: on a large table it costs little.
        let orders = [true, false].into_iter().filter(|&on| order.is_none_or(|only| only == on));
        let candidates = shares.iter().flat_map(|&(fixed_share, handicap)| {
            orders.clone().map(move |order| Candidate {
                order,
                fixed_share,
                handicap,
                recent: SmallVec::new(),
                samples_wanted: SAMPLES,
                calls_since_timed: 0,
                is_known: false,
                credit: 0.0,
            })
        });
        Self(candidates.collect())
    }

    /// The best that is known so far.
    pub(crate) fn best(&self) -> Choice {
        self.0[self.fastest()].choice()
    }

    /// Each candidate that has been timed, with its time.
    pub(crate) fn times(&self) -> impl Iterator<Item = (Choice, f64)> {
        self.0.iter().filter_map(|candidate| Some((candidate.choice(), candidate.time()?)))
    }

    /// Whether every candidate has been timed often enough.
    pub(crate) fn is_settled(&self) -> bool {
        self.0.iter().all(|candidate| candidate.recent.len() == SAMPLES)
    }

    /// How to run the next call. Its times may be [recorded](Self::record) many calls later, or never.
    pub(crate) fn next(&mut self) -> (Choice, Option<Trial>) {
        let fastest = self.fastest();
        let least_time = self.0[fastest].time();
        let cost = |candidate: &Candidate| {
            let excess = candidate.time().zip(least_time).map(|(time, least)| time / least - 1.0);
            excess.unwrap_or(0.0).max(LEAST_RETRY_COST)
        };
        for (index, candidate) in self.0.iter_mut().enumerate() {
            candidate.calls_since_timed = candidate.calls_since_timed.saturating_add(1);
            candidate.credit += if index == fastest { 0.0 } else { RETRY_BUDGET };
        }
        let indices = || 0..self.0.len();
        // Reversed, so that a tie goes to the first.
        let neediest = indices().rev().max_by_key(|&index| self.0[index].samples_wanted);
        let is_due =
            |&index: &usize| index != fastest && self.0[index].credit >= cost(&self.0[index]);
        let wanted = neediest.filter(|&index| self.0[index].samples_wanted > 0);
        let index = wanted.or_else(|| indices().find(is_due)).unwrap_or(fastest);

        let candidate = &mut self.0[index];
        let choice = candidate.choice();
        if index == fastest
            && wanted.is_none()
            && candidate.calls_since_timed < CALLS_BETWEEN_TIMINGS
        {
            return (choice, None);
        }
        if index != fastest && (candidate.is_known || wanted.is_none()) {
            candidate.credit -= cost(candidate);
        }
        candidate.samples_wanted = candidate.samples_wanted.saturating_sub(1);
        candidate.calls_since_timed = 0;
        (choice, Some(Trial { candidate: index, cpu_share: choice.cpu_share }))
    }

    pub(crate) fn record(&mut self, trial: Trial, times: Times) {
        let is_fastest = trial.candidate == self.fastest();
        let candidate = &mut self.0[trial.candidate];
        let sample = match candidate.fixed_share {
            Some(cpu_share) => Sample { cpu_share, time: times.kernel.max(times.cpu) },
            None => balance(trial.cpu_share, times),
        };
        if !sample.time.is_normal() {
            return;
        }
        let mut has_lost_cores = false;
        if let (Some(time), SAMPLES) = (candidate.time(), candidate.recent.len()) {
            let is_off_balance = (sample.cpu_share - trial.cpu_share).abs() > SURPRISING_SHARE;
            // That a slower candidate has become slower still changes no choice.
            let is_worse = is_fastest && sample.time > time * SURPRISE;
            has_lost_cores = is_worse && sample.cpu_share < trial.cpu_share - SURPRISING_SHARE;
            if is_off_balance || is_worse || sample.time < time / SURPRISE {
                candidate.recent.clear();
                candidate.samples_wanted = SAMPLES - 1;
                candidate.is_known = !is_fastest;
            } else {
                candidate.recent.remove(0);
            }
        }
        candidate.recent.push(sample);
        candidate.is_known |= candidate.recent.len() == SAMPLES;
        // The other order would otherwise be tried with its old share, which may now take ten times as long.
        if has_lost_cores {
            for sharing in self.0.iter_mut().filter(|other| other.fixed_share.is_none()) {
                sharing.recent = smallvec![sample];
                sharing.samples_wanted = SAMPLES - 1;
            }
        }
    }

    fn fastest(&self) -> usize {
        let score = |&index: &usize| {
            self.0[index].time().map_or(f64::INFINITY, |time| time * self.0[index].handicap)
        };
        (0..self.0.len())
            .min_by(|a, b| score(a).total_cmp(&score(b)))
            .expect("there is a candidate")
    }
}

impl Candidate {
    fn median(&self, of: impl Fn(&Sample) -> f64) -> Option<f64> {
        let mut values: SmallVec<[f64; SAMPLES]> = self.recent.iter().map(of).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len().checked_sub(1)? / 2).copied()
    }

    fn time(&self) -> Option<f64> {
        self.median(|sample| sample.time)
    }

    fn choice(&self) -> Choice {
        let cpu_share = self.fixed_share.or_else(|| self.median(|sample| sample.cpu_share));
        Choice { order: self.order, cpu_share: cpu_share.unwrap_or(0.5) }
    }
}

/// The share at which the CPU and the kernel would have finished together, at these rates.
///
/// Each slows the other, so this is too hopeful when `cpu_share` was far off. That gets the new
/// share tried, and the next sample corrects it.
fn balance(cpu_share: f64, times: Times) -> Sample {
    let (kernel_alone, cpu_alone) = (times.kernel / (1.0 - cpu_share), times.cpu / cpu_share);
    let cpu_share =
        (kernel_alone / (kernel_alone + cpu_alone)).clamp(LEAST_SHARE, 1.0 - LEAST_SHARE);
    Sample { cpu_share, time: (kernel_alone * (1.0 - cpu_share)).max(cpu_alone * cpu_share) }
}
