//! Stream capture, what it forbids, and graphs. A graph replays its work in captured order.

use std::collections::BTreeSet;

use super::queue::Work;
use super::stream::Role;
use super::*;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Global,
    ThreadLocal,
    Relaxed,
}

impl Mode {
    fn from_raw(raw: u32) -> Result<Self> {
        [Self::Global, Self::ThreadLocal, Self::Relaxed]
            .get(raw as usize)
            .copied()
            .ok_or(INVALID_VALUE)
    }
}

pub struct Capture {
    pub id: Handle,
    pub device: usize,
    origin: Handle,
    thread: u64,
    mode: Mode,
    invalidated: bool,
    work: Vec<Work>,
    /// The streams taking part, each with the indices of the work that it comes after.
    members: BTreeMap<Handle, BTreeSet<usize>>,
}

/// What an event recorded during a capture stands for.
#[derive(Clone)]
pub struct CapturePoint {
    pub capture: Handle,
    after: BTreeSet<usize>,
}

pub struct Graph {
    pub device: usize,
    executable: bool,
    work: Vec<Work>,
}

impl Capture {
    pub fn includes(&self, stream: Handle) -> bool {
        self.members.contains_key(&stream)
    }

    pub fn add(&mut self, stream: Handle, work: Work) -> Result {
        require(!self.invalidated, STREAM_CAPTURE_INVALIDATED)?;
        self.members.entry(stream).or_default().insert(self.work.len());
        self.work.push(work);
        Ok(())
    }

    pub fn point(&self, stream: Handle) -> Result<CapturePoint> {
        require(!self.invalidated, STREAM_CAPTURE_INVALIDATED)?;
        Ok(CapturePoint { capture: self.id, after: self.members[&stream].clone() })
    }
}

impl Driver {
    pub(super) fn capture_of(&mut self, stream: Handle) -> Option<&mut Capture> {
        self.captures.values_mut().find(|capture| capture.includes(stream))
    }

    /// Invalidates the captures that `offended` picks, and fails with `code` if there were any.
    pub(super) fn break_captures(
        &mut self,
        code: Code,
        offended: impl Fn(&Capture) -> bool,
    ) -> Result {
        let mut outcome = Ok(());
        for capture in self.captures.values_mut().filter(|capture| offended(capture)) {
            capture.invalidated = true;
            outcome = Err(code);
        }
        outcome
    }

    /// The ban on allocating, freeing, pinning, loading and waiting during a capture.
    pub(super) fn unsafe_under_capture(&mut self) -> Result {
        let (thread, mode) = (this_thread(), self.thread().capture_mode);
        self.break_captures(STREAM_CAPTURE_UNSUPPORTED, |capture| {
            if capture.thread == thread {
                mode != Mode::Relaxed && capture.mode != Mode::Relaxed
            } else {
                mode == Mode::Global && capture.mode == Mode::Global
            }
        })
    }

    pub(super) fn forbid_while_capturing(&mut self, stream: Handle) -> Result {
        self.break_captures(STREAM_CAPTURE_UNSUPPORTED, |capture| capture.includes(stream))
    }

    /// The captures that using `stream` would join by the legacy stream's implicit ordering.
    fn implicitly_joined(&self, stream: Handle) -> Vec<Handle> {
        let stream = &self.streams[&stream];
        let blocking = |id| self.streams.get(id).is_some_and(|member| member.blocking);
        let joined = self.captures.values().filter(|capture| {
            stream.role == Role::Legacy
                && capture.device == stream.device
                && capture.members.keys().any(blocking)
        });
        joined.map(|capture| capture.id).collect()
    }

    pub(super) fn forbid_implicit_join(&mut self, stream: Handle) -> Result {
        let joined = self.implicitly_joined(stream);
        self.break_captures(STREAM_CAPTURE_IMPLICIT, |capture| joined.contains(&capture.id))
    }

