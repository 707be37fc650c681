//! Initialisation, contexts, profiles and injected failures.

use crate::harness::*;

#[test]
fn calls_need_initialisation_and_a_context() {
    uninitialised("", || {
        assert_eq!(cuDeviceGetCount(&mut 0), 3);
        ok(cuInit(0));
        assert_eq!(get(|count| cuDeviceGetCount(count)), 2);
        let mut name = [0; 64];
        ok(cuDeviceGetName(&mut name, 64, 1));
        assert!(name.starts_with(b"simulated GPU 1\0"));
        assert_eq!(cuDeviceGetName(&mut name, 64, 2), 101);
        assert_eq!(cuMemAlloc_v2(&mut 0, 1), 201);
        set("shutdown=1");
        assert_eq!(cuDeviceGetCount(&mut 0), 4);
    });
}

#[test]
fn a_forked_child_is_refused_and_counted() {
    simulate("", || {
        // SAFETY: the child makes only calls that take no lock of ours, and leaves by _exit.
        let status = unsafe {
            let child = libc::fork();
            if child == 0 {
                let before = counter("calls");
                let refused = cuInit(0) == 3 && cuCtxSynchronize() == 3;
                libc::_exit(i32::from(!refused || counter("calls") != before + 2));
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert_eq!(status, 0);
    });
}

#[test]
fn each_thread_has_its_own_stack() {
    simulate("", || {
        enter(1);
        assert_eq!(counter("context_depth"), 2);
        let other = std::thread::spawn(|| (counter("context_depth"), cuCtxSynchronize()));
        assert_eq!(other.join().unwrap(), (0, 201));
        let second = get(|context| cuCtxPopCurrent_v2(context));
        ok(cuCtxSetCurrent(second));
        assert_eq!(get(|context| cuCtxPopCurrent_v2(context)), second);
        assert_eq!(cuCtxPopCurrent_v2(&mut 0), 201);
    });
}

#[test]
fn handles_belong_to_their_context() {
    simulate("", || {
        let (stream, event, memory) = (side_stream(), recorded(0), alloc(8));
        enter(1);
        assert_eq!(cuMemsetD8Async(alloc(8), 0, 8, stream), 400);
        assert_eq!(cuEventRecord(event, 0), 400);
        assert_eq!(cuMemsetD8Async(memory, 0, 8, 0), 1);
        ok(cuStreamWaitEvent(0, event, 0));
    });
}

#[test]
fn the_last_release_destroys_what_the_context_made() {
    simulate("", || {
        pin(pages(4096), 4096);
        alloc(8);
        side_stream();
        let live = || ["registrations", "device_bytes", "streams"].map(counter);
        assert_eq!(live(), [1, 8, 1]);
        ok(cuDevicePrimaryCtxRelease_v2(0));
        assert_eq!(live(), [0; 3]);
        assert_eq!(cuCtxSynchronize(), 709);
    });
}

#[test]
fn profiles_have_their_attributes() {
    simulate("", || {
        for (profile, expected) in [
            ("pcie", [0, 0, 1, 1, 0, 0, 1]),
            ("pcie-readonly", [0, 0, 1, 1, 0, 1, 1]),
            ("wsl", [0, 0, 0, 1, 0, 0, 1]),
            ("gh200", [1, 1, 1, 1, 1, 1, 1]),
            ("no-register", [0, 0, 1, 0, 0, 0, 1]),
            ("no-pools", [0, 0, 1, 1, 0, 0, 0]),
        ] {
            set(&format!("profile={profile}"));
            let found = [86, 88, 91, 99, 100, 113, 115]
                .map(|id| get(|value| cuDeviceGetAttribute(value, id, 0)));
            assert_eq!(found, expected, "{profile}");
        }
        set("profile=stub");
        assert_eq!(cuInit(0), 34);
        set("profile=no-device");
        assert_eq!(cuInit(0), 100);
    });
}

#[test]
fn failures_are_injected_where_asked() {
    simulate("", || {
        set("fail=cuMemAlloc_v2:2:9999");
        assert_eq!([1, 2, 4].map(|len| cuMemAlloc_v2(&mut 0, len)), [0, 9999, 0]);
        assert_eq!(
            ["device_bytes", "cuMemAlloc_v2", "allocations", "injected"].map(counter),
            [5, 3, 3, 1]
        );
        set("fail=*:0:2");
        assert_eq!([cuCtxSynchronize(), cuInit(0)], [2, 2]);
        ok(cuGetErrorName(2, &mut 0));
        assert_eq!(cuGetErrorName(9999, &mut 0), 1);
        ok(cuCtxPopCurrent_v2(&mut 0));
        set("fail=none");
        ok(cuInit(0));
    });
}

#[test]
fn an_unknown_setting_aborts() {
    aborts("`profil=wsl`", || set("profil=wsl"));
}
