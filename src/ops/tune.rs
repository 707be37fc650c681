//! Tuning up front: timing the routes that a job's calls would measure over time, and launch
//! settings too.

use std::time::Duration;

use crate::backend::{ArrayRef, Device, Operation, Plan, Stream};
use crate::error::invalid;
use crate::os::clock::median_time;
use crate::os::stop;
use crate::submit::GatherOptions;
use crate::table::UnifiedTensor;
use crate::table::device_state::DeviceState;
use crate::table::route::chooser::Choice;
use crate::{Result, Route};

const TIME_FOR_A_PLAN: Duration = Duration::from_millis(30);
/// Twice the calls that the chooser needs to settle on a batch that can be split.
const MOST_CALLS_TO_SETTLE: usize = 24;

/// What [`UnifiedTensor::tune`] measured.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// The plan that the table now uses: the fastest, except that the CPU gets a share only if that
    /// is faster by a fifth.
    pub plan: Plan,
    /// Every plan that was tried, in order, with the median time of a gather.
    pub trials: Vec<(Plan, Duration)>,
}

impl UnifiedTensor {
    /// Times plans for gathering `ids`, which should be a typical batch, and keeps the fastest for
    /// the device that the rows go to: that of `options`, else of the ids, else of the tensor.
    ///
    /// It measures ordering and the [split route](Route::Split) as the default does, but for a batch of
    /// any size and wherever the ids are. Then it tries the number of multiprocessors and the loads in
    /// flight, all within what `options` fix. The fastest on an idle GPU may take all of it;
    /// to leave room for training, give [`max_sms`](GatherOptions::max_sms). Its gathers count in
    /// [`stats`](Self::stats).
    ///
    /// ```no_run
    /// use hostgather::{DType, GatherOptions, HostTensor, UnifiedTensor};
    ///
    /// let gpu = "cuda:0".parse()?;
    /// let table = UnifiedTensor::new(HostTensor::zeros(&[1 << 20, 128], DType::F32)?, gpu)?;
    /// let ids: Vec<i64> = (0..1 << 20).step_by(7).collect();
    /// let tuning = table.tune(&ids, &GatherOptions::new().max_sms(16))?;
    /// assert_eq!(table.plan(gpu), tuning.plan);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if the rows would go to the CPU or there
    /// are no ids, and those of [`gather_with`](Self::gather_with). The plan then stays as it was.
    pub fn tune<'a>(
        &self,
        ids: impl Into<ArrayRef<'a>>,
        options: &GatherOptions,
    ) -> Result<Tuning> {
        let ids = ids.into();
        let device = options
            .device
            .or(ids.view.place.on_device().map(|place| place.device))
            .unwrap_or(self.device());
        if device.is_cpu() {
            return Err(invalid!("plans are for devices, and the CPU route has none to tune"));
        }
        if ids.view.len() == 0 {
            return Err(invalid!("tuning needs a typical batch of ids, not an empty one"));
        }
        let state = self.state_on(device)?;
        let is_direct = state.mapped_for(Operation::Gather, options.route)?.is_some();
        let fixed = options.plan_within_budget(Plan::default())?;
        let fixed = Plan { route: options.route.or(fixed.route), ..fixed };
        let options = options.clone().device(device).check(true).tuning();
        let mut tuner = Tuner { table: self, state: &state, ids, options, trials: Vec::new() };

        let previous = state.plan();
        let outcome = match is_direct && fixed.route != Some(Route::Staged) {
            true => tuner.search(fixed),
            false => tuner.try_plan(Plan { route: Some(Route::Staged), ..fixed }),
        };
        state.set_plan(outcome.as_ref().map_or(previous, |&(plan, _)| plan));
        outcome.map(|(plan, _)| Tuning { plan, trials: tuner.trials })
    }

    /// The plan for gathers to `device`, which a call's options override. Settings that the table's
    /// plan leaves open show what was measured for the latest kind of batch.
    pub fn plan(&self, device: Device) -> Plan {
        let states = self.states();
        let state = states.iter().find(|state| state.device() == device);
        state.map_or(Plan::default(), |state| state.plan().or(state.measurements().chosen()))
    }

    /// Sets the plan for gathers to `device`, such as one that an earlier [`tune`](Self::tune)
    /// found. What it leaves out is measured afresh.
    ///
    /// # Errors
    /// If the device cannot be opened, as for [`new`](Self::new).
    pub fn set_plan(&self, device: Device, plan: Plan) -> Result<()> {
        self.state_on(device).map(|state| state.set_plan(plan))
    }
}

struct Tuner<'a> {
    table: &'a UnifiedTensor,
    state: &'a DeviceState,
    ids: ArrayRef<'a>,
    options: GatherOptions,
    trials: Vec<Trial>,
}

type Trial = (Plan, Duration);

impl Tuner<'_> {
    /// Settles the route and the order, and then varies one setting after another of those that
    /// `fixed` leaves free.
    fn search(&mut self, fixed: Plan) -> Result<Trial> {
        let auto = Plan::default();
        let sms = [4, 8, 16, 32, 64, 1024]
            .into_iter()
            .filter(|&sms| fixed.sms.is_none_or(|most| sms < most));
        let loads = [1, 2, 4, 8].into_iter().filter(|_| fixed.loads.is_none());
        // A device that cannot split can still give the CPU all the rows.
        let stages = fixed.route.is_none() && !self.is_timed_by_events();
        let settings = (sms.map(|sms| Plan { sms: Some(sms), ..auto }))
            .chain(loads.map(|loads| Plan { loads: Some(loads), ..auto }))
            .chain(stages.then_some(Plan { route: Some(Route::Staged), ..auto }));

        let mut best = self.try_plan(fixed)?;
        for setting in settings {
            let trial = self.try_plan(setting.or(best.0))?;
            best = if trial.1 < best.1 { trial } else { best };
        }
        Ok(best)
    }

    fn is_timed_by_events(&self) -> bool {
        self.state.context().accelerator().splitter().is_some()
    }

    /// Times `plan`, and returns it with the fastest route and order filled in where it leaves them
    /// open.
    fn try_plan(&mut self, plan: Plan) -> Result<Trial> {
        let (state, count) = (self.state, self.ids.view.len() as f64);
        let stream = self.options.stream.clone().unwrap_or(Stream::default_of(state.device()));
        let gather = || {
            stop::check()?;
            self.table
                .gather_with(self.ids.clone(), &self.options)
                .and_then(|_rows| stream.synchronize())
        };
        state.set_plan(plan);
        for _ in 0..MOST_CALLS_TO_SETTLE {
            gather()?;
            if state.measurements().latest(|_, chooser| chooser.is_settled()) != Some(false) {
                break;
            }
        }
        let measured = state.measurements().latest(|_, chooser| {
            let as_trial = |(choice, seconds_an_id): (Choice, f64)| {
                (choice.as_plan().or(plan), Duration::from_secs_f64(seconds_an_id * count))
            };
            self.trials.extend(chooser.times().map(as_trial));
            chooser.times().find(|&(choice, _)| choice == chooser.best()).map(as_trial)
        });
        if let Some(best) = measured.flatten() {
            return Ok(best);
        }
        // The staged route is not timed by events, nor is a back end that has none.
        let plan = Plan { route: plan.route.or(Some(Route::Direct)), ..plan };
        let trial = (plan, median_time(TIME_FOR_A_PLAN, |_| gather())?);
        self.trials.push(trial);
        Ok(trial)
    }
}