    /// Makes `stream` wait for a captured event, which draws it into that capture.
    pub(super) fn join_capture(&mut self, stream: Handle, point: CapturePoint) -> Result {
        require(self.captures.contains_key(&point.capture), CAPTURED_EVENT)?;
        let legacy = self.streams[&stream].role == Role::Legacy;
        self.break_captures(STREAM_CAPTURE_IMPLICIT, |capture| {
            legacy && capture.id == point.capture
        })?;
        self.break_captures(STREAM_CAPTURE_MERGE, |capture| {
            capture.includes(stream) && capture.id != point.capture
        })?;
        let capture = self.captures.get_mut(&point.capture).ok_or(CAPTURED_EVENT)?;
        capture.members.entry(stream).or_default().extend(point.after);
        Ok(())
    }

    fn graph(&self, handle: Handle, executable: bool) -> Result<&Graph> {
        self.graphs.get(&handle).filter(|graph| graph.executable == executable).ok_or(INVALID_VALUE)
    }

    fn add_graph(&mut self, out: Out<Handle>, graph: Graph) -> Result {
        let id = self.new_handle();
        put(out, id)?;
        self.graphs.insert(id, graph);
        Ok(())
    }

    fn destroy_graph(&mut self, handle: Handle, executable: bool) -> Result {
        self.graph(handle, executable)?;
        self.graphs.remove(&handle);
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> Code {
    call("cuThreadExchangeStreamCaptureMode", |driver| {
        let mode = mode.ok_or(INVALID_VALUE)?;
        *mode = std::mem::replace(&mut driver.thread().capture_mode, Mode::from_raw(*mode)?) as u32;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> Code {
    call_in_context("cuStreamIsCapturing", |driver, _| {
        let stream = driver.stream(stream)?;
        require(driver.implicitly_joined(stream).is_empty(), STREAM_CAPTURE_IMPLICIT)?;
        put(
            status,
            driver.capture_of(stream).map_or(0, |capture| 1 + u32::from(capture.invalidated)),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Code {
    call_in_context("cuStreamBeginCapture_v2", |driver, device| {
        let mode = Mode::from_raw(mode)?;
        let origin = driver.stream_for_work(stream)?;
        require(driver.streams[&origin].role != Role::Legacy, STREAM_CAPTURE_UNSUPPORTED)?;
        require(driver.capture_of(origin).is_none(), ILLEGAL_STATE)?;
        let id = driver.new_handle();
        let members = BTreeMap::from([(origin, BTreeSet::new())]);
        let capture = Capture {
            id,
            device,
            origin,
            thread: this_thread(),
            mode,
            invalidated: false,
            work: Vec::new(),
            members,
        };
        driver.captures.insert(id, capture);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, mut graph: Out<Handle>) -> Code {
    call_in_context("cuStreamEndCapture", |driver, _| {
        put(graph.as_deref_mut(), 0)?;
        let stream = driver.stream(stream)?;
        let capture = driver.capture_of(stream).ok_or(ILLEGAL_STATE)?;
        require(capture.origin == stream, STREAM_CAPTURE_UNMATCHED)?;
        require(
            capture.mode == Mode::Relaxed || capture.thread == this_thread(),
            STREAM_CAPTURE_WRONG_THREAD,
        )?;
        let id = capture.id;
        let capture = driver.captures.remove(&id).ok_or(ILLEGAL_STATE)?;
        require(!capture.invalidated, STREAM_CAPTURE_INVALIDATED)?;
        require(capture.members[&stream].len() == capture.work.len(), STREAM_CAPTURE_UNJOINED)?;
        driver.add_graph(
            graph,
            Graph { device: capture.device, executable: false, work: capture.work },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<Handle>,
    graph: Handle,
    _flags: u64,
) -> Code {
    call_in_context("cuGraphInstantiateWithFlags", |driver, _| {
        let Graph { device, ref work, .. } = *driver.graph(graph, false)?;
        driver.add_graph(executable, Graph { device, executable: true, work: work.clone() })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Code {
    call_in_context("cuGraphLaunch", |driver, device| {
        let stream = driver.stream_for_work(stream)?;
        driver.forbid_while_capturing(stream)?;
        let graph = driver.graph(executable, true)?;
        require(graph.device == device, INVALID_HANDLE)?;
        graph.work.clone().into_iter().try_for_each(|work| driver.submit(stream, work))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Code {
    call("cuGraphExecDestroy", |driver| driver.destroy_graph(executable, true))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Code {
    call("cuGraphDestroy", |driver| driver.destroy_graph(graph, false))
}
