//! Timing routes and their ceilings.

use std::time::Duration;

use super::workload::Workload;
use crate::backend::runtime::ceiling::PinnedCopy;
use crate::os::clock::median_time;
use crate::os::threads;
use crate::{Array, DType, Device, GatherOptions, Plan, Result, Route};

const BATCH_TIME: Duration = Duration::from_millis(100);
const ONE_ID_TIME: Duration = Duration::from_millis(20);

/// Each varies one knob, or two where they trade against each other. Ordering is off for those of
/// the gather kernel, since its own launches would hide their effect.
const SWEPT_PLANS: [&str; 16] = [
    "order=off",
    "order=on",
    "order=off,sms=2",
    "order=off,sms=4",
    "order=off,sms=8",
    "order=off,sms=16",
    "order=off,sms=64",
    "order=off,sms=1024",
    "order=off,sms=8,loads=1",
    "order=off,sms=8,loads=2",
    "order=off,sms=8,loads=8",
    "order=off,sms=8,threads=256",
    "order=off,loads=1",
    "order=off,loads=8",
    "order=off,lanes=8",
    "order=off,lanes=32",
];

pub(super) struct Measurement {
    /// A route's name, or a ceiling's.
    pub name: String,
    pub ids_on: Option<Device>,
    pub plan: Option<Plan>,
    pub seconds: f64,
    pub ceiling_seconds: f64,
    pub one_id_seconds: Option<f64>,
}

impl Measurement {
    fn ceiling(name: &str, seconds: f64) -> Self {
        Self {
            name: name.into(),
            ids_on: None,
            plan: None,
            seconds,
            ceiling_seconds: seconds,
            one_id_seconds: None,
        }
    }

    pub(super) fn label(&self) -> String {
        match (self.ids_on, self.plan) {
            (None, _) => format!("{} (ceiling)", self.name),
            (Some(_), Some(plan)) => format!("{}, {plan}", self.name),
            (Some(device), None) => format!("{}, ids on {device}", self.name),
        }
    }
}

/// One way to gather.
#[derive(Clone, Copy)]
struct Contender {
    route: Route,
    ids_on: Device,
    rows_on: Device,
    plan: Option<Plan>,
}

pub(super) fn all_routes(
    workload: &Workload<'_>,
    device: Device,
    sweep: bool,
) -> Result<Vec<Measurement>> {
    let cpu =
        Contender { route: Route::Cpu, ids_on: Device::CPU, rows_on: Device::CPU, plan: None };
    let memcpy = time_memcpy(workload.expected())?;
    let mut all = vec![Measurement::ceiling("memcpy", memcpy), cpu.measure(workload, memcpy)?];
    if device.is_cpu() {
        return Ok(all);
    }

    let copy = PinnedCopy::new(device, workload.batch_bytes())?;
    let pinned_copy = median_seconds(BATCH_TIME, |_| copy.run())?;
    drop(copy);
    all.push(Measurement::ceiling("pinned copy", pinned_copy));
    let mut contenders = vec![Contender { route: Route::Staged, rows_on: device, ..cpu }];
    if workload.table.info().mappings.iter().any(|mapping| mapping.route == Route::Direct) {
        let direct =
            Contender { route: Route::Direct, ids_on: device, rows_on: device, plan: None };
        for route in [Route::Split, Route::Direct] {
            contenders.extend([Device::CPU, device].map(|ids_on| Contender {
                route,
                ids_on,
                ..direct
            }));
        }
        for plan in SWEPT_PLANS.iter().filter(|_| sweep) {
            contenders.push(Contender { plan: Some(plan.parse()?), ..direct });
        }
    }
    for contender in contenders {
        all.push(contender.measure(workload, pinned_copy)?);
    }
    Ok(all)
}

impl Contender {
    fn measure(self, workload: &Workload<'_>, ceiling_seconds: f64) -> Result<Measurement> {
        let table = workload.table;
        let options = GatherOptions::new()
            .device(self.rows_on)
            .route(self.route)
            .plan(self.plan.unwrap_or_default());
        let gather = |ids: &Array| {
            let rows = table.gather_with(ids, &options)?;
            match self.rows_on.is_cpu() {
                true => Ok(rows),
                false => crate::Stream::default_of(self.rows_on).synchronize().map(|()| rows),
            }
        };
        let time = |budget, batches: &[Array]| {
            median_seconds(budget, |run| gather(&batches[run % batches.len()]).map(drop))
        };
        let upload = |ids: &[usize]| Array::copy_of(ids, self.ids_on);

        let batches: Vec<_> =
            workload.batches.iter().map(|ids| upload(ids)).collect::<Result<_>>()?;
        let mut measurement = Measurement {
            name: self.route.to_string(),
            ids_on: Some(self.ids_on),
            plan: self.plan,
            seconds: time(BATCH_TIME, &batches)?,
            ceiling_seconds,
            one_id_seconds: None,
        };
        // Not into pooled memory, which may still hold an earlier contender's right answer.
        let mut rows = workload.wrong_rows(self.rows_on)?;
        table.gather_into(&batches[0], &mut rows, &options)?;
        workload.check(&rows, &measurement.label())?;
        if self.plan.is_none() {
            let singles: Vec<_> =
                workload.batches[0].chunks(1).take(256).map(upload).collect::<Result<_>>()?;
            measurement.one_id_seconds = Some(time(ONE_ID_TIME, &singles)?);
        }
        Ok(measurement)
    }
}

/// On as many threads as a gather has, into memory that is already faulted in.
fn time_memcpy(source: &[u8]) -> Result<f64> {
    let mut target = Array::empty(&[source.len()], DType::U8, Device::CPU)?;
    let share = source.len().div_ceil(threads::count()).max(256 << 10);
    median_seconds(BATCH_TIME, |_| {
        threads::for_each_chunk(target.as_bytes_mut()?, share, |index, chunk| {
            chunk.copy_from_slice(&source[index * share..][..chunk.len()]);
        });
        Ok(())
    })
}

fn median_seconds(budget: Duration, run: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    median_time(budget, run).map(|time| time.as_secs_f64())
}
