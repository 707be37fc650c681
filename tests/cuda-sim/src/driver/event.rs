//! Events: each is a record of what a stream had been given at some moment.

use super::capture::CapturePoint;
use super::queue::Mark;
use super::*;

#[derive(Clone)]
pub enum Recorded {
    Never,
    After(Vec<Mark>),
    Captured(CapturePoint),
}

pub struct Event {
    pub device: usize,
    recorded: Recorded,
    recorded_at: f64,
    keeps_time: bool,
    queries: u32,
}

const DISABLE_TIMING: u32 = 2;

impl Driver {
    fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        self.events.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    fn record(&mut self, handle: Handle, recorded: Recorded) -> Result {
        let now = self.clock.now;
        let event = self.event(handle)?;
        (event.recorded, event.recorded_at, event.queries) = (recorded, now, 0);
        Ok(())
    }

    fn query(&mut self, handle: Handle) -> Result {
        let marks = self.event_marks(handle)?;
        let Event { device, mut queries, .. } = *self.event(handle)?;
        let answer = self.poll(&marks, &mut queries);
        self.event(handle)?.queries = queries;
        self.health(device).and(answer)
    }

    /// When a complete event was reached, in nanoseconds.
    fn time_of(&self, handle: Handle) -> Result<f64> {
        let event = &self.events[&handle];
        let Recorded::After(marks) = &event.recorded else { return Err(INVALID_HANDLE) };
        require(marks.iter().all(|mark| self.reached(mark)), NOT_READY)?;
        Ok(self.clock.after(event.recorded_at, marks.iter().copied()))
    }

    /// What the host has to wait for to see the event complete.
    fn event_marks(&mut self, handle: Handle) -> Result<Vec<Mark>> {
        let marks = match self.event(handle)?.recorded.clone() {
            Recorded::Never => Vec::new(),
            Recorded::After(marks) => marks,
            Recorded::Captured(point) => {
                self.break_captures(CAPTURED_EVENT, |capture| capture.id == point.capture)?;
                return Err(CAPTURED_EVENT);
            }
        };
        self.unsafe_under_capture()?;
        Ok(marks)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: u32) -> Code {
    call_in_context("cuEventCreate", |driver, device| {
        require(flags < 8, INVALID_VALUE)?;
        let id = driver.new_handle();
        put(event, id)?;
        let (recorded, keeps_time) = (Recorded::Never, flags & DISABLE_TIMING == 0);
        driver
            .events
            .insert(id, Event { device, recorded, recorded_at: 0.0, keeps_time, queries: 0 });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Code {
    call_in_context("cuEventDestroy_v2", |driver, _| {
        require(driver.events.remove(&event).is_some(), INVALID_HANDLE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Code {
    call_in_context("cuEventRecord", |driver, device| {
        require(driver.event(event)?.device == device, INVALID_HANDLE)?;
        let stream = driver.stream_for_work(stream)?;
        let recorded = if let Some(capture) = driver.capture_of(stream) {
            Recorded::Captured(capture.point(stream)?)
        } else {
            driver.order_implicitly(stream);
            Recorded::After(driver.frontier(stream))
        };
        driver.record(event, recorded)
    })
}

/// No capture mode lifts the ban here: any capturing stream of the context loses its capture.
#[unsafe(no_mangle)]
extern "C" fn cuCtxRecordEvent(context: Handle, event: Handle) -> Code {
    call("cuCtxRecordEvent", |driver| {
        let device = driver.device_of(context)?;
        driver.health(device)?;
        require(driver.event(event)?.device == device, INVALID_HANDLE)?;
        driver.break_captures(STREAM_CAPTURE_UNSUPPORTED, |capture| capture.device == device)?;
        driver.record(event, Recorded::After(driver.context_frontier(device)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Code {
    call_in_context("cuEventQuery", |driver, _| driver.query(event))
}

/// It counts as a query of `end`.
#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Code {
    call_in_context("cuEventElapsedTime", |driver, device| {
        for event in [start, end] {
            let event = driver.event(event)?;
            require(event.keeps_time && event.device == device, INVALID_HANDLE)?;
        }
        driver.query(end)?;
        put(milliseconds, ((driver.time_of(end)? - driver.time_of(start)?) / 1e6) as f32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Code {
    call_in_context("cuEventSynchronize", |driver, _| {
        driver.syncs += 1;
        let marks = driver.event_marks(event)?;
        driver.run_until(&marks);
        driver.health(driver.events[&event].device)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Code {
    call_in_context("cuStreamWaitEvent", |driver, _| {
        require(flags == 0, INVALID_VALUE)?;
        let stream = driver.stream_for_work(stream)?;
        match driver.event(event)?.recorded.clone() {
            Recorded::Never => Ok(()),
            Recorded::Captured(point) => driver.join_capture(stream, point),
            Recorded::After(marks) => {
                driver
                    .break_captures(STREAM_CAPTURE_ISOLATION, |capture| capture.includes(stream))?;
                driver.order_after(stream, marks);
                Ok(())
            }
        }
    })
}
