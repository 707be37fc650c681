//! Finding the fastest plan by trying them.

use std::time::Duration;

use crate::backend::{ArrayRef, Device, Operation, Plan, Stream};
use crate::error::invalid;
use crate::os::clock::median_time;
use crate::os::stop;
use crate::submit::GatherOptions;
use crate::table::UnifiedTensor;
use crate::{Result, Route};

const TIME_FOR_A_PLAN: Duration = Duration::from_millis(30);

/// What [`UnifiedTensor::tune`] measured.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// The fastest plan, which the table now uses.
    pub plan: Plan,
    /// Every plan that was tried, in order, with the median time of a gather.
    pub trials: Vec<(Plan, Duration)>,
}

impl UnifiedTensor {
    /// Times plans for gathering `ids`, which should be a typical batch, and keeps the fastest for
    /// the device that the rows go to: that of `options`, else of the ids, else of the tensor.
    ///
    /// It tries ordering, the number of multiprocessors, the loads in flight and the staged route,
    /// one after another, within what `options` fix. The fastest on an idle GPU may take all of it;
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
        let stream = options.stream.clone().unwrap_or(Stream::default_of(device));
        let (fixed, options) = (
            options.plan_within_budget(Plan::default())?,
            options.clone().device(device).check(true),
        );
        let time = |plan: Plan| {
            stop::check()?;
            state.set_plan(plan);
            median_time(TIME_FOR_A_PLAN, |_| {
                self.gather_with(ids.clone(), &options).and_then(|_rows| stream.synchronize())
            })
        };

        let is_direct = state.mapped_for(Operation::Gather, options.route)?.is_some();
        let (previous, mut trials) = (self.plan(device), Vec::new());
        let mut search = || {
            let start = fixed.or(Plan { staged: Some(!is_direct), ..Plan::default() });
            trials.push((start, time(start)?));
            for knob in knobs(fixed, options.route, state.context().supports(Operation::Order))
                .iter()
                .filter(|_| is_direct)
            {
                let best = fastest(&trials);
                for plan in knob.iter().map(|setting| setting.or(best)) {
                    trials.push((plan, time(plan)?));
                }
            }
            Ok(fastest(&trials))
        };
        let outcome: Result<Plan> = search();
        state.set_plan(*outcome.as_ref().unwrap_or(&previous));
        outcome.map(|plan| Tuning { plan, trials })
    }

    /// The plan that gathers to `device` follow where their options say nothing.
    pub fn plan(&self, device: Device) -> Plan {
        let states = self.states();
        let state = states.iter().find(|state| state.device() == device);
        state.map_or(Plan::default(), |state| state.plan())
    }

    /// Sets that plan, such as to one that an earlier [`tune`](Self::tune) found.
    ///
    /// # Errors
    /// If the device cannot be opened, as for [`new`](Self::new).
    pub fn set_plan(&self, device: Device, plan: Plan) -> Result<()> {
        self.state_on(device).map(|state| state.set_plan(plan))
    }
}

/// For each knob that is free, the settings to try.
fn knobs(fixed: Plan, route: Option<Route>, can_order: bool) -> [Vec<Plan>; 4] {
    let auto = Plan::default();
    let orders = [false, true].into_iter().filter(|_| can_order && fixed.order.is_none());
    let sms = [4, 8, 16, 32, 64, 1024]
        .into_iter()
        .filter(|&sms| fixed.sms.is_none_or(|budget| sms < budget));
    let loads = [1, 2, 4, 8].into_iter().filter(|_| fixed.loads.is_none());
    let staged = (route.is_none() && fixed.staged.is_none()).then_some(true);
    [
        orders.map(|order| Plan { order: Some(order), ..auto }).collect(),
        sms.map(|sms| Plan { sms: Some(sms), ..auto }).collect(),
        loads.map(|loads| Plan { loads: Some(loads), ..auto }).collect(),
        staged.into_iter().map(|staged| Plan { staged: Some(staged), ..auto }).collect(),
    ]
}

fn fastest(trials: &[(Plan, Duration)]) -> Plan {
    trials.iter().min_by_key(|(_, time)| time).expect("one plan has been tried").0
}
